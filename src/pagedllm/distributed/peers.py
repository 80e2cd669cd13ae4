"""Ranks that each run the user's program, and so each have an engine, which must all take the same steps.

A scheduler is deterministic. So it is enough that every engine carries out the same commands between the same
steps, with the same pool, seeds and results. They agree on these over gloo, beside the model's own traffic.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from pagedllm.devices import is_gpu
from pagedllm.errors import EngineError, InvalidRequestError, LimitError
from pagedllm.models.paged_model import PagedModel
from pagedllm.options import Options
from pagedllm.runner.host import LocalHost, Steps
from pagedllm.runner.memory import Footprint
from pagedllm.runner.runner import Pending, Runner
from pagedllm.step import StepPlan, StepResult

# The options that decide which steps are taken, or their shapes.
_SHARED_OPTIONS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "enable_prefix_caching",
    "cpu_offload_kv_bytes",
    "kv_cache_dtype",
    "enforce_eager",
    "max_model_len",
)


class Peers:
    def __init__(self, ranks: list[int]) -> None:
        """Each of `ranks` calls this. The last of them has the model's output."""
        # A group takes its operations in one order, so callers, steps and runners each need their own.
        self._calls, self._steps, self._runners = (
            dist.new_group(ranks, backend="gloo", use_local_synchronization=True) for _ in range(3)
        )
        self.leads = dist.get_rank() == ranks[-1]
        self._thread = ThreadPoolExecutor(1, "pagedllm-peers")
        self._lost = ""  # why the ranks can no longer be in step

    def compare(self, value: Any) -> list[Any]:
        """Every rank's `value`, for a caller's thread."""
        return self._gather(value, self._calls)

    def compare_runners(self, value: Any) -> list[Any]:
        """The same for a runner, which a caller's thread starts and the engine's goes on with."""
        return self._gather(value, self._runners)

    def exchange(self, value: Callable[[], Any]) -> Callable[[], list[Any]]:
        """The same for the engine, in the background, so that a stage can go on to its next step."""
        return self._thread.submit(lambda: self._gather(value(), self._steps)).result

    def _gather(self, value: Any, group: Any) -> list[Any]:
        if not self._lost:
            try:
                values: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(values, value, group=group)
                return values
            except (RuntimeError, ValueError) as error:
                self._lost = f"Another rank has ended or does not answer: {error}"
        raise EngineError(self._lost)


class PeerHost(LocalHost):
    alone = False

    def __init__(self, model: PagedModel, peers: Peers) -> None:
        super().__init__(model)
        self._peers = peers
        self._sent = self._agreed = self._given = 0

    def runner(self, options: Options) -> Steps:
        own = {name: getattr(options, name) for name in _SHARED_OPTIONS}
        # Without it, a rank measures its largest step, which takes all of them.
        own["kv_cache_memory_bytes"] = options.kv_cache_memory_bytes is None and is_gpu(self.model.device)
        everyone = self._peers.compare(own)
        for name in own:
            if len({theirs[name] for theirs in everyone}) > 1:
                raise InvalidRequestError(f"The ranks were given different values of {name}. Give all the same.")
        return _PeerRunner(self, self._peers, options)

    def ready(self, sent: int, idle: bool) -> int:
        self._sent = sent
        # What is agreed comes first: it may hold an exchange, which a rank that has been sent less would begin.
        if idle and self._given == self._agreed < sent:
            try:
                self._agreed = min(self._peers.exchange(lambda: sent)())
            except (EngineError, RuntimeError):  # the latter once the interpreter is exiting
                self._agreed = sent  # callers hear only through their commands, where `seeds` will fail too
        self._given = self._agreed
        return self._agreed

    def seeds(self, seeds: list[int], identity: Callable[[], object]) -> list[int]:
        everyone = self._peers.exchange(lambda: (identity(), seeds))()
        if any(theirs != everyone[0][0] for theirs, _ in everyone):
            raise EngineError("The ranks were given different prompts or settings. Make the same calls on every rank.")
        return list(everyone[0][1])

    def on_any_rank(self, found: bool) -> bool:
        return any(self._peers.exchange(lambda: found)())

    def share(self, pending: Pending) -> Pending:
        """Each step's result brings word of how many commands all ranks have had."""
        own: list[StepResult] = []

        def report() -> tuple[int, StepResult | None]:
            own.append(result := pending())
            # Every rank that can return tensors has its own, on its own device.
            shared = replace(result, logits={}, drawn_logits={}, hidden={})
            return self._sent, shared if self._peers.leads else None

        wait = self._peers.exchange(report)

        def finish() -> StepResult:
            reports = wait()
            self._agreed = min(sent for sent, _ in reports)
            result: StepResult = reports[-1][1]
            return replace(result, logits=own[0].logits, drawn_logits=own[0].drawn_logits, hidden=own[0].hidden)

        return finish


class _PeerRunner(Runner):
    def __init__(self, host: PeerHost, peers: Peers, options: Options) -> None:
        super().__init__(host.model, options, peers.compare_runners)
        self._peers, self._share = peers, host.share

    def page_limit(self, draft: Footprint | None, owned: bool) -> tuple[int, str]:
        try:
            own = super().page_limit(draft, owned)
        except LimitError as error:
            own = 0, str(error)  # for all ranks to raise
        pages, text = min(self._peers.compare(own))
        if not pages:
            raise LimitError(text)
        return pages, text

    def run(self, plan: StepPlan) -> Pending:
        return self._share(super().run(plan))
