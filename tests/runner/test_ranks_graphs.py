"""Ranks whose collectives are padded must all have the same graphs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tiny
from pagedllm.models.attach import attach
from pagedllm.options import Options
from pagedllm.runner import capture_lock
from pagedllm.runner.runner import Runner
from watched_graphs import SMALL, watched


def has_graphs(theirs, **options):
    """`theirs` gives the other rank's part in each comparison, from this one's."""
    runner = Runner(attach(tiny.model(), Options()), Options(**SMALL | options), lambda own: [own, theirs(own)])
    runner.open(8, 0, preallocate=False)
    return runner._graphs.recorded


def test_all_record_whatever_their_callers_are_doing():
    inside, done = threading.Event(), threading.Event()

    def generate():
        capture_lock.without_recording(lambda: (inside.set(), done.wait(60)))

    with watched("cpu"), ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        thread.submit(generate)
        inside.wait(60)
        assert has_graphs(lambda own: own)


def test_none_has_graphs_if_one_must_run_eagerly():
    with watched("cpu") as seen:
        assert not has_graphs(lambda own: True)
    assert seen.recorded == 0


def test_none_has_graphs_if_anothers_capture_fails():
    from pagedllm.runner.graphs import _Failure

    with watched("cpu") as seen, pytest.warns(UserWarning, match="their cause"):
        assert not has_graphs(lambda own: own if own is False else _Failure(True, "their cause"))
    assert seen.recorded > 0


def test_a_rank_that_fails_while_collectives_run_does_not_go_on_alone():
    failing = mock.patch("pagedllm.runner.graphs.idle_buffer", side_effect=torch.OutOfMemoryError)
    with watched("cpu"), failing, pytest.raises(torch.OutOfMemoryError):
        has_graphs(lambda own: own)
