"""Real PEFT adapters on tiny models, whose B is not zero."""

import pytest
import torch

import tiny
from pagedllm import LoRARequest
from pagedllm.engine.lifecycle import registry
from pagedllm.models.loading import unwrap

peft = pytest.importorskip("peft")


def config(**settings):
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**usual | settings)


def with_adapters(model, **adapters):
    """Each has its settings. The first is active."""
    torch.manual_seed(1)
    (first, settings), *others = adapters.items()
    model = peft.get_peft_model(model, config(**settings), first)
    for name, settings in others:
        model.add_adapter(name, config(**settings))
    return model.eval()


def saved(folder, seed=0, build=tiny.model, **settings):
    """A request for a new adapter, and PEFT's own model with it."""
    model = build()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config(**settings)).eval()
    model.save_pretrained(folder)
    return LoRARequest("adapter", 1, str(folder)), model


def engine_of(model):
    return registry.attachment(inner := unwrap(model)).engine(inner)
