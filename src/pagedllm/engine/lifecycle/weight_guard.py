"""Keeping cached pages true to weights that the user can edit at any time, without leaving a trace.

All cached pages were computed from weights with one digest. A digest reads every weight, so it is taken only before
a step that may reuse or keep pages, and one serves all the calls that have arrived by then.

That suffices for a call during which none of the user's code can run. Otherwise the weights may change, and even change
back, while it runs. So the digest is taken again after each step that keeps pages of its prompt. The pages of its
answer are not kept, since they would need a digest for every token.

An edit through `.data` that another thread makes and undoes within one step changes neither digest, and is missed.
"""

import threading
import time
from collections.abc import Callable, Sequence

from pagedllm.engine.counters import Counters
from pagedllm.engine.requests.request import Request
from pagedllm.engine.scheduling.scheduler import Scheduler

# These draw progress bars, or carry a notebook's messages.
_BYSTANDERS = ("tqdm.", "ipykernel.", "IPython.")


def is_only_thread(caller: int) -> bool:
    """Whether no other thread could run the user's code. It takes a lock, so it is for the engine's thread."""
    return all(
        thread.ident == caller or thread.name.startswith("pagedllm-") or type(thread).__module__.startswith(_BYSTANDERS)
        for thread in threading.enumerate()
    )


class WeightGuard:
    def __init__(
        self,
        digest: Callable[[], object] | None,
        on_any_rank: Callable[[bool], bool],
        page_size: int,
        counters: Counters,
    ) -> None:
        """Without a `digest`, it does nothing."""
        self._digest, self._on_any_rank, self._page_size = digest, on_any_rank, page_size
        self._counters = counters
        self._cached_for: object = None
        self._arrivals = False

    def admit(self, requests: Sequence[Request], undisturbed: bool) -> None:
        for request in requests if self._digest is not None else ():
            if not undisturbed:
                request.keeps = min(request.keeps, 0 if request.continues else request.prompt_length)
            computed = request.prompt_length + max(request.spec.max_tokens - 1, 0)
            self._arrivals |= min(computed, request.keeps) >= self._page_size

    def is_due(self, scheduler: Scheduler) -> bool:
        return self._arrivals or scheduler.tables.has_unchecked_pages

    def check(self, scheduler: Scheduler) -> None:
        """Between steps."""
        if self._digest is None or not self.is_due(scheduler):
            return
        self._arrivals = scheduler.tables.has_unchecked_pages = False
        began = time.perf_counter()
        before, self._cached_for = self._cached_for, self._digest()
        self._counters.checking_seconds += time.perf_counter() - began
        if self._on_any_rank(before not in (None, self._cached_for)):
            scheduler.tables.allocator.forget()
            for request in scheduler.running:
                request.keeps = 0
