"""The model is borrowed: never copied, never changed."""

import copy
import functools
import gc
import pickle
import random

import numpy as np
import pytest
import torch

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM

INPUTS = tiny.padded(tiny.prompts(20, 9))


def observe(model):
    model.zero_grad()
    loss = model(**INPUTS, labels=INPUTS["input_ids"]).loss
    loss.backward()
    return (
        loss.item(),
        [parameter.grad.tolist() for parameter in model.parameters()],
        {name: value.tolist() for name, value in model.state_dict().items()},
        copy.deepcopy(vars(model.config)),
        model.generation_config.to_dict(),
        [(sorted(vars(module)), module.training) for module in model.modules()],
    )


def test_loss_gradients_config_and_weights_are_the_same_before_during_and_after():
    model = tiny.model().train()
    observe(model)  # a first backward pass is stock's to leave marks
    before = observe(model)
    with gate() as held:
        held.opened.set()
        stream = LLM(model).stream({"prompt_token_ids": [5]}, tiny.greedy(1000))
        next(stream)
        held.opened.clear()
        assert pagedllm.stats(model).running == 1
        assert observe(model) == before
    stream.close()
    model.generate(**INPUTS, max_new_tokens=3, backend="paged")
    assert observe(model) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_second_copy_of_the_weights_is_kept(dtype):
    def live_storages():
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
        return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if t.is_cpu}

    model = tiny.model().to(dtype)
    before = live_storages()
    model.generate(**INPUTS, max_new_tokens=3, backend="paged")
    added = sum(storage.nbytes() for address, storage in live_storages().items() if address not in before)
    assert 0 < added - pagedllm.stats(model).kv_bytes < 64 < pagedllm.stats(model).kv_bytes  # the rest is page tables


def test_a_greedy_call_leaves_process_wide_state_alone():
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return generators, torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()

    model = tiny.model()
    before = state()
    model.generate(**INPUTS, max_new_tokens=3, backend="paged")
    LLM(model).generate({"prompt_token_ids": [5]}, tiny.greedy(3))
    assert state() == before


def test_a_model_in_train_mode_answers_as_in_eval_mode():
    model = tiny.model("gpt2", resid_pdrop=0.5)
    expected = model.generate(**INPUTS, max_new_tokens=9)
    model.train().gradient_checkpointing_enable()
    assert torch.equal(model.generate(**INPUTS, max_new_tokens=9, backend="paged"), expected)
    assert model.training


def test_copies_of_an_enabled_model_are_ordinary_models(tmp_path):
    model = pagedllm.enable(tiny.model())
    expected = tiny.assert_paged_is_stock(model, **INPUTS, max_new_tokens=5)
    model.save_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)):
        assert torch.equal(other.generate(**INPUTS, max_new_tokens=5), expected)
        assert pagedllm.stats(other).steps == 0


def test_accelerates_hooks_are_rebound():
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny.model()
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    assert "forward" in vars(model.model.layers[0])
    tiny.assert_paged_is_stock(pagedllm.enable(model, per_token_hooks=True), **INPUTS, max_new_tokens=9)


@pytest.mark.slow
def test_a_compiled_model_runs_its_own_modules():
    model = tiny.model()
    expected = model.generate(**INPUTS, max_new_tokens=9)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    model.compile(backend="eager")
    assert torch.equal(model.generate(**INPUTS, max_new_tokens=9, backend="paged"), expected)


def test_a_forward_that_closes_over_the_original_runs_the_shadow_and_keeps_its_own_state():
    model = tiny.model()
    original, calls, seen = model.forward, 0, []

    def counting(*args, **kwargs):
        nonlocal calls
        calls += 1
        return original(*args, **kwargs)

    model.forward = functools.wraps(original)(counting)
    model.lm_head.register_forward_hook(functools.partial(lambda *_, into: into.append(1), into=seen))
    tiny.assert_paged_is_stock(pagedllm.enable(model, per_token_hooks=True), **INPUTS, max_new_tokens=9)
    assert calls == len(seen) > 18
