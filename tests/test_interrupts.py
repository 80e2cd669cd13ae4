"""Ctrl-C at every event of a call, in turn, leaves the engine usable."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import transformers

import pagedllm
import tiny
from pagedllm.engine.lifecycle import registry

OURS = str(Path(pagedllm.__file__).parent)
# These only compute, and are most of a call's events. An interrupt in them is one at the line that called them.
PURE = (
    "models/watching/changes.py",
    "models/watching/patches.py",
    "models/quantised.py",
    "models/watching/user_code.py",
    "models/private_names.py",
)
(ROW,) = tiny.prompts(17)


def is_watched(frame):
    """Our own code, and the standard library's locks and queues where that calls them."""
    while frame.f_code.co_filename.endswith(("threading.py", "contextlib.py", "queue.py")):
        frame = frame.f_back
    name = frame.f_code.co_filename
    return name.startswith(OURS) and not name.endswith(PURE)


class Interrupter:
    """Raises at the first event that it has not raised at before. A line in a loop or a helper counts once a caller."""

    def __init__(self, bytecodes):
        self.bytecodes, self.seen, self.raised = bytecodes, set(), None

    def __call__(self, frame, event, argument):
        if not is_watched(frame):
            return None
        # Every bytecode counts where a lock or a queue is at stake.
        frame.f_trace_opcodes = frame.f_code.co_filename.endswith(self.bytecodes)
        place = frame.f_code, frame.f_lasti, event, frame.f_back.f_code, frame.f_back.f_lasti
        if place not in self.seen and self.raised is None:
            self.seen.add(place)
            self.raised = f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        return self


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python drops one in a finaliser
@pytest.mark.parametrize("install", [sys.setprofile, sys.settrace], ids=["calls", "lines and bytecodes"])
@pytest.mark.parametrize("arguments", [{}, {"streamer": tiny.Recorder()}], ids=["free-running", "lockstep"])
def test_an_interrupt_anywhere_leaves_the_engine_usable(install, arguments):
    model = tiny.model(num_hidden_layers=1, hidden_size=32, num_attention_heads=2)
    inputs = tiny.padded([ROW]) | {"max_new_tokens": 2, **arguments}
    expected = tiny.assert_paged_is_stock(model, **inputs)
    engine = registry.attachment(model).engine(model)
    interrupter = Interrupter(("interrupts.py", "mailbox.py", "engine/call.py", "capture_lock.py"))
    other = ThreadPoolExecutor(1)  # a lock that this thread had kept would not stop this thread

    for count in itertools.count():
        interrupter.raised = None
        try:
            install(interrupter)
            model.generate(**inputs, backend="paged")
        except KeyboardInterrupt:
            pass
        finally:
            install(None)
            torch.set_grad_enabled(True)
        if interrupter.raised is None:
            break
        after = other.submit(model.generate, **inputs, backend="paged")
        assert wait([after], 30).done, interrupter.raised
        assert torch.equal(after.result(), expected), interrupter.raised
        tiny.eventually(lambda: not engine.busy)
        assert pagedllm.stats(model).pages_in_use == 0, interrupter.raised
        assert count < 9000

    other.shutdown()
    assert count > 300
    assert registry.attachment(model).engine(model) is engine


def interrupted(work, *files):
    """Runs `work` once for each call and return in `files`, with an interrupt there, and yields the place."""
    interrupter = Interrupter(())

    def only_there(frame, event, argument):
        if frame.f_code.co_filename.endswith(files):
            interrupter(frame, event, argument)

    while True:
        interrupter.raised = kept = None
        try:
            sys.setprofile(only_there)
            work()
        except KeyboardInterrupt as error:
            kept = error  # as a REPL does, and with it the frames
        finally:
            sys.setprofile(None)
        if interrupter.raised is None:
            return
        yield interrupter.raised
        del kept


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_pipeline_leaves_no_answer_for_the_next_call():
    model = pagedllm.enable(tiny.model(num_hidden_layers=1, hidden_size=32, num_attention_heads=2))
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tiny.tokenizer(), device="cpu")
    inputs = tiny.padded([ROW]) | {"max_new_tokens": 2}
    expected = model.generate(**inputs, backend="transformers")
    places = []
    for place in interrupted(lambda: pipe(["ab", "c"], max_new_tokens=1, do_sample=False), "backend/pipelines.py"):
        places.append(place)
        assert torch.equal(model.generate(**inputs), expected), place
    assert len(places) > 20


@pytest.mark.slow
def test_an_interrupt_while_the_engine_starts_leaves_gradients_on():
    model = tiny.model(num_hidden_layers=1, hidden_size=32, num_attention_heads=2)
    held = registry.attachment(model)
    places = []
    for place in interrupted(lambda: (held.release(), held.engine(model)), "models/modes.py"):
        places.append(place)
        assert torch.is_grad_enabled(), place
        assert not torch.is_inference_mode_enabled(), place
    assert len(places) > 20
