"""Many callers at once on a small pool, with faults. `scripts/soak` runs it.

It goes in rounds. After each, the engine must be idle and hold nothing.
"""

import argparse
import asyncio
import contextlib
import copy
import ctypes
import faulthandler
import gc
import inspect
import logging
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, deque
from pathlib import Path
from unittest import mock

import psutil
import torch
import transformers

import architectures
import loras
import pictures
import tiny
from pagedllm import LLM, EngineError
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.requests.request import Request
from pagedllm.errors import PoolGrowthError
from pagedllm.runner.pool import page_bytes
from pagedllm.runner.runner import Runner
from soak_calls import MOST_TOKENS, Calls, questions, takes_pictures
from soak_clients import ServerFailedError

THREADS = COROUTINES = 32
_ROUND = 500
_POOL_TOKENS = 480
_POOL_STATES = 12
_ADAPTERS = 3  # for two slots
_TARGETS = r"(?!.*vis).*\.(q_proj|v_proj|down_proj|w2)"
_PATIENCE_SECONDS = 120
_GROWTH_BYTES = 16 * 2**20


class InjectedError(RuntimeError):
    pass


_FAULTS = (InjectedError, torch.OutOfMemoryError, PoolGrowthError)


class Soak:
    def __init__(self, model, requests, seed, folder):
        """Its adapters are saved in `folder`."""
        self._rng, self._requests = random.Random(seed), requests
        settings = {"build": lambda: copy.deepcopy(model), "target_modules": _TARGETS}
        adapters = [loras.saved(folder / str(number), number, **settings) for number in range(_ADAPTERS)]
        self._questions = questions(model, tiny.tokenizer(), adapters, min(300, max(4, requests // 30)), seed)
        self._llm = LLM(model, tiny.tokenizer(), enable_lora=True, max_lora_rank=4, max_loras=_ADAPTERS - 1)
        self._engine = lambda: registry.find(model).engine(model)
        paged = self._engine().model
        pages = _POOL_TOKENS // 16 * len(paged.paging.windows) + _POOL_STATES * -(-paged.paging.state_tokens // 16)
        size = pages * page_bytes(paged, 16, paged.device)
        registry.find(model).options.give({"kv_cache_memory_bytes": size, "cpu_offload_kv_bytes": 2 * size})
        self._calls = Calls(model, self._llm)
        self._names = [name for name in dir(Calls) if not name.startswith("_")]
        if not takes_pictures(model):
            self._names.remove("generate_pictures")
        self._due = deque()  # faults for the next steps
        self._fault, self._fault_at = deque(), 0  # this round's, and after how many calls it is due
        self._ends = {}  # for each request of this round, whether each piece of its news was the end
        self._outcomes = []
        self._endings = Counter()
        self._injected = Counter()
        self._memory = []  # after each round: resident bytes, and live requests
        self.problems = []

    def run(self):
        rounds = max(len(_FAULTS), self._requests // _ROUND)
        with self._watching():
            for index in range(rounds):
                self._round(len(range(index, self._requests, rounds)), _FAULTS[index % len(_FAULTS)])
                self._audit()
        self._judge()
        return self

    def report(self):
        stats, outcomes = self._llm.stats(), Counter(outcome for _, outcome in self._outcomes)
        return "\n".join(
            [
                f"{len(self._outcomes):,} calls of {len(self._names)} kinds: {dict(outcomes)}",
                f"engine requests: {dict(self._endings)}",
                f"injected: {dict(self._injected)}",
                f"{stats.steps:,} steps, {stats.peak_running} at once, {stats.preemptions:,} preemptions, "
                f"{stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens cached, "
                f"{stats.offloaded_pages:,} pages offloaded and {stats.reloaded_pages:,} reloaded",
                f"resident MiB after each round: {[size >> 20 for size, _ in self._memory]}",
                f"live requests after each round: {[live for _, live in self._memory]}",
                *self.problems[:10],
                f"{len(self.problems)} problems",
            ]
        )

    def _watching(self):
        run, submit = Runner.run, Engine.submit

        def faulty_run(runner, plan):
            pending = run(runner, plan)
            if self._due:
                fault = self._due.popleft()
                self._injected[fault.__name__] += 1
                raise fault("injected: out of memory" if fault is not InjectedError else "injected")
            return pending

        def listen(listener, ends):
            return lambda update: (ends.append(update.ended), listener(update))

        def watched_submit(engine, requests, blocking=False):
            for request in requests:
                request.listener = listen(request.listener, self._ends.setdefault(request, []))
            submit(engine, requests, blocking)

        patches = contextlib.ExitStack()
        gc.freeze()  # so that the collector does not spend a second on what was imported
        patches.callback(gc.unfreeze)
        patches.enter_context(mock.patch.object(Runner, "run", faulty_run))
        patches.enter_context(mock.patch.object(Engine, "submit", watched_submit))
        return patches

    def _round(self, count, fault):
        rng, names = self._rng, [self._names[index % len(self._names)] for index in range(count)]
        rng.shuffle(names)
        blocking, awaitable = deque(), deque()
        for name in names:
            queue = awaitable if inspect.iscoroutinefunction(getattr(Calls, name)) else blocking
            queue.append((name, rng.choice(self._questions), rng.randint(1, MOST_TOKENS)))
        self._fault_at = len(self._outcomes) + int(count * rng.uniform(0.5, 0.7))
        self._fault = deque([fault])

        def thread():
            for name, *arguments in _drain(blocking):
                with self._noting(name):
                    getattr(self._calls, name)(*arguments)

        async def coroutine():
            for name, *arguments in _drain(awaitable):
                with self._noting(name):
                    await getattr(self._calls, name)(*arguments)

        async def coroutines():
            await asyncio.gather(*(coroutine() for _ in range(COROUTINES)))

        work = [*[thread] * THREADS, lambda: asyncio.run(coroutines())]
        threads = [threading.Thread(target=target, daemon=True) for target in work]
        with self._calls._serving(self._note_logged):
            for each in threads:
                each.start()
            self._wait(lambda: not any(each.is_alive() for each in threads), "Calls hang.")

    def _note_logged(self, error):
        if not _is_injected(error):
            self.problems.append(f"The server failed: {''.join(traceback.format_exception(error))}")

    @contextlib.contextmanager
    def _noting(self, name):
        outcome = "as expected"
        try:
            yield
        except BaseException as error:
            outcome = "failed by a fault" if _is_injected(error) or isinstance(error, ServerFailedError) else "wrong"
            if outcome == "wrong":
                self.problems.append(f"{name}: {traceback.format_exc()}")
        self._outcomes.append((name, outcome))
        if len(self._outcomes) >= self._fault_at:
            self._due.extend(_drain(self._fault))

    def _wait(self, condition, complaint):
        """For as long as calls keep ending."""
        seen, since = 0, time.monotonic()
        while not condition():
            if len(self._outcomes) > seen:
                seen, since = len(self._outcomes), time.monotonic()
            if time.monotonic() - since > _PATIENCE_SECONDS:
                faulthandler.dump_traceback(sys.__stderr__)
                raise TimeoutError(f"{complaint} {self._llm.stats()}")
            time.sleep(0.02)

    def _audit(self):
        self._settle()
        if (stats := self._llm.stats()).pages_in_use or stats.running or stats.waiting:
            self.problems.append(f"The idle engine holds something: {stats}")
        while self._ends:
            self._check_end(*self._ends.popitem())
        self._settle()  # a failed request's error may have held a stream
        self._memory.append(_memory())

    def _settle(self):
        gc.collect()  # which closes the streams that were dropped
        self._engine().release([], wait=True)  # its thread may have yet to start on their cancellations
        self._wait(lambda: not tiny.engine_threads(), "The engine never rests.")

    def _check_end(self, request, ends):
        reason = request.status.name.lower()
        self._endings[reason] += 1
        # Whoever cancels is told nothing.
        told = not any(ends) if reason == "cancelled" else ends[-1:] == [True] and sum(ends) == 1
        if not request.ended or not told:
            self.problems.append(f"A request ended with {reason}, and its news were {ends}.")

    def _judge(self):
        stats = self._llm.stats()
        (early, _), (late, live) = self._memory[len(self._memory) // 3], self._memory[-1]
        worked = Counter(name for name, outcome in self._outcomes if outcome == "as expected")
        checks = {
            "Calls were lost.": len(self._outcomes) == self._requests,
            f"These never worked: {set(self._names) - set(worked)}": len(worked) == len(self._names),
            "Most calls failed.": worked.total() > self._requests / 2,
            "Nothing was cancelled.": self._endings["cancelled"],
            "A kind of fault was never injected.": len(self._injected) == len(_FAULTS),
            "Nothing was preempted.": stats.preemptions,
            "No prefix was reused.": stats.cached_tokens,
            "No page came back from the host tier.": stats.reloaded_pages,
            f"Memory grew by {(late - early) >> 20} MiB.": late - early < _GROWTH_BYTES,
            f"{live} requests stayed alive.": not live,
        }
        self.problems += [complaint for complaint, holds in checks.items() if not holds]


def _is_injected(error):
    injected = isinstance(error.__cause__, InjectedError) or "ran out of memory" in str(error)
    return isinstance(error, EngineError) and injected


def _memory():
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what each thread has freed
    return psutil.Process().memory_info().rss, sum(type(each) is Request for each in gc.get_objects())


def _drain(queue):
    """Several threads may take from one queue."""
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


def build(name):
    if name is None:
        return tiny.model()
    return pictures.build(name) if name in pictures.names() else architectures.build(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a model type, such as lfm2, or gemma3 for images too")
    given = parser.parse_args()
    torch.set_num_threads(1)  # each caller's thread would start a team of its own
    transformers.logging.set_verbosity_error()
    logging.getLogger("pagedllm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(build(given.model), given.requests, given.seed, Path(folder)).run()
    print(soak.report())
    sys.exit(bool(soak.problems))


if __name__ == "__main__":
    main()
