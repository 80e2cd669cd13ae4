"""The user's own code in a model either gives stock's answer, or does not run on the engine."""

import contextvars
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import hooks as placing
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import architectures
import pagedllm
import tiny
from pagedllm import LLM, UnsupportedError
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.trials.probe import Probe
from pagedllm.models.watching.survey import survey

CALL = {**tiny.padded(tiny.prompts(48, 48, 48)), "max_new_tokens": 8}
PUSH = 5 * torch.randn(64, generator=torch.Generator().manual_seed(1))
STEERING, THREAD = contextvars.ContextVar("steering", default=False), threading.local()


def assert_refused(model, cause):
    for refused in (lambda: model.generate(**CALL, backend="paged"), lambda: LLM(model)):
        with pytest.raises(UnsupportedError, match=cause):
            refused()
    with pytest.warns(UserWarning, match=cause):
        fallback = model.generate(**CALL, backend="auto")
    assert torch.equal(fallback, model.generate(**CALL))


def patch_forward(module):
    original = module.forward
    module.forward = functools.wraps(original)(lambda *arguments, **named: original(*arguments, **named))


class Placing(placing.ModelHook):
    pass


def add_to_accelerates_hooks(module):
    placing.add_hook_to_module(module, placing.AlignDevicesHook("cpu"))
    placing.add_hook_to_module(module, Placing(), append=True)


@pytest.mark.parametrize(
    ("install", "found"),
    [
        (lambda module: module.register_forward_hook(lambda *_: None), "a hook"),
        (lambda module: module.register_forward_pre_hook(functools.partial(lambda *_: None)), "a hook"),
        (lambda module: module.register_forward_hook(torch.no_grad()(lambda *_: None)), "a hook"),
        (add_to_accelerates_hooks, "a hook"),
        (patch_forward, "a patched forward"),
        (lambda m: (patch_forward(m), placing.add_hook_to_module(m, placing.AlignDevicesHook())), "a patched forward"),
    ],
    ids=["hook", "partial", "decorated", "among accelerate's", "forward", "forward under accelerate's"],
)
@pytest.mark.parametrize("name", ["model.layers.1", "lm_head"])
def test_a_hook_is_refused_by_name_until_the_user_vouches_for_it(install, found, name):
    model = tiny.model()
    install(model.get_submodule(name))
    assert_refused(model, f"{found} on {name}.*per_token_hooks=True")
    assert pagedllm.stats(model).steps == 0
    tiny.assert_paged_is_stock(pagedllm.enable(model, per_token_hooks=True), **CALL)


def test_a_patched_class_is_refused(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert_refused(tiny.model(), "a patched forward on model.layers.0.mlp and 1 more")


def test_a_vouched_hook_is_tried_once():
    model = pagedllm.enable(tiny.model(), per_token_hooks=True)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + PUSH)
    tiny.assert_paged_is_stock(model, **CALL)
    with mock.patch.object(Probe, "__init__", side_effect=AssertionError):
        tiny.assert_paged_is_stock(model, **CALL)


def test_libraries_wrappers_and_hooks_on_a_vision_tower_need_no_word():
    model = architectures.build("gemma3")
    model.model.vision_tower.register_forward_hook(lambda *_: None)
    model.enable_input_require_grads()
    placing.attach_execution_device_hook(model, "cpu")
    for _ in range(2):
        tiny.assert_paged_is_stock(model, **tiny.padded([[5, 6, 7] * 6]), max_new_tokens=3)
    assert pagedllm.stats(model).cached_tokens == 16


class Steered(nn.Module):
    def __init__(self, inner, steer):
        super().__init__()
        self.inner, self.settings = inner, SimpleNamespace(steer=steer)

    def forward(self, hidden, **named):
        cache = named.get(CACHE_ARGUMENT)
        decoding = cache is not None and cache.get_seq_length() > 0
        return self.settings.steer(self.inner(hidden, **named), decoding)


STEERS = {
    "generated tokens": lambda h, _: h + PUSH * (h.shape[1] == 1),
    "the prompt": lambda h, _: h + PUSH * (h.shape[1] > 1),
    "from position 30": lambda h, _: torch.cat([h[:, :30], h[:, 30:] + PUSH], 1),
    "the last token": lambda h, _: torch.cat([h[:, :-1], h[:, -1:] + PUSH], 1),
    "the second row": lambda h, _: torch.cat([h[:1], h[1:] + PUSH]),
    "by the cache": lambda h, decoding: h + PUSH * decoding,
    "a context variable": lambda h, _: h + PUSH * STEERING.get(),
    "a thread's own state": lambda h, _: h + PUSH * hasattr(THREAD, "steering"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STEERS)
def test_a_module_of_the_users_is_tried_at_every_call(name, dtype, monkeypatch):
    model = tiny.model().to(dtype)
    model.model.layers[0] = layer = Steered(model.model.layers[0], lambda h, _: h)
    model.generate(**CALL, backend="paged")
    layer.settings.steer = lambda h, decoding: STEERS[name](h, decoding).to(dtype)
    monkeypatch.setattr(THREAD, "steering", True, raising=False)
    context = contextvars.copy_context()
    context.run(STEERING.set, True)
    context.run(assert_refused, model, "off stock's")


def test_a_function_that_is_patched_later_is_run_and_its_state_is_not_trusted():
    model, real, scale = tiny.model(), modeling_llama.rotate_half, [-1]
    answers = [tiny.assert_paged_is_stock(model, **CALL)]
    with mock.patch.object(modeling_llama, "rotate_half", lambda x: scale[0] * real(x)):
        for scale[0] in (-1, 3):
            answers.append(tiny.assert_paged_is_stock(model, **CALL))
    assert torch.equal(tiny.assert_paged_is_stock(model, **CALL), answers[0])
    assert len({str(answer.tolist()) for answer in answers}) == 3


@pytest.mark.parametrize(
    "patch",
    [
        lambda: mock.patch.object(modeling_llama, "create_causal_mask", return_value=None),
        lambda: mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=lambda *_, **__: None),
    ],
    ids=["mask", "attention"],
)
def test_a_patch_that_the_kernels_would_skip_is_refused(patch):
    model = tiny.model()
    model.generate(**CALL, backend="paged")
    with patch(), pytest.raises(UnsupportedError, match="has been patched"):
        model.generate(**CALL, backend="paged")


@pytest.mark.parametrize("more", [{"output_attentions": True}, {"cache_salt": ""}], ids=str)
def test_a_refused_call_with_adapter_names_leaves_no_hook(more):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny.model(), config).eval()
    expected = model.generate(**CALL)
    with pytest.raises(pagedllm.PagedLLMError, match=next(iter(more))):
        model.generate(**CALL, adapter_names=["__base__"] * 3, backend="paged", **more)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model.generate(**CALL), expected)


def wrapping(owner, name, change):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **named: change(real(*arguments, **named)))


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


UNRUNNABLE = {
    "a patched __call__ on model.layers.0": lambda: wrapping(modeling_llama.LlamaDecoderLayer, "__call__", abs),
    "a patched _call_impl": lambda: wrapping(nn.Linear, "_call_impl", abs),
    "DynamicCache.update": lambda: wrapping(transformers.DynamicCache, "update", tuple),
    "DynamicLayer.update": lambda: wrapping(transformers.cache_utils.DynamicLayer, "update", tuple),
    "sdpa mask function": lambda: mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=lambda **_: None),
    "scaled_dot_product_attention": lambda: wrapping(nn.functional, "scaled_dot_product_attention", abs),
    "_update_model_kwargs": lambda: wrapping(transformers.GenerationMixin, "_update_model_kwargs_for_generation", dict),
    "torch mode Watching": Watching,
}


@pytest.mark.parametrize("cause", UNRUNNABLE)
def test_code_around_the_model_that_the_engine_would_skip_is_refused_while_it_is_there(cause):
    model = tiny.model()
    model.generate(**CALL, backend="paged")
    with UNRUNNABLE[cause](), pytest.raises(UnsupportedError, match=cause):
        model.generate(**CALL, backend="paged")
    with torch.device("cpu"):  # a mode of torch's own
        tiny.assert_paged_is_stock(model, **CALL)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(nn.functional, "silu"), (nn.functional, "linear"), (transformers.RepetitionPenaltyLogitsProcessor, "__call__")],
    ids=["silu", "linear", "processor"],
)
def test_a_later_patch_of_torch_or_of_a_processor_is_run(owner, name):
    model, call = tiny.model(), CALL | {"repetition_penalty": 1.1}
    before = tiny.assert_paged_is_stock(model, **call)
    with wrapping(owner, name, torch.neg):
        assert not torch.equal(tiny.assert_paged_is_stock(model, **call), before)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "rsqrt"),
        (torch.Tensor, "pow"),
        (torch.Tensor, "__neg__"),
        (nn.Parameter, "__mul__"),
        (torch._C._nn, "silu"),
    ],
    ids=["rsqrt", "method", "operator", "parameter's operator", "under functional"],
)
def test_a_later_patch_elsewhere_in_torch_is_run_and_its_state_is_not_trusted(owner, name):
    model, scale = tiny.model(), [1]
    before = tiny.assert_paged_is_stock(model, **CALL)
    with wrapping(owner, name, lambda x: x * scale[0] if x.is_floating_point() else x):
        assert torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)
        scale[0] = 5
        assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), before)
    assert not survey(model).has_user_code


def test_a_patch_of_torch_that_computes_nothing_is_not_the_models_code(monkeypatch):
    for owner, name in (torch, "load"), (torch.Tensor, "__repr__"), (torch.Tensor, "plot"):
        monkeypatch.setattr(owner, name, lambda *_: "", raising=False)
    monkeypatch.setattr(torch.Tensor, "pow", torch.Tensor.pow)  # as a patch that was undone by hand leaves it
    assert not survey(tiny.model()).has_user_code


def test_a_method_added_to_the_cache_needs_no_word(monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "get_usable_length", lambda *_: 0, raising=False)
    tiny.assert_paged_is_stock(tiny.model(), **CALL)


def test_masking_past_tokens_during_a_call_is_an_error():
    model = tiny.model()

    @functools.wraps(real := model.prepare_inputs_for_generation)
    def forgetting(input_ids, **named):
        mask = torch.ones_like(input_ids)
        mask[:, : input_ids.shape[1] - 48] = 0
        return real(input_ids, **named) | {"attention_mask": mask}

    model.prepare_inputs_for_generation = forgetting
    with pytest.raises(UnsupportedError, match="mask of past tokens"):
        model.generate(**CALL, backend="paged")


def test_a_callable_object_is_the_users_code():
    class Activation:
        decoding = 1

        def __call__(self, x):
            return x.relu() * (self.decoding if x.shape[1] == 1 else 1)

    model = tiny.model()
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = activation = Activation()
    tiny.assert_paged_is_stock(model, **CALL)
    activation.decoding = -3
    assert_refused(model, "off stock's")


@pytest.mark.parametrize("where", [(slice(None), slice(300, None)), slice(6, None)], ids=["position", "row"])
def test_the_first_trial_of_a_module_reaches_further(where):
    def steer(hidden, _):
        hidden[where] += PUSH
        return hidden

    model = tiny.model()
    model.model.layers[0] = Steered(model.model.layers[0], steer)
    assert_refused(model, "off stock's")


def test_a_vouched_hook_gets_the_users_own_module_and_shares_its_attributes_with_forward():
    class Scaled(nn.Module):
        def forward(self, x):
            self.given = x
            return x * self.scale

    model = pagedllm.enable(tiny.model(), per_token_hooks=True)
    model.model.layers[0].mlp = scaled = Scaled()
    pushes = {model.model.layers[1]: PUSH}
    model.model.layers[1].register_forward_hook(lambda module, _, output: output + pushes.get(module, 0))
    scaled.register_forward_pre_hook(lambda module, inputs: setattr(module, "scale", inputs[0].sin()))
    scaled.register_forward_hook(lambda module, _, output: output - module.given)
    tiny.assert_paged_is_stock(model, **CALL)


@pytest.mark.parametrize("enabled", [False, True])
def test_an_llms_word_for_the_hooks_ends_with_it(enabled):
    model = pagedllm.enable(tiny.model(), per_token_hooks=enabled)
    model.lm_head.register_forward_hook(lambda *_: None)
    first, second = LLM(model, per_token_hooks=True), LLM(model, per_token_hooks=True)
    first.close()
    tiny.assert_paged_is_stock(model, **CALL)
    second.close()
    if enabled:
        tiny.assert_paged_is_stock(model, **CALL)
    else:
        assert_refused(model, "a hook on lm_head")


def test_a_refusal_leaves_the_hooks_of_another_threads_call():
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model, call = peft.get_peft_model(tiny.model(), config).eval(), CALL | {"adapter_names": ["__base__"] * 3}

    def beside(_, scores):
        with ThreadPoolExecutor(1) as thread, pytest.raises(UnsupportedError):
            thread.submit(model.generate, **CALL, backend="paged").result()
        return scores

    assert torch.equal(model.generate(**call, logits_processor=[beside]), model.generate(**call))


@pytest.mark.parametrize("own", [False, True], ids=["without its own", "with the very same names"])
def test_a_refusal_leaves_the_hooks_of_another_threads_forward(own):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model, names = peft.get_peft_model(tiny.model(), config).eval(), {"adapter_names": ["__base__"] * 3}
    expected = model(CALL["input_ids"], **names).logits

    def beside(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as thread, pytest.raises(UnsupportedError):
            thread.submit(model.generate, **CALL, **(names if own else {}), backend="paged").result()

    handle = model.get_input_embeddings().register_forward_hook(beside)
    assert torch.equal(model(CALL["input_ids"], **names).logits, expected)
    assert not any(module._forward_pre_hooks for module in model.modules())
