"""A copy of a module tree that shares every weight, but has its own config and stays in eval mode."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names, quantised
from pagedllm.models.readers import compressed_tensors
from pagedllm.models.watching import users_hooks
from pagedllm.models.watching.user_code import from_library, is_dropped

# It is shown each module, with the very attributes that its twin is made from.
on_copy: ContextVar[Callable[[nn.Module, dict[str, Any]], None] | None] = ContextVar("pagedllm_copy", default=None)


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
        state, attributes = vars(twins[id(module)]), vars(module)
        if (witness := on_copy.get()) is not None:
            witness(module, attributes := _rebind(attributes, {}, closures=False))
        for name, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                state[name] = config = copy.deepcopy(value, configs)
                config.output_attentions = config.output_hidden_states = False
                config.return_dict = True
                if attention is not None:
                    private_names.set_attention_implementation(config, attention)
            elif name not in private_names.INCIDENTAL_ATTRIBUTES:
                # accelerate also wraps `to`, whose closure would keep the model alive.
                wrapper = name.endswith("forward") or (isinstance(value, FunctionType) and from_library(value))
                state[name] = _rebind(value, twins, closures=wrapper)
        if state.get("merged_adapters") and state.get("_disable_adapters"):
            # The twin's first pass would unmerge the shared weights, and the user's layer would not know.
            raise UnsupportedError(
                "pagedllm cannot run a model whose adapters are merged and also disabled, since PEFT then changes its "
                "weights in the next forward pass. Call unmerge_adapter() before you disable them."
            )
        state.update(training=False, gradient_checkpointing=False, _compiled_call_impl=None)
        state.update(quantised.settings_in_eval_mode(module))
        if isinstance(module, PreTrainedModel):
            # A packed row has no padding, and the check would make the host wait for the device.
            state["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        for hooks in state["_forward_pre_hooks"], state["_forward_hooks"]:
            for key in [key for key, hook in hooks.items() if is_dropped(hook)]:
                del hooks[key]
        compressed_tensors.adapt(twins[id(module)])
        users_hooks.hand_over(module, attributes, state)
    return twins[id(model)]


def _rebind(value: Any, twins: dict[int, nn.Module], closures: bool) -> Any:
    """An attribute, for the twin. Containers are copied, so that one caller's hook does not reach another's step."""
    if isinstance(value, dict):
        copied = value.copy() if type(value) in (dict, OrderedDict) else copy.copy(value)
        for key, item in list(copied.items()):
            copied[key] = _rebind(item, twins, closures)
        return copied
    if type(value) in (list, set):
        return type(value)(_rebind(item, twins, closures) for item in value)
    return _redirect(value, twins, set() if closures else None)


def _redirect(value: Any, twins: dict[int, nn.Module], path: set[int] | None) -> Any:
    """`value`, calling twins wherever it called modules. It is the same object if it called none.

    accelerate and TRL leave a `forward` on the instance that holds the original, and would silently run it.
    With a `path`, the wrappers that are being looked into, closures are followed too.
    """
    if isinstance(value, nn.Module):
        return twins.get(id(value), value)
    if not callable(value) or id(value) in (path or ()):
        return value
    inner = None if path is None else path | {id(value)}

    def redirected(parts: Iterable[Any]) -> list[Any] | None:
        pairs = [(part, _redirect(part, twins, inner)) for part in parts]
        return None if all(old is new for old, new in pairs) else [new for _, new in pairs]

    if isinstance(value, MethodType):
        if parts := redirected((value.__func__, value.__self__)):
            return MethodType(*parts)
    elif isinstance(value, functools.partial):
        count = 1 + len(value.args)
        if parts := redirected((value.func, *value.args, *value.keywords.values())):
            return functools.partial(parts[0], *parts[1:count], **dict(zip(value.keywords, parts[count:], strict=True)))
    elif path is not None and isinstance(value, FunctionType):
        cells = value.__closure__ or ()
        held = [contents(cell) for cell in cells]
        if parts := redirected(held):
            # Other cells stay shared, so that the function's own state stays live.
            cells = tuple(
                cell if old is new else CellType(new) for cell, old, new in zip(cells, held, parts, strict=True)
            )
            twin = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            twin.__kwdefaults__ = value.__kwdefaults__
            return twin
    elif (
        path is not None
        and "__wrapped__" in getattr(value, "__dict__", ())
        and (parts := redirected(vars(value).values()))
    ):
        wrapper = object.__new__(type(value))
        vars(wrapper).update(zip(vars(value), parts, strict=True))
        return wrapper
    return value


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
