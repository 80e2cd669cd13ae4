"""What must be known of any quantised layer, whether `readers/` knows its kind or it runs its library's code."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.readers import compressed_tensors, torchao

_ORDINARY = (Tensor, nn.Parameter)


def parts(value: Any) -> list[Any]:
    """The values and scales that a quantised weight or its state keeps where no list of parameters shows them."""
    if type(value) in _ORDINARY:
        return []
    if hasattr(type(value), "__tensor_flatten__") and not hasattr(value, "device_mesh"):
        return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if _from_bitsandbytes(value):
        return [getattr(value, name, None) for name in ("quant_state", "state2", "absmax", "SCB", "threshold")]
    return []


def plain_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Aliases of the ordinary tensors that hold the bytes of `values`, on this rank."""
    for value in values:
        if isinstance(value, Tensor) and _has_memory(value):
            with torch._C.DisableTorchFunctionSubclass():
                alias = value.data
            yield alias
        if type(value) not in _ORDINARY:
            yield from plain_tensors([value._local_tensor] if hasattr(value, "device_mesh") else parts(value))


def is_readable(tensor: Tensor) -> bool:
    """Whether `plain_tensors` finds its bytes."""
    return next(plain_tensors([tensor]), None) is not None


def _has_memory(tensor: Tensor) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wraps or tensor.is_meta or tensor.is_quantized) and tensor.layout == torch.strided


def rounds_activations(model: nn.Module) -> bool:
    """Whether its logits are no more exact than bf16's, whatever its dtype.

    bitsandbytes rounds a 4-bit layer's inputs to bf16 on some CPUs, and an 8-bit layer's to int8, except in the columns
    where any row of the batch has an outlier.
    """
    return rounds_by_batch(model) or any(map(torchao.rounds_activations, model.modules()))


def rounds_by_batch(model: nn.Module) -> bool:
    """Whether stock's own result for a row may depend on the other rows."""
    return any(_from_bitsandbytes(each) or compressed_tensors.rounds_activations(each) for each in model.modules())


def settings_in_eval_mode(module: nn.Module) -> dict[str, Any]:
    """What a twin of `module` needs, so that running it in eval mode changes no weight.

    In eval mode on some CPUs, bitsandbytes repacks a 4-bit weight in place, into a form that it cannot train through.
    """
    repacks = "support_avx512bf16_for_cpu"
    return {repacks: False} if repacks in vars(module) else {}


def _from_bitsandbytes(value: Any) -> bool:
    return type(value).__module__.startswith("bitsandbytes.")
