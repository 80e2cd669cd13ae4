"""Running the trials that a model needs, and choosing for each job the fastest kernel that passed."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.contract import AttentionBatch, Kernels
from pagedllm_kernels.gpu.library import library_gated, library_project
from pagedllm_kernels.selfcheck import verdicts
from pagedllm_kernels.selfcheck.attention import AttentionTrial, WriteTrial
from pagedllm_kernels.selfcheck.checksum import ChecksumTrial
from pagedllm_kernels.selfcheck.compiling import compile_for
from pagedllm_kernels.selfcheck.needs import Choice, Needs, Selection
from pagedllm_kernels.selfcheck.products import ExpertsTrial, HeadTrial
from pagedllm_kernels.selfcheck.program import trials_of
from pagedllm_kernels.selfcheck.sampler import SamplerTrial
from pagedllm_kernels.selfcheck.trial import (
    ATTENTION,
    CHECKSUM,
    EXPERTS,
    GATED_PRODUCT,
    HEAD,
    KV_WRITE,
    PRODUCT,
    RECURRENCE,
    ROWWISE,
    SAMPLER,
    UNSPLIT_ATTENTION,
    Judge,
    Trial,
    is_interpreted,
)

_LIBRARY, _OWN_CODE, _PLAIN = "PyTorch's product", "the model's own code", "plain PyTorch"
_REPLACEMENTS = {
    ATTENTION: "Triton's unsplit attention",
    UNSPLIT_ATTENTION: _PLAIN,
    KV_WRITE: _PLAIN,
    PRODUCT: _LIBRARY,
    GATED_PRODUCT: _LIBRARY,
    ROWWISE: _OWN_CODE,
    RECURRENCE: _OWN_CODE,
    HEAD: _LIBRARY,
    EXPERTS: _OWN_CODE,
    SAMPLER: _PLAIN,
    CHECKSUM: _PLAIN,
}


class SelfCheck:
    """For one model. It remembers faults, so a second choice does not try those kernels again."""

    def __init__(self, agree: Callable[[dict[str, str]], dict[str, str]]) -> None:
        """`agree` adds the faults that other ranks have found. Each rank calls it equally often."""
        self._agree = agree
        self._faults: dict[str, str] = {}

    def choose(self, needs: Needs) -> Selection:
        trials = _trials(needs)
        self._hear(trials)
        if ATTENTION in self._faults:
            unsplit = [AttentionTrial(shape.device, shape, True) for shape in dict.fromkeys(needs.attention)]
            self._hear(unsplit)
            trials += unsplit
        faults, tried = self._faults, {name for trial in trials for name in trial.kernels}
        # Only our own products are invariant.
        needed = {ROWWISE, RECURRENCE, EXPERTS, UNSPLIT_ATTENTION, *[PRODUCT, GATED_PRODUCT] * needs.invariant}
        fuses = not needed & faults.keys()
        return Selection(
            _without(faults),
            [self._choice(name) for name in _REPLACEMENTS if name in tried or name in faults],
            fuses=fuses,
            takes_head=HEAD not in faults,
            takes_experts=EXPERTS not in faults,
        )

    def _choice(self, name: str) -> Choice:
        if name not in self._faults:
            return Choice(name, "Triton", "it agrees with the reference")
        last = UNSPLIT_ATTENTION if name == ATTENTION and UNSPLIT_ATTENTION in self._faults else name
        return Choice(name, _REPLACEMENTS[last], self._faults[name], failed=True)

    def _hear(self, trials: Sequence[Trial]) -> None:
        kept = {trial: verdicts.load(trial) for trial in trials if not set(trial.kernels) <= self._faults.keys()}
        new = [trial for trial, faults in kept.items() if faults is None]
        # The caller's autocast would round the reference.
        with torch.no_grad(), torch.autocast(trials[0].device.type, enabled=False):
            if new and not is_interpreted():
                compile_for(new)
            for trial, faults in kept.items():
                self._faults = (_run(trial) if faults is None else faults) | self._faults
        self._faults = self._agree(self._faults)


def _trials(needs: Needs) -> list[Trial]:
    trials: list[Trial] = [AttentionTrial(shape.device, shape, needs.invariant) for shape in needs.attention]
    trials += [WriteTrial(shape.device, shape) for shape in needs.own_layers]
    trials += [trial for program in needs.programs for trial in trials_of(program, needs)]
    trials += [ExpertsTrial.of(part, dtype) for part, dtype in needs.experts]
    trials += [ChecksumTrial(shape.device) for shape in needs.attention]
    if needs.head is not None:
        trials.append(HeadTrial.of(needs.head, needs.invariant))
    if needs.logits is not None:
        trials.append(SamplerTrial(needs.logits.device, needs.logits))
    return list(dict.fromkeys(trials))


def _run(trial: Trial) -> dict[str, str]:
    judge = Judge()
    try:
        trial.run(judge)
    except Exception as error:
        for name in trial.kernels:
            judge.note_error(name, error)
    if judge.is_final:
        verdicts.save(trial, judge.faults)
    return judge.faults


def _without(faults: dict[str, str]) -> Kernels:
    """The Triton kernels, with simpler ones for those that have faults."""
    simpler: dict[str, Any] = {"paged_attention": _unsplit_attention} if ATTENTION in faults else {}
    in_layers = simpler.copy()
    if PRODUCT in faults:
        in_layers["project"] = library_project
    if GATED_PRODUCT in faults:
        in_layers["gated"] = library_gated
    if in_layers:
        simpler["Decoder"] = functools.partial(gpu.Decoder, replaced=in_layers)
    operations = {UNSPLIT_ATTENTION: "paged_attention", KV_WRITE: "write_kv", SAMPLER: "sample", CHECKSUM: "checksums"}
    plain = {operation: getattr(reference, operation) for name, operation in operations.items() if name in faults}
    if not simpler and not plain:
        return gpu
    return SimpleNamespace(**vars(gpu) | simpler | plain | {"WAITING": gpu.WAITING | reference.WAITING & plain.keys()})


def _unsplit_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    invariant: bool = False,
    **options: Any,
) -> Tensor:
    return gpu.paged_attention(query, key_cache, value_cache, batch, scale, window, softcap, True, **options)
