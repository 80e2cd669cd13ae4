"""A shadow's experts run on the kernels where that gives what their own code would."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.integrations import moe

import pagedllm
import pagedllm_kernels
import tiny
from pagedllm import LLM
from pagedllm.models.layers import experts
from pagedllm.models.shadow import make_shadow
from pagedllm.models.split import shards
from pagedllm_kernels import Experts, reference
from pagedllm_kernels.program import ExpertProduct

FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4},
    },
}


def model_of(family="mixtral", **changes):
    model = tiny.model(family, **FAMILIES[family] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(parameter)
    return model


@pytest.fixture
def products():
    kernels = pagedllm_kernels.for_device(torch.device("cpu"))
    if kernels is reference:
        pytest.skip("the Numba kernels do not support this processor")
    with (
        mock.patch.object(kernels, "expert_linear", wraps=kernels.expert_linear) as spy,
        mock.patch.object(kernels.Decoder, "run", autospec=True, side_effect=kernels.Decoder.run) as spy.programs,
    ):
        yield spy


def weights_read(products):
    """By a module's own call, or inside a program."""
    steps = [step for call in products.programs.call_args_list for step in call.args[0]._program.steps]
    parts = [step.part for step in steps if isinstance(step, ExpertProduct)]
    return {id(part.weight) for part in parts + [call.args[2] for call in products.call_args_list]}


def on_kernels(module, kernels=reference):
    shadow = make_shadow(module)
    experts.install(shadow, kernels)
    return shadow


@pytest.mark.parametrize(("family", "implementation"), [("mixtral", "eager"), ("qwen3_moe", None)])
def test_logits_are_stocks_and_the_users_experts_are_left_alone(products, family, implementation):
    model = model_of(family, experts_implementation=implementation)
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(33, 5, 18), 8)

    stacks = [parameter for parameter in model.parameters() if parameter.ndim == 3]
    assert weights_read(products) == set(map(id, stacks))
    assert not any("forward" in vars(module) for module in model.modules())


def test_autocast_reaches_the_experts(products):
    mlp, x = model_of(experts_implementation="eager").model.layers[0].mlp, torch.randn(1, 9, 64)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = on_kernels(mlp, SimpleNamespace(expert_linear=products))(x), mlp(x)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.02)
    assert [call.args[0].dtype for call in products.call_args_list] == [torch.bfloat16] * 2


def hooked(model, monkeypatch):
    model.model.layers[0].mlp.experts.register_forward_hook(lambda module, inputs, output: 2 * output)
    pagedllm.enable(model, per_token_hooks=True)
    return 2


def adapted(model, monkeypatch):
    peft = pytest.importorskip("peft")
    targets = ["layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"]
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False))
    return 2


def parametrised(model, monkeypatch):
    nn.utils.parametrize.register_parametrization(model.model.layers[0].mlp.experts, "down_proj", nn.Tanh())
    return 2


def replaced(model, monkeypatch):
    name, stock = model.config._experts_implementation, moe.grouped_mm_experts_forward
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, name, lambda *inputs: 2 * stock(*inputs))
    return 0


def placed(model, monkeypatch):
    """As a device_map leaves it, which is no change."""
    pytest.importorskip("accelerate.hooks").attach_execution_device_hook(model, "cpu")
    return 4


@pytest.mark.parametrize("change", [hooked, adapted, parametrised, replaced, placed])
def test_experts_that_the_user_has_changed_keep_their_own_code(products, monkeypatch, change):
    model = model_of()
    untouched_weights = change(model, monkeypatch)
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(9, 5), 3)
    assert len(weights_read(products)) == untouched_weights


class Wrapped(nn.Parameter):
    """As a quantised or sharded weight is."""


@pytest.mark.parametrize(
    "convert",
    [
        lambda weight: Wrapped(weight),
        lambda weight: nn.Parameter(weight.to(torch.float8_e4m3fn)),
        lambda weight: nn.Parameter(weight.mT.contiguous().mT),
        lambda weight: nn.Parameter(weight[..., :24].contiguous()),
    ],
    ids=["subclass", "fp8", "strided", "odd-depth"],
)
def test_weights_that_the_kernels_cannot_read_keep_their_own_code(convert):
    module = model_of().model.layers[0].mlp.experts
    assert "forward" in vars(on_kernels(module))
    module.down_proj = convert(module.down_proj.data)
    assert "forward" not in vars(on_kernels(module))


@torch.no_grad()
def test_the_slices_of_two_ranks_add_up(products):
    whole, total = model_of().model.layers[0].mlp.experts, 0
    inputs = torch.randn(7, 64), torch.randint(4, (7, 2)), torch.rand(7, 2)
    for rank in range(2):
        part = make_shadow(whole)
        part.gate_up_proj = nn.Parameter(torch.cat(whole.gate_up_proj.chunk(4, 1)[rank::2], 1))
        part.down_proj = nn.Parameter(whole.down_proj.chunk(2, 2)[rank].contiguous())
        summed = shards.Summed(part, SimpleNamespace(shards=2, sum=lambda own: own))
        total += on_kernels(summed, SimpleNamespace(expert_linear=products))(*inputs)
    torch.testing.assert_close(total, whole(*inputs))
    assert products.call_count == 4


# Opaque to the tracer, as a kernel launch is to a CUDA graph.
@torch.library.custom_op("pagedllm_tests::experts_alone", mutates_args=())
def expert_linear(x: Tensor, choices: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return reference.expert_linear(x, choices, Experts(weight, bias, transposed))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_recorded_block_follows_new_routing_whatever_its_padding_holds(family):
    mlp = model_of(family, experts_implementation="eager").model.layers[0].mlp
    shadow = on_kernels(mlp, SimpleNamespace(expert_linear=lambda x, choices, part: expert_linear(x, choices, *part)))
    recorded, replayed = torch.randn(2, 1, 8, 64)
    replayed[:, 5:] = torch.nan
    with pytest.raises(RuntimeError, match="get value out of a tracing tensor"):
        make_fx(mlp)(recorded)

    actual, expected = make_fx(shadow)(recorded)(replayed), mlp(replayed[:, :5])

    if family == "gpt_oss":  # it returns its router's scores too
        actual, expected = actual[0], expected[0]
    torch.testing.assert_close(actual[:, :5], expected, atol=1e-4, rtol=1e-4)
