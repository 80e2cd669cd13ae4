"""The step loop and its thread."""

import atexit
import contextlib
import logging
import operator
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from pagedllm.engine.capacity import UNBOUNDED, divide
from pagedllm.engine.counters import Counters
from pagedllm.engine.limits import Limits, check_queue
from pagedllm.engine.page_tables import PageTables
from pagedllm.engine.request import Request
from pagedllm.engine.scheduler import Scheduler
from pagedllm.engine.shortage import shrunk
from pagedllm.engine.speculation import make_proposer
from pagedllm.errors import EngineError, InvalidRequestError
from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner import memory
from pagedllm.runner.host import Host
from pagedllm.runner.pool import is_out_of_memory
from pagedllm.runner.runner import Pending
from pagedllm.step import StepPlan, StepResult

_LAST_STEP_SECONDS = 1.0  # for an idle thread to end, unless another caller has just given it work
_EXIT_SECONDS = 30.0  # other ranks may never take the step that this one waits in
_THREAD_NAME = "pagedllm-engine"
_active: set["Engine"] = set()
_exiting = False
_log = logging.getLogger("pagedllm")
# Preemption is worth a warning once it has cost so many tokens, and such a share of all.
_COSTLY_TOKENS, _COSTLY_SHARE = 2000, 0.1
_SHRUNK_STEPS = 1000  # until an engine that is never idle first tries its whole capacity again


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
        self._capacity = self._whole_capacity = divide(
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
        self._process = os.getpid()
        self._live: set[Request] = set()  # their listeners have yet to hear of their end
        self._retired = False
        self.failed = False  # its memory limit may no longer hold, so a new engine should measure it again
        self._reset(self._capacity.pages if preallocate else 0)
        self._plan_at_work: StepPlan | None = None
        self._shrunk_steps = _SHRUNK_STEPS
        self._regrow_at: int | None = None  # a count of steps
        self._tokens_before: tuple[int, int] | None = self._tokens()  # `None` once preemption has been warned of
        _log.info(
            "pagedllm runs on %s, with %s kernels%s. Its KV pool may grow to hold %s tokens.",
            *(model.device, model.kernels_name, " and fused layers" * model.fused),
            f"{self._capacity.pages // len(model.paging.windows) * options.block_size:,}",
        )

    @property
    def busy(self) -> bool:
        return self._thread is not None and bool(self._commands or self._scheduler.has_work or self._scheduler.parked)

    def check_caller(self) -> None:
        """Raise if the caller would wait for ever for news of its requests."""
        if os.getpid() != self._process:
            raise EngineError("This call began before the process forked, and goes on only in the parent. Call again.")
        if threading.current_thread() is self._thread:
            raise EngineError(
                'Code that runs inside a step, such as a forward hook, cannot wait for one. Use backend="transformers".'
            )

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue `requests`, which are within `limits`. Each one's listener hears of its end exactly once."""
        self.check_caller()
        if self._host.alone:  # ranks see the queue at different moments
            check_queue(len(self._scheduler.waiting) + len(requests))
        wait_for_caller = self._runner.fence()

        def add() -> None:
            self._live.update(requests)
            seeds = self._host.seeds([r.seed for r in requests], lambda: [r.identity() for r in requests])
            for request, seed in zip(requests, seeds, strict=True):
                request.seed, request.call = seed, self._done
                self._scheduler.add(request)
            wait_for_caller()

        if _exiting or self._send(add) is None:
            raise EngineError("The engine cannot start: the interpreter is exiting, or has too many threads.")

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

        if self._send(free) is None:
            done.set()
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
        if thread is not None and thread is not threading.current_thread():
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
        try:
            result = self._run()
        except Exception as error:
            if not (self._host.alone and is_out_of_memory(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            self._shrink(error)
            return
        self._announce([] if result is None else self._scheduler.record(result))
        if self._scheduler.oversized:
            self._fail_oversized()
        self._warn_of_preemption()
        self._regrow()

    def _run(self) -> StepResult | None:
        """Start a step while the device works on the one before, and then wait for that one's result."""
        self._plan_at_work = None
        if (plan := self._plan()) is not None:
            self._plan_at_work = plan
            self._in_flight.append((plan, self._runner.run(plan)))
            if len(self._in_flight) < self._runner.depth:
                return None
        if not self._in_flight:
            return None
        self._plan_at_work, pending = self._in_flight.popleft()
        return pending()

    def _announce(self, news: list[Request]) -> None:
        for request in news:
            self._counters.time_news(request)
            request.publish()
            if request.finish_reason is not None:
                self._live.discard(request)

    def _shrink(self, error: Exception) -> None:
        """Start again with less."""
        if self._plan_at_work is None and self._proposer is None:
            raise error
        self.failed = True
        if self._plan_at_work is not None:
            self._capacity = shrunk(self._capacity, self._plan_at_work, error)
            self._regrow_at = self._counters.steps + self._shrunk_steps
        self._restart()
        if self._plan_at_work is None:
            self._proposer = None
        _log.warning(
            "pagedllm ran out of memory, and goes on with %d tokens a step and %d pages. To spare the retry, lower "
            "max_num_batched_tokens or %s.",
            *(self._capacity.step_tokens, self._capacity.pages, self.limits.pool_setting),
        )

    def _regrow(self) -> None:
        """The shortage may have passed. In case it has not, each try waits twice as long as the last."""
        if self._regrow_at is not None and self._counters.steps >= self._regrow_at:
            self._capacity, self._regrow_at = self._whole_capacity, None
            self._shrunk_steps *= 2
            self._restart()

    def _restart(self) -> None:
        """With an empty pool. Each request goes on from the tokens that it has."""
        unfinished, ended = self._scheduler.dissolve()
        self._free()
        for request in unfinished:
            self._scheduler.add(request)
        self._announce(ended)

    def _fail_oversized(self) -> None:
        request = self._scheduler.oversized.pop()
        request.fail(
            EngineError(
                f"The device ran out of memory, and what is left cannot hold this request's {len(request.tokens):,} "
                f"tokens. Free some, lower max_model_len, or set {self.limits.pool_setting} to what can be spared."
            )
        )
        request.publish()
        self._live.discard(request)

    def _tokens(self) -> tuple[int, int]:
        counters = self._counters
        return counters.recomputed_tokens, counters.prompt_tokens - counters.cached_tokens + counters.generated_tokens

    def _warn_of_preemption(self) -> None:
        if self._tokens_before is not None:
            lost, useful = map(operator.sub, self._tokens(), self._tokens_before)
            if lost >= max(_COSTLY_TOKENS, _COSTLY_SHARE * useful):
                self._tokens_before = None
                _log.warning(
                    "pagedllm has computed %d tokens again, beside %d new ones, as requests had to give up their "
                    "pages. Raise %s or lower max_num_seqs.",
                    *(lost, useful, self.limits.pool_setting),
                )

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
                    began, drawn = time.perf_counter(), self._counters.generated_tokens
                    self._step()
                    self._counters.work.add(time.perf_counter() - began, self._counters.generated_tokens - drawn)
            except BaseException as cause:
                self.failed = True
                self._fail_all(f"A step of the engine failed with {type(cause).__name__}: {cause}", cause)

    def _keep_going(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C or the collector cut into its start
                return False
            # A caller with parked requests will be back after one token.
            self._lock.wait_for(lambda: self._commands or self._scheduler.has_work or not self._scheduler.parked)
            if self._commands or self._scheduler.has_work:
                return True
            if self._retired:
                self._free()
            self._thread = None
            _active.discard(self)
            return False

    def _send(self, command: Callable[[], None]) -> threading.Thread | None:
        """Returns `None` if no thread can carry it out. No request is live then, so only a new one loses by it."""
        # In both cases the lock may be held by a thread that will never run again.
        if os.getpid() != self._process or sys.is_finalizing():
            return None
        with self._lock:
            if self._thread is None:
                if _exiting:
                    return None
                thread = threading.Thread(target=self._loop, name=_THREAD_NAME, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # Python 3.12 starts none for an atexit handler
                    return None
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
        self._in_flight: deque[tuple[StepPlan, Pending]] = deque()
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
    global _exiting
    _exiting = True
    for engine in list(_active):
        engine.stop("The interpreter is exiting.", _EXIT_SECONDS)
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():  # it may still be letting go of tensors
            thread.join(_LAST_STEP_SECONDS)
