"""The shadow of a model as it last was, or the reason why it can have none."""

from dataclasses import dataclass
from typing import Any

from pagedllm.errors import UnsupportedError
from pagedllm.models import changes, weights
from pagedllm.models.attach import attach
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.survey import survey
from pagedllm.options import Options


@dataclass(frozen=True)
class Verdict:
    state: changes.State | None  # that it holds for; `None` if the model changed while it was reached
    options: object
    model: PagedModel | None
    refusal: str = ""
    versions: object = None  # of a refused model's weights, once the refusal has come twice

    def holds_for(self, state: changes.State, options: Options) -> bool:
        if self.state is None or self.options != options.for_shadow:
            return False
        if self.model is None:
            return self.state == state and self.versions == weights.versions(state.tensors)
        return self.state.has_shadow_of(state)


def judge(model: Any, state: changes.State, options: Options, earlier: Verdict | None) -> Verdict:
    """`state` is the model's, just now. Another thread may change it at any moment. `earlier` is a refusal."""
    paged, refusal, versions = None, "", None
    with changes.comparing_shadows(state) as differing:
        try:
            paged = attach(model, options)
        except UnsupportedError as error:
            refusal = str(error)
    # An edit of the weights between its two runs makes the trial fail, so one failure is not final.
    if paged is None and earlier is not None and earlier.state == state and not _tried_user_code(model, options):
        versions = weights.versions(state.tensors)
    steady = not differing and changes.inspect(model).has_shadow_of(state)
    return Verdict(state if steady else None, options.for_shadow, paged, refusal, versions)


def _tried_user_code(model: Any, options: Options) -> bool:
    """Its state may then be the cause, so each call tries again."""
    code = survey(model)
    return code.has_user_code and (options.per_token_hooks or not code.hooks)
