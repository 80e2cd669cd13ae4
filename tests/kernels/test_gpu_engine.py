"""Tiny fused models through the whole engine on the Triton kernels."""

from unittest import mock

import pytest
import torch

import pagedllm_kernels
import tiny
from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm import LLM


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def device(request, monkeypatch):
    kernels, device = load_implementation(request.param)
    monkeypatch.setattr(pagedllm_kernels, "for_device", lambda _: kernels)
    return device


def spy(name):
    """On one of the decoder's operations. A model whose fused layers fail the probe does without."""
    from pagedllm_kernels.gpu import decoder

    return mock.patch.object(decoder, name, wraps=getattr(decoder, name))


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_fused_layers_give_stocks_logits(device, family):
    model = tiny.model(family, device)
    llm = LLM(model, max_num_batched_tokens=16, speculative_config=None, enforce_eager=True)
    with spy("gated") as gated:
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(3, 22), 3)
    assert gated.called


def test_a_shared_prefix_gives_stocks_logits(device):
    model = tiny.model(device=device, num_hidden_layers=1)
    llm = LLM(model, speculative_config=None, enforce_eager=True)
    with spy("paged_attention") as attention:
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(2, 3, 1, shared=272), 3)
    assert any(call.args[3].shared for call in attention.call_args_list)


def test_invariant_logits_have_the_same_bits_in_any_batch(device):
    rows, params = tiny.prompts(21, 3), tiny.greedy(2, logprobs=tiny.VOCAB)

    def first_logits(rows, **options):
        model = tiny.model("qwen3", device, num_hidden_layers=1).half()
        outputs = LLM(model, batch_invariant=True, **options).generate(tiny.as_prompts(rows), params)
        return tiny.table(outputs[0].outputs[0].logprobs)

    assert torch.equal(first_logits(rows, max_num_batched_tokens=16), first_logits(rows[:1]))
