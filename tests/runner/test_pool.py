"""What memory a model's past takes."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import architectures
import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.engine.lifecycle import registry
from pagedllm.insides import limits_of
from pagedllm.models.paged_model import PagedModel


def pool_bytes_after(model, tokens):
    with LLM(model, enable_prefix_caching=False, max_num_batched_tokens=32) as llm:
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(tokens), 20)
        return llm.stats().kv_bytes


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_windowed_models_memory_levels_off(device):
    model = tiny.model("mistral", device)
    assert pool_bytes_after(model, 100) == pool_bytes_after(model, 900)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text", "gpt_oss", "llama4_text"])
def test_windows_among_full_layers_let_a_longer_request_fit(name, device):
    more = {"global_head_dim": 32} if name == "gemma4_text" else {}
    model = architectures.build(name, max_position_embeddings=512, **more).to(device)
    layers = registry.attachment(model).engine(model).model.layers
    whole = sum(4 * layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in layers if layer.source is None)
    llm = LLM(model, kv_cache_memory_bytes=340 * whole, max_num_batched_tokens=32)

    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(390), 6)

    assert llm.stats().kv_bytes <= 340 * whole


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_prefix_longer_than_the_window_is_reused(family):
    model = tiny.model(family)
    llm = LLM(model)
    outputs = tiny.assert_logits_are_stocks(llm, model, tiny.prompts(70, 3, 9, shared=200), 6)
    assert [output.num_cached_tokens for output in outputs] == [0, 192, 192]


@pytest.mark.parametrize("arguments", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 5}])
def test_a_callers_own_loop_runs_past_the_window(arguments):
    model = tiny.model("gemma3_text")
    tiny.assert_paged_is_stock(model, **tiny.padded([[5, 6, 7] * 20]), max_new_tokens=50, **arguments)
    assert pagedllm.stats(model).prompt_tokens < 70


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(each.alias_info for each in function._schema.returns):
            self.bytes += result.nbytes
        return result


@pytest.mark.slow
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_steps_activations_do_not_grow_with_the_prompt(device):
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny.model(device=device, max_position_embeddings=40_000, **small)
    forward, steps = PagedModel.forward, []

    def measured(*arguments):
        with Allocations() as taken:
            logits = forward(*arguments)
        steps.append(taken.bytes)
        return logits

    llm, (row,) = LLM(model, max_num_batched_tokens=512, enforce_eager=True), tiny.prompts(32_768)
    with mock.patch.object(PagedModel, "forward", measured):
        (output,) = llm.generate({"prompt_token_ids": row}, tiny.greedy(1, logprobs=tiny.VOCAB))

    assert len(steps) == 64
    assert 0 < max(steps) < 1.05 * steps[0]
    torch.testing.assert_close(
        tiny.table(output.outputs[0].logprobs), tiny.stock_logprobs(model, row)[-1:], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fp8_holds_twice_the_tokens_of_bf16_and_stays_close(family, device):
    model, rows = tiny.model(family, device, initializer_range=0.1).bfloat16(), tiny.prompts(60)
    held, tables = [], []
    for kind in ("auto", "fp8"):
        llm = LLM(model, kv_cache_dtype=kind, kv_cache_memory_bytes=2**20)
        held.append(limits_of(llm).pool_tokens)
        (output,) = llm.generate(tiny.as_prompts(rows), tiny.greedy(1, prompt_logprobs=tiny.VOCAB))
        tables.append(tiny.table(output.prompt_logprobs[1:]))
    assert held[1] == 2 * held[0]
    assert 0 < (tables[1] - tables[0]).std() < 0.1 * tables[0].std()


def test_an_unknown_cache_dtype_is_refused():
    with pytest.raises(InvalidRequestError, match="kv_cache_dtype"):
        LLM(tiny.model(), kv_cache_dtype="int4")
