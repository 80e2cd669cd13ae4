"""The engine's thread, and the commands that callers send it."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence

from pagedllm.devices import is_gpu
from pagedllm.engine.capacity import divide
from pagedllm.engine.counters import Counters
from pagedllm.engine.limits import Limits, check_queue
from pagedllm.engine.notices import log_start
from pagedllm.engine.request import Request
from pagedllm.engine.speculation import make_proposer
from pagedllm.engine.stepper import Stepper
from pagedllm.errors import EngineError
from pagedllm.models.paged_model import PagedModel
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner.host import Host, Steps
from pagedllm.runner.runner import Runner

_LAST_STEP_SECONDS = 1.0  # for an idle thread to end, unless another caller has just given it work
_EXIT_SECONDS = 30.0  # other ranks may never take the step that this one waits in
_THREAD_NAME = "pagedllm-engine"
_active: set["Engine"] = set()
_exiting = False


class Engine:
    """Runs requests from any thread on one state of one model.

    Its thread lives only while there is work, so an idle engine is plain data that goes with its last reference.
    """

    def __init__(
        self,
        host: Host,
        draft: PagedModel | None,
        options: Options,
        counters: Counters,
        owned: bool,
        runner: Steps | None = None,
    ) -> None:
        """If it is `owned`, the model was loaded for this engine. `runner` is one that an earlier one handed over."""
        self._host = host
        self.model = model = host.model
        self._models = [model] if draft is None else [model, draft]
        self.options = options
        runner = runner or host.runner(options)
        drafter = None if draft is None else Runner(draft, options)
        pages, pool_setting = runner.page_limit(None if drafter is None else drafter.footprint(), owned)
        step_tokens = options.step_tokens(on_gpu := is_gpu(model.device))
        capacity = divide(pages, pool_setting, options.block_size, step_tokens, model.paging, options.max_num_seqs)
        proposer = make_proposer(model, drafter, options, capacity)
        self.limits = Limits.of(model, options, capacity, pool_setting)
        runner.open(capacity.pages, capacity.seats, preallocate := owned and on_gpu)
        self._stepper = Stepper(host, runner, options, capacity, proposer, counters, pool_setting, preallocate)
        # Re-entrant, because the garbage collector may close a stream, and so cancel, on any thread at any time.
        self._lock = threading.Condition(threading.RLock())
        self._commands: deque[Callable[[], None]] = deque()
        self._done = 0  # commands carried out
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        self._retired = False
        log_start(model, capacity)

    @property
    def busy(self) -> bool:
        return self._thread is not None and bool(self._has_work() or self._stepper.scheduler.parked)

    @property
    def failed(self) -> bool:
        """Its memory limit may no longer hold, so a new engine should measure it again."""
        return self._stepper.failed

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
            check_queue(len(self._stepper.scheduler.waiting) + len(requests))
        wait_for_caller = self._stepper.runner.fence()

        def add() -> None:
            self._stepper.add(requests, call=self._done)
            wait_for_caller()

        if _exiting or self._send(add) is None:
            raise EngineError("The engine cannot start: the interpreter is exiting, or has too many threads.")

    def cancel(self, requests: Sequence[Request], error: BaseException | None = None) -> None:
        """End those of `requests` that are live. Their listeners hear of it only if there is an `error`."""
        self._send(lambda: self._stepper.cancel(requests, error))

    def release(self, requests: Sequence[Request]) -> threading.Event:
        """Free the pages of parked `requests`. The event is set when that is done."""
        done = threading.Event()

        def free() -> None:
            try:
                for request in requests:
                    self._stepper.scheduler.cancel(request)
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
                self._stepper.free()
        if thread is not None and idle and thread is not threading.current_thread():
            thread.join(_LAST_STEP_SECONDS)

    def hand_over(self) -> Steps | None:
        """Its runner, emptied but with its graphs, if it is idle. A call that comes late gets a new one."""
        if (thread := self._thread) is not None and not self.busy and thread is not threading.current_thread():
            thread.join(_LAST_STEP_SECONDS)
        with self._lock:
            if self._thread is not None or self.failed or not self._host.alone:
                return None
            runner, self._stepper.runner = self._stepper.runner, self._host.runner(self.options)
            self._stepper.free()
        runner.empty()
        return runner

    def stop(self, reason: str, patience: float | None = None) -> None:
        """Fail the live requests, free the pool and wait for the thread to end."""
        thread = self._send(lambda: self._stepper.fail_all(reason))
        if thread is not None and thread is not threading.current_thread():
            thread.join(patience)

    def stats(self) -> Stats:
        return self._stepper.stats()

    def _has_work(self) -> bool:
        return bool(self._commands) or self._stepper.scheduler.has_work

    def _loop(self) -> None:
        # A graph holds only addresses, and another thread may convert or move the model while requests run.
        _weights = [model.aliases() for model in self._models]
        while self._keep_going():
            try:
                ready = self._host.ready(self._done + len(self._commands), not self._stepper.scheduler.has_work)
                while self._done < ready:
                    self._done += 1
                    self._commands.popleft()()
                if self._stepper.scheduler.has_work:
                    self._stepper.step()
            except BaseException as cause:
                self._stepper.failed = True
                self._stepper.fail_all(f"A step of the engine failed with {type(cause).__name__}: {cause}", cause)

    def _keep_going(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C or the collector cut into its start
                return False
            # A caller with parked requests will be back after one token.
            self._lock.wait_for(lambda: self._has_work() or not self._stepper.scheduler.parked)
            if self._has_work():
                return True
            if self._retired:
                self._stepper.free()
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
