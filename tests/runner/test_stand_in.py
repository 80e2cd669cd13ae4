"""The stand-in for a GPU catches each misuse that the other tests count on it to catch."""

import gc

import pytest
import torch

import stand_in
from pagedllm.runner.transfer import to_host

CPU = torch.device("cpu")


def captured(work, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        work()
        graph.capture_end()
    return graph


def replay_after_free():
    held = [torch.ones(4)]
    graph = captured(lambda: held[0].add_(1))
    held.clear()
    graph.replay()


def replay_after_another_graph_took_the_workspace():
    x, stream = torch.ones(4, 4), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x @ x
    graph = captured(lambda: x @ x, stream)
    captured(lambda: x + 1, stream)
    graph.replay()


def destroy_a_graph_in_a_capture():
    graphs = [captured(lambda: None)]
    captured(lambda: (graphs.clear(), gc.collect()))
    raise RuntimeError


def read_early():
    torch.empty(2, pin_memory=True).copy_(torch.ones(2), non_blocking=True).tolist()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (replay_after_free, "its memory was freed"),
        (replay_after_another_graph_took_the_workspace, "workspace was freed"),
        (destroy_a_graph_in_a_capture, "destroyed during a capture"),
        (lambda: captured(torch.cuda.empty_cache), "freed during a capture"),
        (lambda: captured(lambda: torch.ones(2).pin_memory()), "pinned"),
        (read_early, "before it had arrived"),
    ],
)
def test_a_misuse_fails_the_test_even_if_its_error_is_caught(misuse, message):
    with (
        pytest.raises(AssertionError),
        stand_in.installed() as card,
        torch.cuda.device(CPU),
        pytest.raises(RuntimeError),
    ):
        misuse()
    assert message in card.misuses[0]


@pytest.mark.parametrize(
    "wait", [float, lambda x: x.tolist(), torch.nonzero, lambda x: x[x > 0], lambda x: to_host(x)(), bool]
)
def test_waiting_breaks_a_capture(wait):
    with stand_in.installed() as card, torch.cuda.device(CPU):
        x = torch.ones(1)
        with pytest.raises(RuntimeError, match="not permitted"):
            captured(lambda: wait(x))
        assert card.capture.broken
        card.thread.capture = None


def test_a_graph_repeats_launches_and_not_python():
    with stand_in.installed(), torch.cuda.device(CPU):
        x, y, factor = torch.ones(2), torch.zeros(2), [2]
        graph = captured(lambda: y.copy_(x * factor[0]))
        x += 1
        factor[0] = 100
        graph.replay()
    assert y.tolist() == [4, 4]


def test_it_has_torchs_signatures():
    with stand_in.installed(), pytest.raises(TypeError, match="unexpected keyword"):
        torch.cuda.memory_reserved(index=0)
