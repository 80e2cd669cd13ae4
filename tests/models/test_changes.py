"""Cached pages never outlive the weights that made them."""

import asyncio
import copy
import functools
import gc
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import accelerate
import peft
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import architectures
import pagedllm
import tiny
from pagedllm.models.watching import changes

CALL = {**tiny.padded(tiny.prompts(40, 35)), "max_new_tokens": 12}


def optimiser_step(model, **settings):
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.05, **settings)
    model(CALL["input_ids"], labels=CALL["input_ids"]).loss.backward()
    optimiser.step()


def sparse_fused_step(model):
    """A fused step raises no version."""
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 1:20] = 1
    torch.optim.AdamW([weight], lr=5.0, weight_decay=0, fused=True).step()


def sparse_edit(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight[0, 1:20] = 5


def resize(model):
    model.resize_token_embeddings(900, mean_resizing=False)


CHANGES = {
    "optimiser": optimiser_step,
    "fused optimiser": sparse_fused_step,
    "load_state_dict": lambda model: model.load_state_dict(tiny.model(seed=1).state_dict()),
    "data edit": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "sparse edit": sparse_edit,
    "to": lambda model: model.to(torch.float8_e5m2).to(torch.float32),
    "resize": resize,
    "module": lambda model: setattr(model.model.layers[0], "mlp", tiny.model(seed=1).model.layers[0].mlp),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "one row through data": lambda model: model.model.embed_tokens.weight.data[CALL["input_ids"][0, 5]].mul_(-9),
    "one value through numpy": lambda model: model.model.layers[0].self_attn.v_proj.weight.detach().numpy().put(70, 40),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.data[3:4].mul_(9),
    "layers swapped": lambda model: model.model.layers._modules.update(
        zip("10", list(model.model.layers), strict=True)
    ),
    "hook": lambda model: model.model.layers[0].mlp.down_proj.register_forward_hook(lambda m, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_answer_is_stocks(change):
    model = pagedllm.enable(tiny.model(), per_token_hooks=change == "hook")
    before = tiny.assert_paged_is_stock(model, **CALL)
    CHANGES[change](model)
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)
    assert pagedllm.stats(model).cached_tokens == 0


def test_ordinary_use_keeps_the_cache():
    model = tiny.model()
    tiny.assert_paged_is_stock(model, **CALL)
    model.train()(CALL["input_ids"], output_hidden_states=True).logits.sum().backward()
    tiny.assert_paged_is_stock(model.eval(), **CALL)
    assert pagedllm.stats(model).cached_tokens == 64


@pytest.mark.parametrize("name", ["llama:dynamic", "phi3:longrope", "qwen3_5:multimodal"])
def test_what_a_stock_call_leaves_on_a_model_is_no_change(name):
    model = architectures.build(name)
    before = changes.inspect(model)
    for length in (40, 3):
        tiny.solo(model, [5] * length, 1)
        assert changes.inspect(model) == before


def test_a_hook_whose_state_changes_never_meets_a_stale_page():
    model = pagedllm.enable(tiny.model(), per_token_hooks=True)
    strength = [1.0]
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out * strength[0])
    before = tiny.assert_paged_is_stock(model, **CALL)
    strength[0] = -1.0
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)


def test_a_module_of_the_users_may_keep_its_state_anywhere():
    class Scaled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.settings = inner, SimpleNamespace(strength=1.0)

        def forward(self, x):
            return self.inner(x) * self.settings.strength

    model = tiny.model()
    model.model.layers[0].mlp = scaled = Scaled(model.model.layers[0].mlp)
    before = tiny.assert_paged_is_stock(model, **CALL)
    scaled.settings.strength = -1.0
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)


def test_a_patched_class_and_a_global_hook_count_as_changes(monkeypatch):
    model = pagedllm.enable(tiny.model(), per_token_hooks=True)
    mlp = type(model.model.layers[0].mlp)
    before = tiny.assert_paged_is_stock(model, **CALL)
    with register_module_forward_hook(lambda module, args, out: -out if isinstance(module, mlp) else None):
        assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)
    tiny.assert_paged_is_stock(model, **CALL)
    monkeypatch.setattr(mlp, "forward", lambda self, x: x)
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)


def test_gathered_calls_share_one_inspection_and_a_later_call_gets_its_own():
    model = tiny.model()
    llm = pagedllm.LLM(model)

    async def gathered():
        return await asyncio.gather(*(llm.agenerate({"prompt_token_ids": [5]}, tiny.greedy(6)) for _ in range(12)))

    with mock.patch.object(changes, "inspect", side_effect=changes.inspect) as inspect:
        for count in (1, 2):
            model.lm_head.weight.data.neg_()
            assert {tuple(out.outputs[0].token_ids) for (out,) in asyncio.run(gathered())} == {
                tuple(tiny.solo(model, [5], 6))
            }
            assert inspect.call_count == count


def test_a_new_forward_is_seen_though_it_has_the_address_of_the_last():
    model = pagedllm.enable(tiny.model(), per_token_hooks=True)
    mlp = model.model.layers[0].mlp

    def scaled(module, x, scale):
        return type(module).forward(module, x) * scale

    for scale in (1, -1, 2, -2):
        mlp.forward = functools.partial(scaled, mlp, scale=scale)
        tiny.assert_paged_is_stock(model, **CALL)
        del mlp.forward


def test_a_refusal_ends_when_the_weights_are_mended():
    model = tiny.model()
    weight = model.lm_head.weight.data
    kept = weight.clone()
    weight.fill_(torch.nan)
    for _ in range(3):
        with pytest.raises(pagedllm.UnsupportedError, match="NaN"):
            model.generate(**CALL, backend="paged")
    weight.copy_(kept)
    tiny.assert_paged_is_stock(model, **CALL)


def test_an_adapter_on_a_parameter_keeps_the_cache_until_an_edit():
    config = peft.LoraConfig(target_modules=[], target_parameters=["v_proj.weight"])
    model = peft.get_peft_model(tiny.model(), config).eval()
    for _ in range(2):
        before = tiny.assert_paged_is_stock(model, **CALL)
    assert pagedllm.stats(model).cached_tokens == 64
    model.get_decoder().layers[0].self_attn.v_proj.lora_B["default"].weight.data.normal_()
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)


class Steerer:
    def __init__(self, model):
        self.model = model
        pagedllm.enable(model, per_token_hooks=True).model.layers[0].register_forward_hook(self.hook)

    def hook(self, module, inputs, output):
        return -output


@pytest.mark.parametrize(
    "prepare", [Steerer, lambda m: accelerate.dispatch_model(m, {"": "cpu"}, force_hooks=True)], ids=["hook", "placed"]
)
def test_a_model_whose_code_refers_to_it_is_still_freed(prepare):
    prepare(model := tiny.model())
    tiny.assert_paged_is_stock(model, **CALL)
    alive = weakref.ref(model.lm_head.weight)
    del model
    tiny.eventually(lambda: (gc.collect(), alive() is None)[1])


def test_a_model_with_the_users_code_can_be_copied_pickled_and_saved(tmp_path):
    Steerer(model := tiny.model())
    expected = tiny.assert_paged_is_stock(model, **CALL)
    model.save_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert pagedllm.stats(other).steps == 0
        assert torch.equal(other.generate(**CALL), expected)
