"""A copy of a module tree that shares every weight, but has its own config and stays in eval mode."""

import copy
import functools
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from pagedllm.models import private_names


def make_shadow(model: nn.Module, attention: str | None = None) -> nn.Module:
    """The shadow of `model`, with `attention` as its attention implementation if that is given."""
    twins = {id(module): object.__new__(type(module)) for module in model.modules()}
    for module in reversed(list(model.modules())):
        # torch.compile's wrapper would run the original.
        if (inner := module._modules.get("_orig_mod")) is not None:
            twins[id(module)] = twins[id(inner)]

    configs: dict[int, Any] = {}
    for module in model.modules():
        if "_orig_mod" in module._modules:
            continue
        state = vars(twins[id(module)])
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                state[name] = config = copy.deepcopy(value, configs)
                config.output_attentions = config.output_hidden_states = False
                config.return_dict = True
                if attention is not None:
                    private_names.set_attention_implementation(config, attention)
            elif name not in private_names.INCIDENTAL_ATTRIBUTES:
                state[name] = _rebind(value, twins)
        state.update(training=False, gradient_checkpointing=False, _compiled_call_impl=None)
        if isinstance(module, PreTrainedModel):
            # A packed row has no padding, and the check would make the host wait for the device.
            state["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        for key, hook in module._forward_hooks.items():
            if private_names.is_output_recorder(hook):
                del state["_forward_hooks"][key]
    return twins[id(model)]


def _rebind(value: Any, twins: dict[int, nn.Module]) -> Any:
    """`value`, pointing at twins wherever it pointed at modules.

    accelerate leaves a `forward` on the instance that is bound to the original, and would silently run it.
    Containers are copied, so that a hook or adapter that one caller adds does not reach another's step.
    """
    if isinstance(value, nn.Module):
        return twins.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if isinstance(value, functools.partial):
        return functools.partial(
            _rebind(value.func, twins), *_rebind(list(value.args), twins), **_rebind(value.keywords, twins)
        )
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _rebind(item, twins)
        return copied
    if type(value) in (list, set):
        return type(value)(_rebind(item, twins) for item in value)
    return value
