"""torchao's weight-only tensors that keep a byte for each weight: int8, fp8, and integers of fewer bits."""

from typing import Any

import torch
from torch import nn

from pagedllm.models.readers.common import Reading, is_class, quantised
from pagedllm_kernels import FP8, Quantisation

_ROUNDING_INPUTS = ("act_quant_kwargs", "activation_quantization", "input_quant_func")
_ABOUT_INPUTS = (*_ROUNDING_INPUTS, "act_pre_scale")


def read(module: Any) -> Reading | None:
    weight: Any = getattr(module, "weight", None) if type(module) is nn.Linear else None
    if not is_class(weight, "torchao", "Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
        return None
    codes, zeros = weight.qdata, getattr(weight, "zero_point", None)
    if any(getattr(weight, name, None) is not None for name in _ABOUT_INPUTS):
        return None
    if codes.dtype not in (torch.int8, FP8) or codes.shape != weight.shape or len(weight.block_size or ()) != 2:
        return None
    (columns, depth), (group_columns, group) = codes.shape, weight.block_size
    is_int8 = type(weight).__name__ == "Int8Tensor"
    if is_int8 and group == depth and zeros is not None:
        # With one scale for a row, its product ignores the zero points, but DoRA's norms do not.
        if zeros.any():
            return None
        zeros = None
    name: Any = "fp8" if codes.dtype == FP8 else "int8"
    kind = Quantisation(name, columns, depth, weight.scale, group, group_columns, zeros)
    # An fp8 layer adds its bias outside autocast's product, which gives the sum the bias's dtype again.
    return quantised(codes, module.bias, kind, autocasts=not is_int8 and (name != "fp8" or module.bias is None))


def rounds_activations(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_torchaos = type(weight).__module__.startswith("torchao.")
    return is_torchaos and any(getattr(weight, name, None) is not None for name in _ROUNDING_INPUTS)
