"""Pages come back from host memory with the bits that they had."""

from unittest import mock

import pytest
import torch

import architectures
import tiny
from gate import gate
from pagedllm import LLM, InvalidRequestError
from pagedllm.engine.lifecycle import registry
from pagedllm.runner.pool import page_bytes
from stand_in import Card
from watched_graphs import SMALL, watched

ROWS = tiny.prompts(70, 70, 70)
MB = 2**20


def engine_of(model):
    return registry.attachment(model).engine(model)


def cramped(model, **options):
    """Idle pages grow its pool no further, so each prompt evicts the one before."""
    llm = LLM(model, **{"cpu_offload_kv_bytes": 16 * MB, "speculative_config": None} | options)
    engine = llm._calls.engine()
    capacity = engine._stepper._shortage.capacity
    engine._stepper.scheduler.tables.allocator.limit = capacity.pages_for(80) + 2 * capacity.state_pages
    return llm


def ask(llm, row):
    (output,) = llm.generate({"prompt_token_ids": row}, tiny.greedy(4, logprobs=tiny.VOCAB))
    return tiny.table(output.outputs[0].logprobs), output.num_cached_tokens


def assert_come_back_unchanged(llm):
    """The last tokens are computed alike after a hit in the pool and in the tier, so even a GPU gives the same bits."""
    expected = [[ask(llm, row) for _ in range(2)][1] for row in ROWS]
    assert llm.stats().reloaded_pages == 0
    for row, (logprobs, _) in zip(ROWS, expected, strict=True):
        before, (actual, cached) = llm.stats().reloaded_pages, ask(llm, row)
        assert torch.equal(actual, logprobs)
        assert cached == 64
        assert llm.stats().reloaded_pages > before


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text:shared_kv", "deepseek_v3", "qwen3_5_text"])
def test_windows_shared_layers_latents_and_states_come_back(name, device):
    model = architectures.build(name).to(device)
    assert_come_back_unchanged(llm := cramped(model))
    tiny.assert_logits_are_stocks(llm, model, ROWS, 4)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_fp8_pages_come_back_in_several_batches(device, monkeypatch):
    monkeypatch.setattr("pagedllm.runner.host_pages._STAGED_BYTES", tiny.PAGE_BYTES * 3 // 4)
    assert_come_back_unchanged(cramped(tiny.model(device=device), kv_cache_dtype="fp8"))


def test_a_draft_model_guesses_after_a_hit_in_the_tier():
    model = tiny.model()
    llm = cramped(model, speculative_config={"model": tiny.model()})
    outputs = [llm.generate({"prompt_token_ids": row}, tiny.greedy(9))[0] for row in ROWS * 2]
    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(model, row, 9) for row in ROWS] * 2
    assert llm.stats().reloaded_pages > 0
    assert llm.stats().accepted_tokens == llm.stats().draft_tokens > 0


def test_the_limit_holds_where_pages_lie_across_slabs():
    model = tiny.model(num_hidden_layers=3)
    size = page_bytes(engine_of(model).model, 16)
    llm = cramped(model, cpu_offload_kv_bytes=14 * size - 1)
    assert_come_back_unchanged(llm)
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(70, 70, seed=1), 2)
    slabs = [slab.untyped_storage().nbytes() for slab in engine_of(model)._stepper.runner._host_pages._slabs]
    assert (llm.stats().host_pages, llm.stats().host_kv_bytes, sum(slabs)) == (13, 13 * size, 13 * size)
    assert all(slab.bit_count() == 1 for slab in slabs)


def test_an_edit_of_the_weights_and_a_restart_each_empty_the_tier():
    model = tiny.model()
    llm = cramped(model)
    tiny.assert_logits_are_stocks(llm, model, ROWS, 2)
    assert llm.stats().host_pages > 0
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert [output.num_cached_tokens for output in tiny.assert_logits_are_stocks(llm, model, ROWS, 2)] == [0] * 3

    with gate() as held:
        held.failure = MemoryError()  # in the step that brings the first prompt back
        held.opened.set()
        tiny.assert_logits_are_stocks(llm, model, [*ROWS, ROWS[0]], 2)
    assert llm.stats().reloaded_pages > 0


def test_a_salt_holds_in_the_tier():
    llm = cramped(tiny.model())
    asked = [(ROWS[0], "a"), (ROWS[1], "a"), (ROWS[0], "b"), (ROWS[0], "a")]
    outputs = [llm.generate({"prompt_token_ids": row}, tiny.greedy(2, cache_salt=salt))[0] for row, salt in asked]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 64]


@pytest.mark.parametrize(("size", "advice"), [(tiny.PAGE_BYTES - 1, "Raise it"), (2**60, "[Ll]ower")])
@pytest.mark.parametrize("pool", [None, MB])
def test_a_size_that_cannot_work_is_refused_by_name(size, advice, pool):
    with pytest.raises(InvalidRequestError, match="cpu_offload_kv_bytes") as raised:
        LLM(tiny.model(), cpu_offload_kv_bytes=size, kv_cache_memory_bytes=pool)
    raised.match(advice)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_on_a_gpu_the_memory_is_pinned_at_the_start_and_no_copy_waits(name):
    model, copies = architectures.build(name), []

    def launch(function, arguments, *others, **named):
        if function is torch.ops.aten.copy_.default and pinned & {
            x.untyped_storage().data_ptr() for x in arguments[:2]
        }:
            copies.append(arguments[2:])
        return Card.launch(seen.card, function, arguments, *others, **named)

    with watched("cpu") as seen:
        llm = cramped(model, **SMALL)
        slabs = engine_of(model)._stepper.runner._host_pages._slabs
        pinned = {slab.data_ptr() for slab in slabs if hasattr(slab, "filled_after")}
        assert len(pinned) == len(slabs) > 0
        with mock.patch.object(seen.card, "launch", launch):
            assert_come_back_unchanged(llm)
            seen.card.waits.clear()
            outputs = llm.generate(tiny.as_prompts(ROWS), tiny.greedy(4))
        assert seen.card.waits == []
    assert set(copies) == {(True,)}  # non_blocking
    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(model, row, 4) for row in ROWS]
