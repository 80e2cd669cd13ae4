import pytest
import torch

import architectures
import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, UnsupportedError
from pagedllm.engine.lifecycle import registry

ROWS = tiny.prompts(1, 9, 9, 30, shared=17)


def slot_bytes(model):
    paged = registry.attachment(model).engine(model).model
    return sum(state.bytes for mixer in paged.mixers for state in mixer.states)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "granitemoehybrid"])
def test_states_are_right_when_requests_are_chunked_and_preempted_and_seats_change_hands(name, device):
    model = architectures.build(name).to(device)
    llm = LLM(model, max_num_batched_tokens=13, max_num_seqs=3, enable_prefix_caching=False)
    tables = registry.attachment(model).engine(model)._stepper.scheduler.tables
    tables.allocator.limit = 5

    outputs = tiny.assert_logits_are_stocks(llm, model, ROWS, 18)

    assert llm.stats().preemptions > 0
    assert [output.num_cached_tokens for output in outputs] == [0] * 4


@pytest.mark.parametrize("name", ["lfm2", "qwen3_next"])
def test_beams_fork_their_states(name):
    model = architectures.build(name)
    tiny.assert_paged_is_stock(model, **tiny.padded([ROWS[1], ROWS[2]]), max_new_tokens=8, num_beams=3)
    assert pagedllm.stats(model).prompt_tokens == 2 * len(ROWS[1])


def test_states_count_against_the_budget_and_bound_the_batch():
    model = architectures.build("qwen3_next")
    budget = 8 * slot_bytes(model) + 2**16
    llm = LLM(model, kv_cache_memory_bytes=budget)

    llm.generate(tiny.as_prompts(tiny.prompts(*[3] * 40)), tiny.greedy(3))

    stats = llm.stats()
    assert stats.peak_running * slot_bytes(model) < stats.kv_bytes <= budget
    assert 1 < stats.peak_running < 40
    with pytest.raises(InvalidRequestError, match="Raise kv_cache_memory_bytes"):
        LLM(model, kv_cache_memory_bytes=2 * slot_bytes(model))


def test_nothing_is_guessed_for_a_state_that_cannot_be_taken_back():
    model, row = architectures.build("lfm2"), [5, 6, 7] * 8
    llm = LLM(model)
    assert llm.generate({"prompt_token_ids": row}, tiny.greedy(30))[0].outputs[0].token_ids == tiny.solo(model, row, 30)
    assert llm.stats().draft_tokens == 0
    with pytest.raises(UnsupportedError, match="recurrent layers"):
        LLM(model, speculative_config={"model": tiny.model()})


def test_a_nan_state_stays_with_its_request():
    model = architectures.build("lfm2", tie_word_embeddings=False)
    llm, expected = LLM(model, max_num_seqs=1), tiny.solo(model, [5, 6], 4)
    with torch.no_grad():
        model.get_input_embeddings().weight[258] = torch.nan
    bad, good = llm.generate(tiny.as_prompts([[258, 6], [5, 6]]), tiny.greedy(4), return_exceptions=True)
    assert "NaN" in str(bad)
    assert good.outputs[0].token_ids == expected
