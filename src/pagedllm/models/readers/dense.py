"""torch's `Linear`, and transformers' `Conv1D`, which is one with its weight transposed."""

from typing import Any

from torch import nn

from pagedllm.models.readers.common import Reading, lies_plainly
from pagedllm.models.watching.user_code import is_stock
from pagedllm_kernels import Linear


def read(module: Any) -> Reading | None:
    transposed = is_stock(module, "Conv1D")
    if not (type(module) is nn.Linear or transposed) or not lies_plainly(weight := getattr(module, "weight", None)):
        return None
    assert weight is not None
    part, bias = Linear(weight, module.bias, transposed), module.bias
    if weight.ndim != 2 or not weight.numel() or part.shape[1] % 16 or (transposed and part.shape[0] % 16):
        return None
    fits = bias is None or (lies_plainly(bias, weight.dtype) and bias.shape == part.shape[:1])
    return Reading(part) if fits else None
