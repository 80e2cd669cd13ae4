"""Noticing, cheaply and on every call, that the user has changed the model."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig

from pagedllm.models import private_names, quantised, rope, user_code

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_SKIPPED = frozenset(vars(nn.Module())) | private_names.INCIDENTAL_ATTRIBUTES | {"_compiled_call_impl"}
_SKIPPED |= {"rope_deltas"}  # Qwen's multimodal models set it in every stock call, and read it only without positions
_SAMPLES = 61  # of each tensor; a prime, so that they do not all fall in one column

# Fused optimisers write to weights without raising their version.
_optimiser_steps: dict[int, int] = {}


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def inspect(model: Any) -> tuple[object, object]:
    """Two values to compare with earlier ones: one for what a shadow copies, one for the weights' contents."""
    _watch_optimisers()
    structure: list[object] = [autocast_dtype(model.device)]
    tensors: dict[int, Tensor] = {}
    configs: dict[int, Any] = {}
    for module in model.modules():
        structure += (id(module), type(module), type(module).forward, *module._modules, *user_code.hooks(module))
        names, buffers = vars(module).keys() - _SKIPPED, module._buffers
        if "rope_type" in names and (scratch := rope.scratch(module)):
            names, buffers = names - scratch, {name: x for name, x in buffers.items() if name not in scratch}
        for name in sorted(names):
            structure += (name, _describe(vars(module)[name], tensors, configs))
        for tensor in (*module._parameters.values(), *buffers.values()):
            structure.append(_describe(tensor, tensors, configs))

    versions = [
        (None if t.is_inference() else t._version, _optimiser_steps.setdefault(key, 0)) for key, t in tensors.items()
    ]
    return structure, (versions, _fingerprint(list(tensors.values())))


def addresses(weights: Any) -> object:
    """Where they lie, from the second value of `inspect`."""
    return weights[1][0]


def contents(model: Any) -> object:
    """A value that is the same in any process for the same model, and differs for another or an edited one."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [part for tensor in tensors for part in quantised.parts(tensor) if isinstance(part, Tensor)]
    settings = [
        (name, type(module).__name__, [_settings(vars(module)[key]) for key in sorted(vars(module).keys() - _SKIPPED)])
        for name, module in model.named_modules()
    ]
    hooks = [list(map(id, user_code.hooks(module))) for module in model.modules()]
    return autocast_dtype(model.device), model.config.to_json_string(), settings, hooks, _fingerprint(tensors)[1]


def _settings(value: Any) -> object:
    if isinstance(value, dict):
        return [(key, _settings(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    return value if isinstance(value, _PLAIN) else None


def _describe(value: Any, tensors: dict[int, Tensor], configs: dict[int, Any]) -> object:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        tensors[id(value)] = value
        return (
            id(value),
            value.dtype,
            value.device,
            value.shape,
            value.layout == torch.strided and value.is_contiguous(),
            *(_describe(part, tensors, configs) for part in quantised.parts(value)),
        )
    if isinstance(value, PreTrainedConfig):
        if id(value) in configs:
            return id(value)
        configs[id(value)] = value
        # Trainers switch use_cache off and on, and the shadow never uses it.
        value = {name: item for name, item in vars(value).items() if name != "use_cache"}
    if isinstance(value, dict):
        return [(key, _describe(item, tensors, configs)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_describe(item, tensors, configs) for item in value]
    return id(value), *(_describe(part, tensors, configs) for part in quantised.parts(value))


def _fingerprint(tensors: list[Tensor]) -> tuple[list[int], list[bytes]]:
    """Addresses and a sample of the values: an edit through `.data` raises no version."""
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    addresses = []
    for tensor in tensors:
        data: Any = tensor.data
        data = data.to_local() if hasattr(data, "device_mesh") else data
        if type(data) is Tensor and data.layout == torch.strided and not data.is_meta:
            addresses.append(data.data_ptr())
            if data.is_contiguous():
                count = min(data.numel(), _SAMPLES)
                sample = data.as_strided((count,), (data.numel() // max(count, 1),))
            else:
                sample = data[tuple(slice(None, None, size // 8 + 1) for size in data.shape)].flatten()
            samples.setdefault((data.device, data.dtype), []).append(sample)
    return addresses, [torch.cat(group).view(torch.uint8).cpu().numpy().tobytes() for group in samples.values()]


@functools.cache
def _watch_optimisers() -> None:
    def count_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimiser.param_groups:
            for key in _optimiser_steps.keys() & map(id, group["params"]):
                _optimiser_steps[key] += 1

    register_optimizer_step_post_hook(count_step)
