"""Running out of memory."""

from unittest import mock

import pytest
import torch

import architectures
import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError
from pagedllm.engine.lifecycle import registry
from pagedllm.models.paged_model import PagedModel
from pagedllm.runner import runner
from pagedllm.runner.pool import Pool

ROWS = tiny.prompts(5, 40, 18, 90, 33)


def exhaust(device="cpu"):
    torch.empty(2**60, dtype=torch.uint8, device=device)


def only_so_many_pages(most, device="cpu"):
    grow = Pool.grow
    return mock.patch.object(Pool, "grow", lambda pool, pages: exhaust(device) if pages > most else grow(pool, pages))


def only_so_many_tokens(most, device="cpu", of=None):
    forward = PagedModel.forward

    def limited(model, row, past):
        if len(row.tokens) > most and of in (None, model.vocab_size):
            exhaust(device)
        return forward(model, row, past)

    return mock.patch.object(PagedModel, "forward", limited)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(("shortage", "most"), [(only_so_many_pages, 12), (only_so_many_tokens, 20)])
def test_the_engine_shrinks_and_goes_on(shortage, most, device, caplog):
    model = tiny.model(device=device)
    llm = LLM(model, enforce_eager=shortage is only_so_many_tokens)  # a graph takes no memory as it runs
    with shortage(most, device):
        tiny.assert_logits_are_stocks(llm, model, ROWS, 30)
    assert "ran out of memory" in caplog.text
    assert llm.stats().pages_in_use == 0


def test_overlapped_seeded_streams_lose_and_repeat_nothing(monkeypatch):
    monkeypatch.setattr(runner, "steps_ahead", lambda model: 2)
    model, params = tiny.model(), tiny.greedy(60, n=4)
    params.temperature, params.seed = 1.0, 3
    with LLM(model) as llm:
        expected = [answer.token_ids for answer in llm.generate({"prompt_token_ids": [5]}, params)[0].outputs]
    llm, streamed = LLM(model), [[], [], [], []]
    with only_so_many_pages(7):
        for delta in llm.stream({"prompt_token_ids": [5]}, params):
            streamed[delta.outputs[0].index] += delta.outputs[0].token_ids
    assert streamed == expected
    assert llm.stats().preemptions > 0


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_beams_go_on_too(name, caplog):
    model = architectures.build(name)
    pagedllm.enable(model)
    with only_so_many_pages(7):
        tiny.assert_paged_is_stock(model, **tiny.padded(ROWS[:1]), max_new_tokens=40, num_beams=4)
    assert "ran out of memory" in caplog.text


def test_only_a_request_that_no_longer_fits_fails_and_the_next_call_has_the_whole_pool():
    model = tiny.model()
    llm = LLM(model)
    with only_so_many_pages(5):
        outputs = llm.generate(tiny.as_prompts(ROWS), tiny.greedy(8), return_exceptions=True)

    failed = outputs.pop(3)
    assert isinstance(failed, EngineError)
    assert "kv_cache_memory_bytes" in str(failed)
    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(model, ROWS[n], 8) for n in (0, 1, 2, 4)]
    tiny.assert_logits_are_stocks(llm, model, ROWS, 2)


def test_an_engine_that_is_never_idle_grows_again_when_the_shortage_has_passed(monkeypatch):
    monkeypatch.setattr("pagedllm.engine.shortage._SHRUNK_STEPS", 10)
    model = tiny.model()
    llm = LLM(model, speculative_config=None)
    rows = tiny.prompts(1, 1, 1)
    with gate() as held:
        held.failure = MemoryError()  # of three tokens, so that one is left for each step
        held.opened.set()
        tiny.assert_logits_are_stocks(llm, model, rows, 40)
    assert llm.stats().steps == 10 + 40


def test_an_engine_that_starts_again_is_not_taken_for_idle():
    model = tiny.model()
    llm, engine, busy = LLM(model), registry.attachment(model).engine(model), []

    def free(*args, free=runner.Runner.free):
        free(*args)
        busy.append(engine.busy)

    with only_so_many_tokens(20), mock.patch.object(runner.Runner, "free", free):
        llm.generate(tiny.as_prompts(ROWS), tiny.greedy(2))
    assert set(busy) == {True}


def test_with_no_memory_at_all_every_request_fails_and_nothing_hangs():
    llm = LLM(tiny.model())
    with only_so_many_tokens(0):
        outputs = llm.generate(tiny.as_prompts(ROWS), tiny.greedy(8), return_exceptions=True)
    assert all("ran out of memory" in str(output) for output in outputs)


def test_a_draft_model_without_memory_is_dropped():
    model = tiny.model()
    llm = LLM(model, speculative_config={"model": tiny.model(vocab_size=300)})
    with only_so_many_tokens(0, of=300):
        (output,) = llm.generate(tiny.as_prompts(ROWS[:1]), tiny.greedy(8))
    assert output.outputs[0].token_ids == tiny.solo(model, ROWS[0], 8)
