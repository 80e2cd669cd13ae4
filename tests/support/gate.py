"""Holding the engine's thread at the start of a step, so that tests of concurrency need no timing."""

import threading
from contextlib import contextmanager
from unittest import mock

from pagedllm.engine.engine import Engine
from pagedllm.runner.runner import Runner


class Gate:
    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.submitted = 0
        self.failure = None  # raised by the next step


@contextmanager
def gate():
    state = Gate()
    run, submit = Runner.run, Engine.submit
    counting = threading.Lock()

    def gated_run(runner, plan):
        failure, state.failure = state.failure, None
        state.reached.set()
        assert state.opened.wait(60)
        if failure is not None:
            raise failure
        return run(runner, plan)

    def counted_submit(engine, *args, **kwargs):
        submit(engine, *args, **kwargs)
        with counting:
            state.submitted += 1

    with mock.patch.object(Runner, "run", gated_run), mock.patch.object(Engine, "submit", counted_submit):
        try:
            yield state
        finally:
            state.opened.set()
