"""Tiny fused models through the whole engine on the Triton kernels."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pagedllm_kernels
import tiny
from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm import LLM, SamplingParams
from pagedllm.runner.runner import Runner


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def device(request, monkeypatch):
    kernels, device = load_implementation(request.param)
    monkeypatch.setattr(pagedllm_kernels, "for_device", lambda _: kernels)
    return device


def spy(name):
    """On one of the decoder's operations. A model whose fused layers fail the probe would quietly do without."""
    from pagedllm_kernels.gpu import decoder

    return mock.patch.object(decoder, name, wraps=getattr(decoder, name))


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_fused_layers_give_stocks_logits(device, family):
    model = tiny.model(family, device)
    llm = LLM(model, max_num_batched_tokens=16, speculative_config=None)
    with spy("gated") as gated:
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(3, 22), 3)
    assert gated.called


def test_a_shared_prefix_gives_stocks_logits(device):
    model = tiny.model(device=device, num_hidden_layers=1)
    llm = LLM(model, speculative_config=None)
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


class NoWaiting(TorchDispatchMode):
    """Refuses the operations whose result the host would have to wait for, if they ran on a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is torch.ops.aten.index:
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        return op(*args, **(kwargs or {}))


def test_a_decode_step_with_top_p_never_waits_for_the_device(device, monkeypatch):
    # So flat that the best 256 tokens fall short.
    params = SamplingParams(temperature=50, top_p=0.95, seed=1, max_tokens=4, ignore_eos=True)
    llm = LLM(tiny.model(device=device, num_hidden_layers=1, vocab_size=1024), speculative_config=None)
    prompts, run, checked = tiny.as_prompts(tiny.prompts(3, 5)), Runner.run, []
    if device.type == "cuda":
        llm.generate(prompts, params)  # compiling and recording may wait

    def guarded(self, plan):
        if plan.chunks:
            return run(self, plan)
        checked.append(plan)
        if device.type == "cpu":
            # The dispatcher does not see tolist. The step's tokens are read with it, but only when it is finished.
            with NoWaiting(), mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
                return run(self, plan)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(self, plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    if device.type == "cpu":
        monkeypatch.setattr("pagedllm.runner.runner.to_host", lambda tokens: lambda: tokens.tolist())
    monkeypatch.setattr(Runner, "run", guarded)
    with spy("gated") as gated:
        outputs = llm.generate(prompts, params)

    assert [len(output.outputs[0].token_ids) for output in outputs] == [4, 4]
    assert len(checked) >= 3
    assert gated.called
