import copy

import pytest
import torch

import architectures
import pagedllm
import sweep
import tiny
from pagedllm import LLM, UnsupportedError
from pagedllm.engine.lifecycle import registry

NAMES = ["llama:dynamic", "phi3:longrope"]
# The threshold is 24. These share a page, which only those on the same side of it may reuse.
ROWS = tiny.prompts(1, 4, 20, 30, 20, shared=17)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_requests_keep_their_own_frequencies_when_cached_and_preempted(name, device):
    model = architectures.build(name).to(device)
    stock = sweep.Stock(copy.deepcopy(model).cpu())
    llm = LLM(model, max_model_len=96, max_num_batched_tokens=40)
    registry.attachment(model).engine(model)._stepper.scheduler.tables.allocator.limit = 7
    before = {key: value.clone() for key, value in model.named_buffers()}

    for row, output in zip(
        ROWS, llm.generate(tiny.as_prompts(ROWS), tiny.greedy(20, logprobs=tiny.VOCAB)), strict=True
    ):
        answer = output.outputs[0]
        torch.testing.assert_close(tiny.table(answer.logprobs), stock.decode(row, answer.token_ids), atol=2e-4, rtol=0)

    assert llm.stats().preemptions > 0
    assert llm.stats().cached_tokens > 0
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("arguments", [{}, {"num_beams": 2}], ids=["guessed", "beams"])
def test_an_answer_that_crosses_the_threshold_is_stocks(name, arguments):
    model = architectures.build(name)
    arguments = {**tiny.padded([[5, 6, 7] * 6]), "max_new_tokens": 16, **arguments}
    # Phi-3 computes all again at the threshold, which older releases of transformers get wrong.
    expected = copy.deepcopy(model).generate(**arguments, use_cache=name == "llama:dynamic")
    tiny.solo(model, ROWS[3], 2)  # dynamic RoPE remembers this length

    assert torch.equal(model.generate(**arguments, backend="paged"), expected)
    assert pagedllm.stats(model).steps > 0


def test_running_without_a_cache_is_refused_only_where_it_would_matter():
    model = architectures.build("llama:dynamic")
    tiny.assert_paged_is_stock(model, **tiny.padded(ROWS[:1]), max_new_tokens=6, use_cache=False)
    with pytest.raises(UnsupportedError, match="use_cache=False"):
        model.generate(**tiny.padded(ROWS[:1]), max_new_tokens=10, use_cache=False, backend="paged")


def test_dynamic_rope_takes_a_prompt_past_its_threshold_without_options():
    model = architectures.build("llama:dynamic")
    tiny.assert_paged_is_stock(model, **tiny.padded(ROWS[3:4]), max_new_tokens=3)
    assert LLM(model).max_model_len == 24 * 8


def test_what_stock_would_compute_with_other_frequencies_is_refused():
    model, call = architectures.build("llama:dynamic"), {**tiny.padded([[5, 6, 7] * 6]), "backend": "paged"}
    model.generate(**call, max_new_tokens=7, prompt_lookup_num_tokens=3)
    with pytest.raises(UnsupportedError, match="assisted decoding"):
        model.generate(**call, max_new_tokens=8, prompt_lookup_num_tokens=3)

    def cache(tokens, **more):
        return model.generate(**call | more, max_new_tokens=tokens, return_dict_in_generate=True)[tiny.CACHE]

    ours, theirs = cache(12), cache(12, backend="transformers")
    torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys, atol=1e-4, rtol=0)
    pagedllm.enable(model, kv_cache_memory_bytes=8 * tiny.PAGE_BYTES)  # a cache is then computed when it is read
    short, long = cache(7), cache(8)
    assert short.get_seq_length() == 24
    with pytest.raises(UnsupportedError, match="own frequencies"):
        long.get_seq_length()
