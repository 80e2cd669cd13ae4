import pytest

import architectures
import tiny
from pagedllm import LLM
from pagedllm.engine.lifecycle import registry


def values_a_token(model):
    layer = registry.attachment(model).engine(model).model.layers[0]
    return layer.kv_heads * (layer.key_dim + layer.value_dim)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_pages_hold_the_latent(device):
    model = architectures.build("deepseek_v3").to(device)
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(3, 20, shared=140), 6)
    assert values_a_token(model) == model.config.kv_lora_rank + model.config.qk_rope_head_dim


def test_a_hook_on_the_expansion_still_runs():
    model = architectures.build("deepseek_v3")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    llm = LLM(model, per_token_hooks=True)
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(3, 20), 6)
    assert values_a_token(model) > model.config.kv_lora_rank + model.config.qk_rope_head_dim


def test_the_wrappers_of_a_device_map_change_nothing():
    model = architectures.build("deepseek_v3")
    pytest.importorskip("accelerate.hooks").attach_execution_device_hook(model, "cpu")
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(3, 20), 3)
    assert values_a_token(model) == model.config.kv_lora_rank + model.config.qk_rope_head_dim
