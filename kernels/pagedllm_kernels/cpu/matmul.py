"""One linear layer, called from Python. Our own products are always invariant, so only a BLAS is ever forgone."""

import math

import torch
from torch import Tensor

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.adapter_rows import Grouping, Sites
from pagedllm_kernels.cpu.launches import Launches, Variable, launch
from pagedllm_kernels.cpu.operands import OneCall
from pagedllm_kernels.cpu.products import linear_stages
from pagedllm_kernels.cpu.units import IS_AMD

# From this many fp32 rows on, torch's BLAS is at least as fast. It is Intel's, and on AMD it uses narrow vectors.
_BLAS_ROWS = math.inf if IS_AMD else 192
# For one fp32 row and fewer weights than this, what counts is that torch runs less Python.
_FEW_WEIGHTS = 2**16 if IS_AMD else 2**22
_GROUPING = Grouping(*map(Variable, range(3)))


def linear(x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
    part = part._replace(weight=part.weight.data, bias=None if part.bias is None else part.bias.data)
    weight, (columns, depth) = part.weight, part.shape
    if x.shape[-1] != depth or not (x.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot multiply {list(x.shape)} on {x.device} by {[columns, depth]} on {weight.device}.")
    rows = x.numel() // depth
    if adapters is not None and (adapters.numel(), adapters.dtype, adapters.is_cpu) != (rows, torch.int32, True):
        raise ValueError(f"{rows} rows need as many int32 adapter numbers, not {adapters.numel()} of {adapters.dtype}.")
    if part.adapters:
        used = {0} if adapters is None else set(adapters.flatten().tolist())
        part = part._replace(adapters=tuple(adapter for adapter in part.adapters if adapter.number in used))
    plain = x.dtype == weight.dtype == torch.float32 and not (part.adapters or part.quantisation)
    if plain and not invariant and (rows >= _BLAS_ROWS or (rows == 1 and columns * depth < _FEW_WEIGHTS)):
        return torch.nn.functional.linear(x, weight.T if part.transposed else weight, part.bias)
    wide, call = x.float().contiguous(), OneCall(rows)
    out, sites = wide.new_empty((*x.shape[:-1], columns)), Sites(_GROUPING)
    operands = wide.data_ptr(), x.dtype, [out.data_ptr()], rows, torch.get_num_threads(), sites
    stages = linear_stages([part], *operands, call.place, call.space)
    if part.adapters:
        sites.close()
        _held, grouping = sites.group(adapters, rows)
        Launches(stages).run(grouping)
    else:
        for stage in stages:
            for op in stage:
                launch(op)
    return out.to(x.dtype)
