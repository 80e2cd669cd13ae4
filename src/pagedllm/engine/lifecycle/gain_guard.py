"""Keeping DoRA's gains, which are computed from the weights, true to weights that the user can edit at any time."""

from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.models.readers import dora
from pagedllm.models.watching.weights import Weights, versions
from pagedllm_kernels.program import tensors_of

# While other code runs beside a request, an edit through `.data` is noticed within so many steps. Looking for one takes
# about as long as a step. Any other edit is noticed before the next step.
_STEPS_BETWEEN_DIGESTS = 16


class GainGuard:
    def __init__(self, model: ModelFacts, editable: bool) -> None:
        self._gains = dora.gains_of(model.shadow) if editable and isinstance(model, PagedModel) else []
        self._tensors = tensors_of(tuple(map(dora.sources_of, self._gains)))
        self._weights = Weights(self._tensors, model.kernels, model.device) if isinstance(model, PagedModel) else None
        self._versions: object = None
        self._checksums: object = None
        self._arrivals = self._disturbed = False
        self._steps = 0

    def admit(self, undisturbed: bool) -> None:
        """Unless they are `undisturbed`, the user's code may run before these requests have ended."""
        self._arrivals, self._disturbed = True, self._disturbed or not undisturbed

    def check(self) -> None:
        """Before each step."""
        if not self._gains or self._weights is None:
            return
        self._steps += 1
        now = versions(self._tensors)
        if self._arrivals or now != self._versions or (self._disturbed and self._steps >= _STEPS_BETWEEN_DIGESTS):
            checksums = self._weights.checksums()
            if (now, checksums) != (self._versions, self._checksums):
                dora.refresh(self._gains)
            self._versions, self._checksums, self._arrivals, self._steps = now, checksums, False, 0

    def rest(self) -> None:
        """No request is live."""
        self._disturbed = False
