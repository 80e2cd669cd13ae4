"""What a process, or the user's own code, may do while requests run. Each works or fails clearly, and none hangs."""

import asyncio
import copy
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import torch

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError, StructuredOutputsParams

ROW, OTHER = tiny.prompts(40, 35)
PROMPT = {"prompt_token_ids": ROW}


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture
def one_interrupt():
    def once(number, frame):
        signal.signal(signal.SIGINT, lambda number, frame: None)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, once)
    yield
    signal.signal(signal.SIGINT, before)


def answer(model, row, length, **arguments):
    return model.generate(**tiny.padded([row]), max_new_tokens=length, backend="paged", **arguments)[0, len(row) :]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork")
def test_the_interpreter_exits_or_forks_with_work_in_flight():
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "exits"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)

    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    expected = [
        ("daemon_in_beam_search", "interpreter is exiting"),
        ("handler_before_ours", "worked"),
        ("handler_after_ours", "interpreter is exiting"),
        ("handler_without_threads", "interpreter is exiting"),
        ("fork_with_an_open_stream", "before the process forked"),
        ("fork_with_an_open_stream", "worked"),
    ]
    for (case, outcome), (name, words) in zip(map(json.loads, done.stdout.splitlines()), expected, strict=True):
        assert (case, words in outcome) == (name, True), outcome


@pytest.mark.parametrize("how", ["ctrl-c", "ctrl-c in beams", "closed stream", "cancelled task"])
@pytest.mark.usefixtures("one_interrupt")
def test_a_caller_that_leaves_costs_two_steps_at_most(model, how):
    llm = LLM(model, speculative_config=None)

    async def cancel():
        task = asyncio.create_task(llm.agenerate(PROMPT, tiny.greedy(900)))
        await asyncio.to_thread(held.reached.wait)
        task.cancel()
        await asyncio.wait([task])

    def interrupt():
        # Again and again, since Python misses one that comes just as a thread begins to wait.
        tiny.eventually(lambda: cancelling.called or signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        held.opened.set()  # stock's own loop waits for its pages to be freed

    engine = pagedllm.engine.lifecycle.registry.find(model).engine(model)
    with gate() as held, mock.patch.object(engine, "cancel", wraps=engine.cancel) as cancelling:
        if how == "cancelled task":
            asyncio.run(cancel())
        elif how == "closed stream":
            held.opened.set()
            with closing(llm.stream(PROMPT, tiny.greedy(900))) as stream:
                next(stream)
                held.opened.clear()
        else:
            with tiny.meanwhile(held.reached.wait, interrupt), pytest.raises(KeyboardInterrupt):
                answer(model, ROW, 900, num_beams=1 + how.endswith("beams"))
        steps = llm.stats().steps

    tiny.eventually(lambda: not engine.busy)
    assert llm.stats().steps <= steps + 2
    assert llm.stats().pages_in_use == 0
    assert answer(model, ROW, 5).tolist() == tiny.solo(model, ROW, 5)


def test_ctrl_c_before_generate_has_begun_to_wait_leaves_nothing_running(model):
    with mock.patch("pagedllm.backend.choice.note_paged", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            answer(model, ROW, 900)
        assert not pagedllm.engine.lifecycle.registry.find(model).engine(model).busy
    assert pagedllm.stats(model).steps == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_an_llm_says_that_it_cannot_be_copied(model, duplicate):
    with pytest.raises(TypeError, match="LLM cannot be copied or pickled"):
        duplicate(LLM(model))


def test_a_model_is_copied_and_saved_while_a_request_runs(model, tmp_path):
    expected = tiny.solo(pagedllm.enable(model), ROW, 9)
    with gate() as held, ThreadPoolExecutor(1) as thread:
        running = thread.submit(answer, model, ROW, 9)
        assert held.reached.wait(30)
        model.save_pretrained(tmp_path)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)]
        held.opened.set()
    assert [running.result().tolist(), *(answer(each, ROW, 9).tolist() for each in copies)] == [expected] * 4


def train(model):
    model(torch.tensor([ROW]), labels=torch.tensor([ROW])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


CHANGES = {
    "optimiser": train,
    "assigned weights": lambda model: model.load_state_dict(tiny.model(seed=1).state_dict(), assign=True),
    "resize": lambda model: model.resize_token_embeddings(900, mean_resizing=False),
}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_weights_change_under_a_request_and_later_calls_see_none_of_its_pages(model, change, beams):
    before = tiny.solo(model, ROW, 12)
    with gate() as held, ThreadPoolExecutor(2) as threads:
        early = threads.submit(answer, model, ROW, 12, num_beams=beams)
        assert held.reached.wait(30)
        CHANGES[change](model)
        late = threads.submit(answer, model, ROW, 12)
        tiny.eventually(lambda: held.submitted == 2)
        held.opened.set()
        assert isinstance(early.exception(30), EngineError | None)
    assert late.result().tolist() == answer(model, ROW, 12).tolist() == tiny.solo(model, ROW, 12) != before


class Callback:
    """A streamer, logits processor or stopping criterion that does `act` at the third token."""

    def __init__(self, kind, act):
        self._kind, self._act, self._calls = kind, act, 0
        self.arguments = {kind: self if kind == "streamer" else [self]}

    def __call__(self, input_ids, scores):
        self.put(None)
        return scores if self._kind == "logits_processor" else torch.zeros(len(input_ids), dtype=torch.bool)

    def put(self, value):
        self._calls += 1
        if self._calls == 3:
            self._act()

    def end(self):
        pass


KINDS = ["streamer", "logits_processor", "stopping_criteria"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_callback_calls_generate_and_then_raises_beside_another_caller(model, kind):
    llm, expected = LLM(model), tiny.solo(model, OTHER, 30)

    def act():
        assert answer(model, OTHER, 4, num_beams=2).tolist() == tiny.solo(model, OTHER, 4, num_beams=2)
        raise KeyError("mine")

    with closing(llm.stream({"prompt_token_ids": OTHER}, tiny.greedy(30))) as stream:
        first = next(stream)
        with pytest.raises(KeyError, match="mine"):
            answer(model, ROW, 9, **Callback(kind, act).arguments)
        assert [token for delta in (first, *stream) for token in delta.outputs[0].token_ids] == expected
    assert llm.stats().pages_in_use == 0


def test_stalled_callers_that_hold_the_pool_stop_nobody_and_go_on_later(model):
    pagedllm.enable(model, kv_cache_memory_bytes=10 * tiny.PAGE_BYTES)
    rows, stalled, resumed = tiny.prompts(40, 41, 42, seed=1), threading.Barrier(4), threading.Event()

    def stall():
        stalled.wait(30)
        assert resumed.wait(60)

    with ThreadPoolExecutor(4) as threads:
        calls = [
            threads.submit(answer, model, row, 9, **Callback(kind, stall).arguments)
            # Not a streamer, for which the engine does not wait, and so holds no pages.
            for row, kind in zip(rows, [*KINDS[1:], KINDS[1]], strict=True)
        ]
        try:
            stalled.wait(30)
            assert pagedllm.stats(model).pages_in_use == 9
            for beams in (1, 2):
                actual = threads.submit(answer, model, ROW, 20, num_beams=beams).result(30)
                assert actual.tolist() == tiny.solo(model, ROW, 20, num_beams=beams)
        finally:
            resumed.set()
    assert [call.result().tolist() for call in calls] == [tiny.solo(model, row, 9) for row in rows]
    assert pagedllm.stats(model).pages_in_use == 0


def test_a_hook_that_calls_generate_inside_a_step_is_told_so(model):
    llm = LLM(model, per_token_hooks=True)

    def hook(module, arguments):
        if threading.current_thread() in tiny.engine_threads():
            list(stream)

    model.model.layers[0].register_forward_pre_hook(hook)
    stream, errors = llm.stream(PROMPT), []
    thread = threading.Thread(target=lambda: errors.extend(llm.generate(PROMPT, return_exceptions=True)), daemon=True)
    thread.start()
    thread.join(30)
    assert "forward hook" in str(errors)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0, "top_p": 0.9, "top_k": 9, "seed": 0},
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": 2, "repetition_penalty": 1.2},
        {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex="[a-z]{20}"), "stop": "never"},
    ],
    ids=["sampled", "scored", "constrained"],
)
def test_nan_fails_only_its_request_whatever_the_settings(model, settings):
    model.get_input_embeddings().weight.data[tiny.PAD] = torch.nan
    llm, params = LLM(model, tiny.tokenizer()), pagedllm.SamplingParams(max_tokens=6, **settings)
    (alone,) = llm.generate(PROMPT, params)
    bad, good = llm.generate([{"prompt_token_ids": [*ROW, tiny.PAD]}, PROMPT], params, return_exceptions=True)
    assert (type(bad), "NaN" in str(bad)) == (EngineError, True)
    assert good.outputs[0].token_ids == alone.outputs[0].token_ids
