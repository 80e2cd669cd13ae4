"""The engine's thread, and the commands that callers send it."""

import atexit
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from pagedllm.devices import is_gpu
from pagedllm.engine.counters import Counters
from pagedllm.engine.lifecycle.gain_guard import GainGuard
from pagedllm.engine.lifecycle.weight_guard import WeightGuard, is_only_thread
from pagedllm.engine.mailbox import THREAD_NAME, Mailbox
from pagedllm.engine.notices import log_start
from pagedllm.engine.pages.capacity import divide
from pagedllm.engine.requests.limits import Limits, check_queue
from pagedllm.engine.requests.request import Request
from pagedllm.engine.speculation.proposer import make_proposer
from pagedllm.engine.stepper import Stepper
from pagedllm.errors import EngineError
from pagedllm.interrupts import Result
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.watching.weights import Weights
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner.host import Host
from pagedllm.runner.runner import Runner

_LAST_STEP_SECONDS = 1.0  # for an idle thread to end, unless another caller has just given it work
_EXIT_SECONDS = 30.0  # other ranks may never take the step that this one waits in
_engines: WeakSet["Engine"] = WeakSet()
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
        weights: Weights | None = None,
    ) -> None:
        """If it is `owned`, the model was loaded for this engine. The user can edit `weights`, if they are given."""
        self._host = host
        self.alone = host.alone
        self.model = model = host.model
        self._models = [model] if draft is None else [model, draft]
        self.options = options
        runner = host.runner(options)
        drafter = None if draft is None else Runner(draft, options)
        pages, pool_setting = runner.page_limit(None if drafter is None else drafter.footprint(), owned)
        step_tokens = options.step_tokens(on_gpu := is_gpu(model.device))
        capacity = divide(pages, pool_setting, options.block_size, step_tokens, model.paging, options.max_num_seqs)
        proposer = make_proposer(model, drafter, options, capacity)
        self.limits = Limits.of(model, options, capacity, pool_setting)
        runner.open(capacity.pages, capacity.seats, preallocate := owned and on_gpu)
        self._stepper = Stepper(host, runner, options, capacity, proposer, counters, pool_setting, preallocate)
        # Whether a call may use another's pages. Nobody can watch a hook's state, or weights of an unknown kind.
        self.shares_pages = not model.runs_user_code and (weights is None or weights.readable)
        keeps = self.shares_pages and options.enable_prefix_caching
        digest = weights.digest if weights and keeps else None
        self._guard = WeightGuard(digest, host.on_any_rank, options.block_size, counters)
        self._gain_guard = GainGuard(model, editable=weights is not None)
        self._mailbox = Mailbox()
        self._commands: deque[Callable[[], None]] = deque()
        self._done = 0  # commands carried out
        self._retired = False
        self._watchers: list[SimpleQueue[None]] = []  # each is told when the thread has nothing left to do
        self._kept: dict[str, Any] = {}
        _engines.add(self)
        log_start(model, self.limits.whole_tokens)

    @property
    def busy(self) -> bool:
        scheduler = self._stepper.scheduler
        return bool(self._mailbox.has_mail or self._commands or scheduler.has_work or scheduler.parked)

    @property
    def failed(self) -> bool:
        """Its memory limit may no longer hold, so a new engine should measure it again."""
        return self._stepper.failed

    def kept(self, name: str, make: Callable[[], Result]) -> Result:
        """For what callers work out about this state of the model. It must not refer to the model."""
        kept: Result = self._kept[name] if name in self._kept else self._kept.setdefault(name, make())
        return kept

    def check_caller(self) -> None:
        """Raise if the caller would wait for ever for news of its requests."""
        if self._mailbox.forked:
            raise EngineError("This call began before the process forked, and goes on only in the parent. Call again.")
        if threading.current_thread() is self._mailbox.thread:
            raise EngineError(
                'Code that runs inside a step, such as a forward hook, cannot wait for one. Use backend="transformers".'
            )

    def submit(self, requests: Sequence[Request], blocking: bool = False) -> None:
        """Queue `requests`, which are within `limits`. Each one's listener hears of its end exactly once.

        If it is `blocking`, the caller runs none of the user's code until they have all ended.
        """
        self.check_caller()
        if self._host.alone:  # ranks see the queue at different moments
            check_queue(len(self._stepper.scheduler.waiting) + len(requests))
        wait_for_caller = self._stepper.runner.fence()
        caller = threading.get_ident()

        def add() -> None:
            undisturbed = blocking and self._host.alone and is_only_thread(caller)
            self._guard.admit(requests, undisturbed)
            self._gain_guard.admit(undisturbed)
            self._stepper.add(requests, call=self._done)
            wait_for_caller()

        if _exiting or not self._send(add):
            raise EngineError("The engine cannot start: the interpreter is exiting, or has too many threads.")

    def cancel(self, requests: Sequence[Request], error: BaseException | None = None) -> None:
        """End those of `requests` that are live. Their listeners hear of it only if there is an `error`."""
        self._send(lambda: self._stepper.cancel(requests, error))

    def release(self, requests: Sequence[Request], wait: bool = False, export: bool = False) -> None:
        """Free the pages of parked `requests`. With `export`, those that still have them get their past first."""
        self._command(lambda: self._stepper.release(requests, export), wait)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache and the host tier."""
        self._command(self._stepper.forget_prefixes, wait=True)

    def retire(self) -> None:
        """Free the pool whenever there is no work, starting now: a traceback may keep this object for long."""
        self._retired, self._kept = True, {}
        self._wait_until_idle(0 if self.busy else _LAST_STEP_SECONDS)

    def stop(self, reason: str, patience: float | None = None) -> None:
        """Fail the live requests, free the pool and wait for the thread to end."""
        if self._send(lambda: self._stepper.fail_all(reason)):
            self._wait_until_idle(patience)

    def stats(self) -> Stats:
        return self._stepper.stats()

    def _send(self, letter: object) -> bool:
        """False if no thread can take it. No request is live then, so only a new one loses by it."""
        return (not _exiting or self._mailbox.in_use) and self._mailbox.send(letter, self._serve)

    def _command(self, work: Callable[[], None], wait: bool) -> None:
        done: SimpleQueue[None] = SimpleQueue()

        def carry_out() -> None:
            try:
                work()
            finally:
                done.put(None)

        if self._send(carry_out) and wait and threading.current_thread() is not self._mailbox.thread:
            done.get()

    def _wait_until_idle(self, patience: float | None) -> None:
        # It is no command, since ranks would have to agree on that.
        watcher: SimpleQueue[None] = SimpleQueue()
        if self._send(watcher) and threading.current_thread() is not self._mailbox.thread:
            with contextlib.suppress(Empty, RuntimeError):  # the latter if a newer thread has yet to start
                watcher.get(timeout=patience)
                if (thread := self._mailbox.thread) is not None:
                    thread.join(_LAST_STEP_SECONDS)

    def _serve(self) -> None:
        # A graph holds only addresses, and another thread may convert or move the model while requests run.
        _weights = [model.aliases() for model in self._models]
        while self._take_mail():
            try:
                ready = self._host.ready(self._done + len(self._commands), not self._has_work())
                while self._done < ready:
                    self._done += 1
                    self._commands.popleft()()
                self._guard.check(self._stepper.scheduler)
                if self._stepper.scheduler.has_work:
                    self._gain_guard.check()
                    self._stepper.step()
            except BaseException as cause:
                self._stepper.failed = True
                self._stepper.fail_all(f"A step of the engine failed with {type(cause).__name__}: {cause}", cause)
        self._gain_guard.rest()
        if self._retired:
            self._stepper.free()
        while self._watchers:
            self._watchers.pop().put(None)

    def _has_work(self) -> bool:
        return self._stepper.scheduler.has_work or self._guard.is_due(self._stepper.scheduler)

    def _take_mail(self) -> bool:
        """Returns whether there is anything to do. A caller with parked requests will be back after one token."""
        wait = False
        while True:
            for letter in self._mailbox.take(wait):
                (self._commands if callable(letter) else self._watchers).append(letter)
            if self._commands or self._has_work():
                return True
            if not (wait := bool(self._stepper.scheduler.parked)):
                return False


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter ends would abort the process.
    global _exiting
    _exiting = True
    for engine in list(_engines):
        engine.stop("The interpreter is exiting.", _EXIT_SECONDS)
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME and thread.is_alive():  # it may still be letting go of tensors
            thread.join(_LAST_STEP_SECONDS)
