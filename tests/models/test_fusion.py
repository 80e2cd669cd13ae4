from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers.models.cohere import modeling_cohere

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError, UnsupportedError
from pagedllm_kernels.cpu import Decoder, matmul

pytestmark = pytest.mark.usefixtures("two_threads")

ROWS = tiny.prompts(1, 30, 150)


def trained(family="llama", **changes):
    """Norm weights and biases start as ones and zeros, which would hide a kernel that ignored them."""
    model = tiny.model(family, **changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def fused_runs(model):
    """The lengths of the runs of layers that went to the kernels, in a call that matched stock."""
    llm = LLM(model)
    with mock.patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as run:
        tiny.assert_logits_are_stocks(llm, model, ROWS, 8)
    return [len(call.args[-1]) for call in run.call_args_list[: run.call_count // llm.stats().steps]]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 48}),
        ("gemma", {"head_dim": 32}),
        ("gemma2", {}),
        ("gemma3_text", {}),
    ],
)
def test_recognised_layers_run_as_one_call(family, changes):
    assert fused_runs(trained(family, **changes)) == [2]


def test_a_layer_with_a_hook_stays_as_it_is():
    model = trained(num_hidden_layers=4)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 1.001)
    assert fused_runs(pagedllm.enable(model, per_token_hooks=True)) == [1, 2]


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, {"head_dim": 24}, {"intermediate_size": 100}], ids=str)
def test_other_layers_are_not_fused(changes):
    assert fused_runs(trained(**changes)) == []


def test_a_layer_that_only_looks_familiar_is_not_fused(monkeypatch):
    # The library's own function, so that only the trial can tell.
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", modeling_cohere.rotate_half)
    with pytest.warns(UserWarning, match="fused layers .now the model's own code.*off stock's"):
        assert fused_runs(trained()) == []


def test_long_bf16_steps_go_to_torch_where_the_cpu_has_instructions_for_them(monkeypatch):
    monkeypatch.setattr(matmul, "_blas_dtypes", lambda: (torch.float32, torch.bfloat16))
    model = trained().bfloat16()
    (row,) = tiny.prompts(200)
    llm = LLM(model)
    with mock.patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as run:
        (output,) = llm.generate(tiny.as_prompts([row]), tiny.greedy(2, logprobs=tiny.VOCAB))
    assert run.call_count == 1
    expected = tiny.stock_logprobs(model.float(), row + output.outputs[0].token_ids)[199:-1]
    assert (tiny.table(output.outputs[0].logprobs) - expected).std() < 0.1 * expected.std()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_converting_the_model_under_a_request_fails_it_cleanly(dtype):
    model = trained().to(dtype)
    llm = LLM(model)
    with gate() as held, ThreadPoolExecutor(1) as thread:
        call = thread.submit(llm.generate, {"prompt_token_ids": [5]})
        assert held.reached.wait(30)
        model.bfloat16()
        held.opened.set()
        with pytest.raises(EngineError, match="converted"):
            call.result()


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_batch_invariant_logits_have_the_same_bits_alone_batched_chunked_and_cached(family, dtype, device):
    def scores(rows, **options):
        model = trained(family, intermediate_size=720, final_logit_softcapping=30.0).to(device, dtype)
        outputs = LLM(model, batch_invariant=True, **options).generate(tiny.as_prompts(rows), params)
        return tiny.table(outputs[-1].outputs[0].logprobs), outputs[-1].num_cached_tokens

    params, rows = tiny.greedy(6, logprobs=tiny.VOCAB), tiny.prompts(*range(1, 20), 45, shared=290)
    alone, _ = scores(rows[-1:])
    crowded, cached = scores(rows, max_num_batched_tokens=100)
    assert cached > 0
    assert torch.equal(crowded, alone)


def test_batch_invariant_is_refused_where_a_layer_is_not_fused():
    with pytest.raises(UnsupportedError, match="batch_invariant"):
        LLM(tiny.model("gpt2"), batch_invariant=True)
