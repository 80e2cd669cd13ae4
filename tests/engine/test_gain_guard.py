"""DoRA's gains follow the weights that they are computed from."""

import pytest
import torch

import pagedllm
import tiny
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.lifecycle.gain_guard import GainGuard
from pagedllm.models.readers import dora

peft = pytest.importorskip("peft")

ROW = tiny.prompts(5)[0]  # less than a page, so that the prefix cache asks for no digest


@pytest.fixture
def model():
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], use_dora=True, init_lora_weights=False)
    return peft.get_peft_model(tiny.model(), config).eval()


def assert_is_stock(model):
    scored = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual = model.generate(**tiny.padded([ROW]), **scored, backend="paged")
    expected = model.generate(**tiny.padded([ROW]), **scored)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=1e-4)


def engine_of(model):
    return registry.attachment(inner := model.get_base_model()).engine(inner)


@pytest.mark.slow
@pytest.mark.parametrize("caching", [True, False])
def test_each_call_sees_every_edit_with_no_new_shadow(model, caching):
    pagedllm.enable(model, enable_prefix_caching=caching)
    assert_is_stock(model)
    shadow, layer = engine_of(model).model.shadow, model.get_base_model().model.layers[0].self_attn.v_proj
    assert dora.gains_of(shadow)

    for part in (
        layer.base_layer,
        layer.lora_A["default"],
        layer.lora_B["default"],
        *layer.lora_magnitude_vector.values(),
    ):
        part.weight.data.mul_(1.5)
        assert_is_stock(model)
    optimiser = torch.optim.SGD([tensor for tensor in model.parameters() if tensor.requires_grad], 0.5)
    model(torch.tensor([ROW]), labels=torch.tensor([ROW])).loss.backward()
    optimiser.step()
    assert_is_stock(model)
    layer.lora_B["default"].weight.data = 2 * layer.lora_B["default"].weight.data
    assert_is_stock(model)

    assert engine_of(model).model.shadow is shadow


def test_an_edit_while_a_request_runs_is_followed(model):
    paged = engine_of(model).model
    guard, gains = GainGuard(paged, editable=True), dora.gains_of(paged.shadow)[0]
    magnitudes, before = dora.sources_of(gains).magnitudes, gains.clone()
    guard.admit(undisturbed=False)
    guard.check()

    with torch.no_grad():
        magnitudes.mul_(2)
    guard.check()
    assert torch.equal(gains, 2 * before)

    magnitudes.data.mul_(2)
    for _ in range(16):
        guard.check()
    assert torch.equal(gains, 4 * before)
