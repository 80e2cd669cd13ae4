"""What an engine logs while all is well: how it starts, and when preemption is costing time."""

import logging

import torch

from pagedllm.devices import emulates_bf16
from pagedllm.engine.counters import Counters
from pagedllm.models.paged_model import ModelFacts, PagedModel

# Preemption is worth a warning once it has cost so many tokens, and such a share of all.
_COSTLY_TOKENS, _COSTLY_SHARE = 2000, 0.1
_log = logging.getLogger("pagedllm")


def describe_kernels(model: ModelFacts) -> str:
    replaced = [f"{choice.job}: {choice.kernel}" for choice in model.choices if choice.failed]
    return f"{model.kernels_name}{', with fused layers' * model.fused}" + f" ({'; '.join(replaced)})" * bool(replaced)


def log_start(model: ModelFacts, pool_tokens: int) -> None:
    if isinstance(model, PagedModel) and model.layers[0].dtype == torch.bfloat16 and emulates_bf16(model.device):
        _log.warning("This GPU has no tensor cores for bfloat16. For speed, load the model with dtype=float16.")
    _log.info(
        "pagedllm runs on %s, with %s kernels%s. Its KV pool may grow to hold %s tokens.",
        *(model.device, model.kernels_name, " and fused layers" * model.fused),
        f"{pool_tokens:,}",
    )


class PreemptionWatch:
    """Warns once for each engine. The counters outlive engines, so it goes by what they have gained."""

    def __init__(self, counters: Counters, pool_setting: str) -> None:
        self._counters = counters
        self._pool_setting = pool_setting
        self._lost_before, self._useful_before = counters.recomputed_tokens, self._useful()
        self._warned = False

    def check(self) -> None:
        lost, useful = self._counters.recomputed_tokens - self._lost_before, self._useful() - self._useful_before
        if not self._warned and lost >= max(_COSTLY_TOKENS, _COSTLY_SHARE * useful):
            self._warned = True
            _log.warning(
                "pagedllm has computed %d tokens again, beside %d new ones, as requests had to give up their "
                "pages. Raise %s or lower max_num_seqs.",
                *(lost, useful, self._pool_setting),
            )

    def _useful(self) -> int:
        return self._counters.prompt_tokens - self._counters.cached_tokens + self._counters.generated_tokens
