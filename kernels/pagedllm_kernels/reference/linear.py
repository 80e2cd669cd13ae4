"""A linear layer of any kind: its weight is unpacked to fp32 for the length of the call."""

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import FP8, Linear, Quantisation


def linear(x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
    wide = x.float()
    out = functional.linear(wide, dense_weight(part))
    numbers = x.new_zeros(1, dtype=torch.int32) if adapters is None else adapters.view(*x.shape[:-1], 1)
    for adapter in part.adapters:
        bias = None if adapter.bias is None else adapter.bias.float()
        update = functional.linear(functional.linear(wide, adapter.down.float()), adapter.up.float(), bias)
        adapted = out + adapter.scale * update
        out = torch.where(numbers == adapter.number, adapted if adapter.gains is None else adapted * adapter.gains, out)
    return (out if part.bias is None else out + part.bias.float()).to(x.dtype)


def dense_weight(part: Linear) -> Tensor:
    """fp32 `[columns, depth]`, without the adapters. It may be the user's own memory."""
    if (kind := part.quantisation) is None:
        return part.weight.float().T if part.transposed else part.weight.float()
    numbers = _numbers(part.weight.data.view(-1).view(torch.uint8), kind).view(kind.columns, -1, kind.group)
    if kind.zeros is not None:
        numbers = numbers - _zeros(kind.zeros, kind)[..., None]
    scales = _scales(kind).view(-1, numbers.shape[1]).repeat_interleave(kind.group_columns, 0)[: kind.columns]
    return (numbers * scales[..., None]).flatten(1)


def _numbers(octets: Tensor, kind: Quantisation) -> Tensor:
    if kind.table is not None:
        return kind.table[torch.stack((octets >> 4, octets & 15), -1).int()]
    if kind.codes == "uint4":
        return torch.stack((octets & 15, octets >> 4), -1).float() - 8
    if kind.codes == "uint8":
        return octets.float() - 128
    return octets.view(FP8 if kind.codes == "fp8" else torch.int8).float()


def _zeros(zeros: Tensor, kind: Quantisation) -> Tensor:
    if kind.codes == "int8":
        return zeros.view(kind.columns, -1).float()
    shifts = torch.arange(0, 32, kind.bits, device=zeros.device)[:, None]
    codes = (zeros[:, None] >> shifts) & (2**kind.bits - 1)
    return codes.flatten(0, 1)[: kind.columns].float() - 2 ** (kind.bits - 1)


def _scales(kind: Quantisation) -> Tensor:
    if kind.scale_codes is None:
        return kind.scales.float()
    (table, factors, offset), codes = kind.scale_codes, kind.scales.view(-1)
    return table[codes.int()] * factors.repeat_interleave(256)[: len(codes)] + offset
