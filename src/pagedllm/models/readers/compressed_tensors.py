"""compressed-tensors' checkpoints: packed integers, as GPTQ and AWQ give, and int8 or fp8 with a byte for each weight.

Stock's first pass unpacks the whole model for good, in a hook, and wraps each module so that it could be offloaded.
A shadow does without both.
"""

import copy
import functools
import importlib
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.errors import UnsupportedError
from pagedllm.models.readers.common import Reading, is_class, quantised
from pagedllm.models.watching.user_code import forward_slot
from pagedllm_kernels import FP8, Quantisation

_BYTEWISE = ("int-quantized", "float-quantized", "naive-quantized")
# Any other, such as an order of the groups or a global scale, changes what the codes mean.
_TENSORS = {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "bias"}


class PackedLinear(nn.Linear):
    """What a shadow's linear becomes if its packed weight can be read, so that it is a plain module like any other."""

    def forward(self, input: Tensor) -> Tensor:
        return _unpacking(nn.Linear.forward, self, input)


def read(module: Any) -> Reading | None:
    return _read(module) if type(module) is PackedLinear else None


def _read(module: Any) -> Reading | None:
    scheme = module.quantization_scheme
    tensors = {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}
    if scheme.weights is None or not tensors.keys() <= _TENSORS:
        return None
    settings, columns, depth = scheme.weights, module.out_features, module.in_features
    codes, scales = tensors.get("weight_packed", tensors.get("weight")), tensors.get("weight_scale")
    blocks = {
        "tensor": (columns, depth),
        "channel": (1, depth),
        "group": (1, settings.group_size),
        "block": settings.block_structure,
    }.get(settings.strategy)
    name: Any = None
    if scheme.format == "pack-quantized" and "weight_packed" in tensors:
        name = {4: "uint4", 8: "uint8"}.get(settings.num_bits)
    elif scheme.format in _BYTEWISE and codes is not None:
        name = {torch.int8: "int8", FP8: "fp8"}.get(codes.dtype)
    zeros = tensors.get("weight_zero_point")
    if name is None or blocks is None or codes is None or scales is None or (zeros is None) != settings.symmetric:
        return None
    kind = Quantisation(name, columns, depth, scales, blocks[1], blocks[0], zeros)
    return None if name == "fp8" and zeros is not None else quantised(codes, tensors.get("bias"), kind)


def rounds_activations(module: nn.Module) -> bool:
    return bool(_activations(module))


def adapt(twin: nn.Module) -> None:
    """Make any module of a shadow run without changing a weight. A packed one is unpacked anew for each call."""
    if is_class(twin._parameters, "compressed_tensors", "CPUCache", "DeviceCache", "DiskCache"):
        _unwrap(twin)
    for key, hook in list(twin._forward_pre_hooks.items()):
        if getattr(hook, "__name__", None) == "ct_decompress_hook":
            del twin._forward_pre_hooks[key]
    if any(settings.dynamic and settings.strategy == "tensor" for settings in _activations(twin)):
        raise UnsupportedError(
            "This model quantises its activations with one scale for a whole batch, so each request would change the "
            'others\' answers. Use backend="transformers", or a checkpoint with static scales or one for each token.'
        )
    if _scheme(twin) is None:
        return
    own: Any = vars(twin).get(slot := forward_slot(twin))
    is_linear = type(twin) is nn.Linear and _written_as(own, "set_forward_quantized.<locals>.quantized_forward")
    packed, unpacked = (twin.quantization_status == status for status in ("compressed", "decompressed"))
    if is_linear and not rounds_activations(twin) and (unpacked or (packed and _read(twin))):
        twin.__class__ = PackedLinear if packed else nn.Linear
        vars(twin)[slot] = MethodType(type(twin).forward, twin)
        if slot == "forward":
            del vars(twin)[slot]
    elif packed and isinstance(own, MethodType):
        vars(twin)[slot] = functools.partial(_unpacking, own.__func__, copy.copy(twin))


def _unwrap(twin: Any) -> None:
    state, cache = vars(twin), twin._parameters
    if str(cache.onload_device) != str(cache.offload_device):
        raise UnsupportedError("compressed-tensors has offloaded some of this model's weights. Load it whole.")
    state.update(_parameters=dict(cache.offloaded_values), _buffers=dict(twin._buffers.offloaded_values))
    if _written_as(state.get("forward"), "offload_module.<locals>.forward"):
        state["forward"] = MethodType(inner := state["_original_forward_func"], twin)
        if inner is type(twin).forward:
            del state["forward"]


def _unpacking(forward: Any, packed: nn.Module, *args: Any, **named: Any) -> Tensor:
    module = copy.copy(packed)
    vars(module).update(_parameters=dict(packed._parameters), _buffers=dict(packed._buffers))
    importlib.import_module("compressed_tensors.compressors.base").decompress_module(module)
    result: Tensor = forward(module, *args, **named)
    return result


def _scheme(module: nn.Module) -> Any:
    scheme = vars(module).get("quantization_scheme")
    return scheme if is_class(scheme, "compressed_tensors", "QuantizationScheme") else None


def _activations(module: nn.Module) -> list[Any]:
    scheme = _scheme(module)
    return [] if scheme is None else [each for each in (scheme.input_activations, scheme.output_activations) if each]


def _written_as(function: Any, name: str) -> bool:
    """A wrapper takes the name of what it wraps, but its code does not."""
    return getattr(getattr(function, "__code__", None), "co_qualname", None) == name
