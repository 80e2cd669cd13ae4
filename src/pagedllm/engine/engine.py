"""The step loop and its thread."""

import atexit
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence

from pagedllm.engine.capacity import UNBOUNDED, divide
from pagedllm.engine.limits import Limits
from pagedllm.engine.page_tables import PageTables
from pagedllm.engine.request import Request
from pagedllm.engine.scheduler import Counters, Scheduler
from pagedllm.engine.speculation import make_proposer
from pagedllm.errors import EngineError, InvalidRequestError
from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner import memory
from pagedllm.runner.host import Host
from pagedllm.runner.runner import Pending
from pagedllm.step import StepPlan

_LAST_STEP_SECONDS = 1.0  # for an idle thread to end, unless another caller has just given it work
_EXIT_SECONDS = 30.0  # other ranks may never take the step that this one waits in
_active: set["Engine"] = set()


class Engine:
    """Runs requests from any thread on one state of one model.

    Its thread lives only while there is work, so an idle engine is plain data that goes with its last reference.
    """

    def __init__(
        self, host: Host, draft: PagedModel | None, options: Options, counters: Counters, preallocate: bool
    ) -> None:
        self._host = host
        self.model = model = host.model
        self._models = [model] if draft is None else [model, draft]
        self.options = options
        self._counters = counters
        step_tokens = options.max_num_batched_tokens or memory.default_step_tokens(model.device)
        pages, pool_setting = host.page_limit(draft, options, step_tokens)
        self._capacity = divide(
            pages, pool_setting, options.block_size, step_tokens, model.paging, options.max_num_seqs
        )
        self._proposer = make_proposer(model, draft, options, self._capacity)
        self.limits = Limits(
            model.vocab_size,
            _max_model_len(model, options),
            model.extrapolates and options.max_model_len is None,
            self._capacity.longest,
            pool_setting,
        )
        # Re-entrant, because the garbage collector may close a stream, and so cancel, on any thread at any time.
        self._lock = threading.Condition(threading.RLock())
        self._commands: deque[Callable[[], None]] = deque()
        self._done = 0  # commands carried out
        self._thread: threading.Thread | None = None
        self._live: set[Request] = set()  # their listeners have yet to hear of their end
        self._retired = False
        self.failed = False  # its memory limit may no longer hold, so a new engine should measure it again
        self._reset(self._capacity.pages if preallocate else 0)

    @property
    def busy(self) -> bool:
        return self._thread is not None and bool(self._commands or self._scheduler.has_work or self._scheduler.parked)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue `requests`, which are within `limits`. Each one's listener hears of its end exactly once."""
        wait_for_caller = self._runner.fence()

        def add() -> None:
            self._live.update(requests)
            seeds = self._host.seeds([r.seed for r in requests], lambda: [r.identity() for r in requests])
            for request, seed in zip(requests, seeds, strict=True):
                request.seed = seed
                self._scheduler.add(request)
            wait_for_caller()

        self._send(add)

    def cancel(self, requests: Sequence[Request], error: BaseException | None = None) -> None:
        """End those of `requests` that are live. Their listeners hear of it only if there is an `error`."""

        def remove() -> None:
            for request in requests:
                if request.finish_reason is None:
                    self._scheduler.cancel(request)
                    self._live.discard(request)
                    if error is not None:
                        request.fail(error)
                        request.publish()

        self._send(remove)

    def release(self, requests: Sequence[Request]) -> threading.Event:
        """Free the pages of parked `requests`. The event is set when that is done."""
        done = threading.Event()

        def free() -> None:
            try:
                for request in requests:
                    self._scheduler.cancel(request)
            finally:
                done.set()

        self._send(free)
        return done

    def retire(self) -> None:
        """Free the pool whenever there is no work, starting now: a traceback may keep this object for long."""
        with self._lock:
            self._retired = True
            idle = not self.busy
            thread = self._thread
            if thread is None:
                self._free()
        if thread is not None and idle and thread is not threading.current_thread():
            thread.join(_LAST_STEP_SECONDS)

    def stop(self, reason: str, patience: float | None = None) -> None:
        """Fail the live requests, free the pool and wait for the thread to end."""
        thread = self._send(lambda: self._fail_all(reason))
        if thread is not threading.current_thread():
            thread.join(patience)

    def stats(self) -> Stats:
        scheduler = self._scheduler
        allocator = scheduler.tables.allocator
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_total=allocator.total,
            pages_in_use=allocator.in_use,
            pages_cached=len(allocator.cache.idle),
            kv_bytes=self._runner.kv_bytes + (0 if self._proposer is None else self._proposer.kv_bytes),
            **self._counters.for_stats(),
        )

    def _step(self) -> None:
        """Start a step while the device works on the one before, and then take in that one's result."""
        if (plan := self._plan()) is not None:
            self._in_flight.append(self._runner.run(plan))
            if len(self._in_flight) < self._runner.depth:
                return
        for request in self._scheduler.record(self._in_flight.popleft()()) if self._in_flight else ():
            request.publish()
            if request.finish_reason is not None:
                self._live.discard(request)

    def _plan(self) -> StepPlan | None:
        scheduler, proposer = self._scheduler, self._proposer
        if not self._in_flight:
            return scheduler.plan({} if proposer is None else proposer.propose(scheduler.running))
        if scheduler.can_plan_ahead and not (proposer is not None and proposer.would_propose(scheduler.running)):
            return scheduler.plan({})
        return None

    def _loop(self) -> None:
        # A graph holds only addresses, and another thread may convert or move the model while requests run.
        _weights = [model.aliases() for model in self._models]
        while self._keep_going():
            try:
                ready = self._host.ready(self._done + len(self._commands), not self._scheduler.has_work)
                while self._done < ready:
                    self._done += 1
                    self._commands.popleft()()
                if self._scheduler.has_work:
                    self._step()
            except BaseException as cause:
                self.failed = True
                self._fail_all(f"A step of the engine failed with {type(cause).__name__}: {cause}", cause)

    def _keep_going(self) -> bool:
        with self._lock:
            # A caller with parked requests will be back after one token.
            self._lock.wait_for(lambda: self._commands or self._scheduler.has_work or not self._scheduler.parked)
            if self._commands or self._scheduler.has_work:
                return True
            if self._retired:
                self._free()
            self._thread = None
            _active.discard(self)
            return False

    def _send(self, command: Callable[[], None]) -> threading.Thread:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._loop, name="pagedllm-engine", daemon=True)
                thread.start()
                self._thread = thread
                _active.add(self)
            self._commands.append(command)
            self._lock.notify()
            return self._thread

    def _fail_all(self, message: str, cause: BaseException | None = None) -> None:
        live, parked, self._live = self._live, self._scheduler.parked, set()
        self._free()
        for request in (*parked, *live):  # the caller of a parked one finds the error at its next step
            error = EngineError(message)
            error.__cause__ = cause
            request.fail(error)
        for request in live:
            request.publish()

    def _free(self) -> None:
        """It never raises. After a CUDA fault every use of the device does, and the callers must still be told."""
        # At once, since a traceback may keep the runner alive.
        with contextlib.suppress(Exception):
            self._runner.free()
        with contextlib.suppress(Exception):
            if self._proposer is not None:
                self._proposer.free()
        with contextlib.suppress(Exception):
            self._reset(0)

    def _reset(self, pages: int) -> None:
        options = self.options
        tables = PageTables(self._capacity, options.enable_prefix_caching, pages)
        self._scheduler = Scheduler(
            tables, options.max_num_seqs, self._capacity.step_tokens, self._counters, self.model.stages
        )
        self._in_flight: deque[Pending] = deque()
        self._runner = self._host.runner(options, pages)  # last: should it fail, the freed one can serve


def _max_model_len(model: ModelFacts, options: Options) -> int:
    trained = model.max_positions or UNBOUNDED
    if (options.max_model_len or 0) > trained and not model.extrapolates:
        raise InvalidRequestError(
            f"max_model_len is {options.max_model_len:,}, but the model has only {trained:,} positions. Lower it."
        )
    return options.max_model_len or trained


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter ends would abort the process.
    for engine in list(_active):
        engine.stop("The interpreter is exiting.", _EXIT_SECONDS)
