"""What is read from each library's layer computes what that layer does."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantisers
from pagedllm.models.layers import linears
from pagedllm.models.shadow import make_shadow
from pagedllm_kernels import reference
from quantisers import COMPRESSED, QUANTISERS, one_linear

peft = pytest.importorskip("peft")

X = torch.randn(2, 5, 192, generator=torch.Generator().manual_seed(0))


def assert_is_read(model, tolerance=1e-5):
    shadow = make_shadow(model)
    part = linears.read(shadow[0])
    assert part is not None
    linears.install(shadow, reference, False)
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            cast = shadow(X)
        actual, expected = shadow(X), model(X)
        with torch.autocast("cpu", torch.bfloat16):
            assert cast.dtype == model(X).dtype
    assert torch.equal(actual, reference.linear(X, part))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return part


def adapted(model, name="default", **settings):
    config = peft.LoraConfig(target_modules=["0"], r=5, lora_dropout=0.5, **settings)
    peft.inject_adapter_in_model(config, model, name)
    for key, tensor in model.named_parameters():
        if "lora_" in key:
            tensor.data += torch.randn_like(tensor) / 10
    return model.eval()


@pytest.mark.parametrize("kind", QUANTISERS)
def test_a_quantised_layer_gives_its_librarys_results_from_its_own_memory(kind):
    model = one_linear(kind)
    weight = model[0].weight_packed if hasattr(model[0], "weight_packed") else model[0].weight
    address = getattr(weight, "qdata", weight).data_ptr()

    part = assert_is_read(model)

    assert part.quantisation is not None
    assert part.weight.data_ptr() == address


@pytest.mark.parametrize("kind", ["gptq", "fp8"])
def test_a_layer_that_stock_has_unpacked_is_dense(kind):
    model = one_linear(kind)
    model(X)
    assert assert_is_read(model).quantisation is None


@pytest.mark.parametrize("kind", [None, "nf4-nested", "torchao-int8"])
@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_adapters_give_pefts_results(kind, settings):
    model = adapted(one_linear(kind), **settings, lora_bias=not settings and kind != "torchao-int8")
    (adapter,) = assert_is_read(model).adapters
    assert adapter.up is model[0].lora_B["default"].weight


@pytest.mark.parametrize("settings", [None, {}, {"use_dora": True}], ids=str)
def test_gpt2s_layers_are_read_transposed(settings):
    model = nn.Sequential(Conv1D(48, 192))
    nn.init.normal_(model[0].bias)
    assert assert_is_read(model if settings is None else adapted(model, fan_in_fan_out=True, **settings)).transposed


def test_several_adapters_apply_in_order_unless_disabled_or_merged():
    model = adapted(adapted(adapted(one_linear(), "a"), "b", use_dora=True), "c", lora_alpha=3)
    for active in (["a", "b", "c"], ["c", "b"], ["a"]):
        model[0].set_adapter(active)
        assert len(assert_is_read(model).adapters) == len(active)
    model[0].enable_adapters(False)
    assert not assert_is_read(model).adapters
    model[0].enable_adapters(True)
    model[0].merge()
    assert not assert_is_read(model).adapters


def hooked(pick):
    model = adapted(one_linear())
    pick(model[0]).register_forward_hook(lambda *_: None)
    return model


def with_own_forward(kind):
    model = one_linear(kind)
    own = model[0].forward
    model[0].forward = lambda x: 2 * own(x)
    return model


def quantised_by(quantise, *settings):
    quantise(model := one_linear(), *settings)
    return model


PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
UNREAD = {
    "a hook": lambda: hooked(lambda layer: layer),
    "a hook on the base": lambda: hooked(lambda layer: layer.base_layer),
    "a hook on an adapter": lambda: hooked(lambda layer: layer.lora_B["default"]),
    "another variant": lambda: adapted(one_linear(), alora_invocation_tokens=[1], task_type="CAUSAL_LM"),
    "a forward": lambda: with_own_forward(None),
    "a forward on a packed layer": lambda: with_own_forward("gptq"),
    "blocks that span rows": lambda: one_linear("nf4", depth=96),
    "three bits": lambda: quantised_by(quantisers.compress, quantisers.INT4 | {"num_bits": 3}, "pack-quantized"),
    "W8A8": lambda: quantised_by(quantisers.compress, *COMPRESSED["bytewise-int8"], PER_TOKEN),
    "torchao's W8A8": lambda: quantised_by(
        quantisers.with_torchao, lambda ao: ao.Int8DynamicActivationInt8WeightConfig()
    ),
}


@pytest.mark.parametrize("case", UNREAD)
def test_what_is_not_recognised_exactly_is_not_read(case):
    assert linears.read(make_shadow(UNREAD[case]())[0]) is None


@pytest.mark.parametrize("case", ["three bits", "W8A8"])
def test_a_packed_layer_that_is_not_read_runs_in_a_shadow_and_stays_packed(case):
    model = UNREAD[case]()
    before = list(model.parameters())

    actual = make_shadow(model)(X)

    assert list(map(id, model.parameters())) == list(map(id, before))
    assert torch.equal(actual, model(X))
