"""The shadow of a model as it last was, or the reason why it can have none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pagedllm_kernels
from pagedllm.devices import is_gpu
from pagedllm.errors import UnsupportedError
from pagedllm.models.adapters.slots import Room
from pagedllm.models.attach import attach
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.trials.probe import TrialError
from pagedllm.models.watching import changes, weights
from pagedllm.models.watching.survey import survey
from pagedllm.options import Options

_RESERVED_RANK = 16  # vLLM's default


@dataclass(frozen=True)
class Verdict:
    state: changes.State | None  # that it holds for; `None` if the model changed while it was reached
    options: object
    model: PagedModel | None
    refusal: str = ""
    digest: object = None  # of a refused model's weights, once the refusal has come twice
    tried: bool = False  # a trial refused it, so the weights' values may be the cause

    def holds_for(self, state: changes.State, options: Options) -> bool:
        if self.state is None or self.options != options.for_shadow:
            return False
        if self.model is None:
            return self.state == state and self.digest == _digest(state, self.tried)
        roster = self.model.roster
        selects = self.state.selection == state.selection if roster.objection else state.selection in roster.numbers
        return selects and self.state.has_shadow_of(state)


def judge(
    model: Any, state: changes.State, options: Options, earlier: Verdict | None, ranks: Mapping[str, int]
) -> Verdict:
    """`state` is the model's, just now. Another thread may change it at any moment. `earlier` is a refusal.

    The shadow is to have slots for adapters of these `ranks`, which are by the linear's name.
    """
    reserved = (options.max_lora_rank or _RESERVED_RANK) if options.enable_lora else 0
    room = Room(options.lora_slots(is_gpu(model.device)), ranks, reserved)
    paged, refusal, digest, tried = None, "", None, False
    with changes.comparing_shadows(state) as differing:
        try:
            paged = attach(model, options, room=room)
        except UnsupportedError as error:
            refusal, tried = str(error), isinstance(error, TrialError)
    # An edit of the weights between its two runs makes the trial fail, so one failure is not final.
    if paged is None and earlier is not None and earlier.state == state and not _tried_user_code(model, options):
        digest = _digest(state, tried)
    after = changes.inspect(model)
    steady = "modules" not in differing and after.has_shadow_of(state)
    if paged is None or paged.roster.objection:
        steady = steady and not differing and after.selection == state.selection
    return Verdict(state if steady else None, options.for_shadow, paged, refusal, digest, tried)


def _digest(state: changes.State, tried: bool) -> object:
    """An edit through `.data` raises no version, but reading every byte is worth it only after a trial."""
    if tried:
        device = state.tensors[0].device
        # Triton's kernels have not been checked on this card.
        kernels = pagedllm_kernels.reference if is_gpu(device) else pagedllm_kernels.for_device(device)
        if (found := weights.Weights(state.tensors, kernels, device)).readable:
            return found.checksums()
    return weights.versions(state.tensors)


def _tried_user_code(model: Any, options: Options) -> bool:
    """Its state may then be the cause, so each call tries again."""
    code = survey(model)
    return code.has_user_code and (options.per_token_hooks or not code.hooks)
