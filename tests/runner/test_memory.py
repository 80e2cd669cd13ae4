"""How much of a GPU an engine takes, on the stand-in."""

import logging
from unittest import mock

import pytest
import torch

import pagedllm
import tiny
from pagedllm import LLM, devices
from pagedllm.engine.lifecycle import registry
from pagedllm.runner.capture import Recorder
from watched_graphs import SMALL, watched

MB = 2**20
TOTAL = 64 * MB


@pytest.fixture
def seen():
    with watched("cpu", total=TOTAL) as seen:
        yield seen


@pytest.fixture
def by_name(seen, tmp_path, monkeypatch):
    """Makes an `LLM` that loads its own model onto the card."""
    tiny.model(intermediate_size=1024).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("pagedllm.models.loading.has_gpu", lambda: True)
    monkeypatch.setattr("transformers.PreTrainedModel.to", lambda model, device: seen.card.load(model))
    return lambda **options: LLM(tmp_path, **SMALL | options)


def pool_limit(model):
    return registry.attachment(model).engine(model).limits.pool_tokens // 16 * tiny.PAGE_BYTES


def test_a_loaded_models_share_counts_that_engine_alone(seen, by_name):
    first = by_name(gpu_memory_utilization=0.45)
    first.generate(tiny.as_prompts(tiny.prompts(100, 100)), tiny.greedy(2, logprobs=1, repetition_penalty=2))
    assert 0.43 * TOTAL < seen.card.memory.reserved <= 0.45 * TOTAL

    second = by_name(gpu_memory_utilization=0.45)

    assert second.stats().kv_bytes == first.stats().kv_bytes > 0.35 * TOTAL


def test_a_loaded_model_takes_no_more_than_is_free(seen, by_name):
    seen.card.memory.foreign = TOTAL // 2
    assert 0.35 * TOTAL < by_name().stats().kv_bytes < 0.45 * TOTAL


def test_a_borrowed_models_share_counts_everyone_and_is_taken_on_demand(seen):
    seen.card.memory.foreign = TOTAL // 2
    model = seen.card.load(tiny.model())
    llm = LLM(model, gpu_memory_utilization=0.75, **SMALL)
    assert llm.stats().kv_bytes == tiny.PAGE_BYTES
    assert 0.22 * TOTAL < pool_limit(model) < 0.25 * TOTAL


def test_room_for_activations_follows_the_model_and_suffices(seen):
    def spare(inner):
        model = seen.card.load(tiny.model("gpt2", n_inner=inner))
        with LLM(model, gpu_memory_utilization=1, max_num_seqs=4, max_num_batched_tokens=512, enforce_eager=True):
            layer = registry.attachment(model).engine(model).limits.pool_tokens * 2 * 2 * 64 * 4
            return seen.card.memory.free - layer

    # The hidden size is the same, so an estimate from that would be too.
    assert 512 * 2048 * 4 < spare(2048) - spare(64) < 5 * 512 * 2048 * 4


def test_a_full_pool_and_what_its_growth_left_behind_stay_within_the_share(seen):
    model = seen.card.load(tiny.model())
    llm = LLM(model, gpu_memory_utilization=0.1, max_num_seqs=16, max_num_batched_tokens=64, speculative_config=None)
    seen.card.waits.clear()
    llm.generate(tiny.as_prompts(tiny.prompts(*[500] * 16)), tiny.greedy(500))
    assert llm.stats().kv_bytes == pool_limit(model)
    assert 0 < len(seen.card.waits) <= 2
    assert seen.card.memory.reserved <= 0.1 * TOTAL


def test_a_crowded_card_that_cannot_hold_the_largest_step_still_answers(seen):
    model = seen.card.load(tiny.model())
    seen.card.memory.foreign = TOTAL - 4 * MB
    tiny.assert_logits_are_stocks(LLM(model, gpu_memory_utilization=1, max_num_seqs=4), model, tiny.prompts(20), 4)


def test_a_step_that_fails_in_one_large_allocation_leaves_the_pool_a_quarter(seen):
    model = seen.card.load(tiny.model("gpt2", n_inner=16384))
    free = seen.card.memory.free
    with LLM(model, gpu_memory_utilization=1, enforce_eager=True, max_num_seqs=4):
        assert 0.2 * free < 2 * pool_limit(model) <= 0.25 * free


def test_the_measuring_step_keeps_within_a_table_of_positions(seen):
    short = tiny.model("gpt2", max_position_embeddings=64)
    with pytest.raises(pagedllm.InvalidRequestError, match="Lower it"):
        LLM(short, max_model_len=128, max_num_seqs=2, max_num_batched_tokens=128)


def test_bf16_on_a_card_that_only_emulates_it_gets_advice(seen, caplog):
    with mock.patch("torch.cuda.is_bf16_supported", return_value=False):
        LLM(tiny.model().half(), **SMALL)
        assert not caplog.text
        LLM(tiny.model().bfloat16(), **SMALL)
    assert "dtype=float16" in caplog.text


def test_closing_gives_all_back(seen):
    model = seen.card.load(tiny.model())
    weights = seen.card.memory.reserved
    with LLM(model, **SMALL) as llm:
        llm.generate(tiny.as_prompts(tiny.prompts(200)), tiny.greedy(4, presence_penalty=1))
        assert seen.card.memory.reserved > weights + 12 * tiny.PAGE_BYTES
    assert seen.card.memory.reserved < weights + tiny.PAGE_BYTES


def test_memory_that_torch_has_cached_does_not_keep_graphs_from_being_recorded(seen):
    model = seen.card.load(tiny.model())
    seen.card.memory.cached = seen.card.memory.free
    llm = LLM(model, kv_cache_memory_bytes=MB, **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(20), 4)


def test_graphs_that_found_no_memory_are_recorded_later(seen, caplog, monkeypatch):
    monkeypatch.setattr("pagedllm.runner.graphs._STEPS_UNTIL_RETRY", 8)
    model, record = tiny.model(), Recorder.record

    def only_small_ones(recorder, work):
        return record(recorder, work if work.args[0].tokens < 16 else lambda: torch.empty(TOTAL))

    with mock.patch.object(Recorder, "record", only_small_ones), caplog.at_level(logging.WARNING, "pagedllm"):
        llm = LLM(model, speculative_config=None, **SMALL)
    assert len(caplog.records) == 1
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(20), 10)
    assert seen.replayed == 9

    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(20, seed=1), 10)
    assert seen.replayed == 19


def test_a_caller_with_a_stream_of_its_own_is_waited_for_and_left_alone(seen):
    model, own = pagedllm.enable(tiny.model(), **SMALL), torch.cuda.Stream()
    with torch.cuda.stream(own):
        tiny.assert_paged_is_stock(model, **tiny.padded(tiny.prompts(9)), max_new_tokens=3)
    assert own in seen.card.default_stream.follows
    assert seen.card.streams_used == {seen.card.default_stream}


def test_a_rank_takes_its_own_gpu():
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.set_device", autospec=True) as chose,
    ):
        assert devices.take_device(1) == (torch.device("cuda:1"), "nccl")
    chose.assert_called_once_with(torch.device("cuda:1"))
