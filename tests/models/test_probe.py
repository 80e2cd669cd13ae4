"""Models that the engine would get wrong are refused, by name and with the cause."""

import pytest
import torch
from transformers import AttentionInterface, BitsAndBytesConfig

import pagedllm
import tiny
from pagedllm import LLM, UnsupportedError
from pagedllm.insides import engine_of
from pagedllm.models.attach import attach
from pagedllm.models.loading import load_model
from pagedllm.models.trials.probe import Probe
from pagedllm.options import Options

INPUTS = tiny.padded(tiny.prompts(6))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mamba", {}, "recurrent|no attention layer"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "attention interface"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"sliding_window": 30}, "sliding windows"),
        ("llama", {"attn_temperature_tuning": True}, "attn_temperature_tuning"),
        ("llama", {"head_dim": 528}, "wider than 512"),
        ("llama", {"dtype": "float64"}, "float64"),
    ],
)
def test_refused(family, changes, cause):
    model = tiny.model(family, **changes)
    with pytest.raises(UnsupportedError, match=f"{type(model).__name__}.*({cause})"):
        model.generate(**INPUTS, max_new_tokens=2, backend="paged")
    with pytest.raises(UnsupportedError, match=cause):
        LLM(model)
    assert pagedllm.stats(model) == pagedllm.Stats()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_mixes_tokens_outside_attention_is_caught(dtype):
    model = tiny.model().to(dtype)
    hook = model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + out.roll(1, dims=1))
    with pytest.raises(UnsupportedError, match="off stock's"):
        LLM(model, per_token_hooks=True)
    hook.remove()
    LLM(model)


def test_only_a_model_with_experts_may_have_a_few_tokens_far_off():
    model = tiny.model().bfloat16()
    paged = attach(model, Options())
    paged.shadow.lm_head.register_forward_hook(lambda _, args, out: out.index_fill(1, torch.tensor([0]), 0))
    with pytest.raises(UnsupportedError, match="off stock's"):
        Probe(model, paged).check(paged)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["bf16", "a module of the user's", "bitsandbytes' int8", "torchao's W8A8"])
def test_a_real_model_that_rounding_unsettles_is_not_refused(case):
    """Stock's own logits swing there with the last bit of their input: at a few tokens, or quantised at all."""
    if case == "bitsandbytes' int8":
        pytest.importorskip("bitsandbytes")
        model = load_model(tiny.SMOL, model_kwargs={"quantization_config": BitsAndBytesConfig(load_in_8bit=True)})
    elif case == "torchao's W8A8":
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(
            (model := load_model(tiny.SMOL, "float32")).model, torchao.Int8DynamicActivationInt8WeightConfig()
        )
    else:
        model = load_model("HuggingFaceTB/SmolVLM-256M-Instruct")
        model.lm_head = model.lm_head if case == "bf16" else ToFloat(model.lm_head)
    llm = LLM(model)
    assert not any(choice.failed for choice in engine_of(llm).model.choices)
    (output,) = llm.generate("The capital of France is", tiny.greedy(1))
    assert output.outputs[0].token_ids == tiny.solo(model, output.prompt_token_ids, 1)


class ToFloat(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).float()


def test_a_forward_that_runs_the_original_attention_is_caught():
    model = tiny.model()
    hidden = [model.model.layers[0].forward]
    model.model.layers[0].forward = lambda *args, **kwargs: hidden[0](*args, **kwargs)
    with pytest.raises(UnsupportedError, match="only 1 calls from its 2 layers"):
        LLM(model, per_token_hooks=True)


def test_an_attention_function_of_the_users_is_not_replaced():
    AttentionInterface.register("my_attention", AttentionInterface()["sdpa"])
    with pytest.raises(UnsupportedError, match="my_attention"):
        LLM(tiny.model(attn_implementation="my_attention"))


def test_a_model_that_ignores_positions_is_caught_where_rounding_would_hide_it():
    model = tiny.model("gpt2").bfloat16()
    model.transformer.wpe.weight.data.mul_(0.05)
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(UnsupportedError, match="it ignores position_ids"):
        LLM(model, per_token_hooks=True)
