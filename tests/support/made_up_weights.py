"""Linears of every kind that the contract has, with random codes."""

import torch

from pagedllm_kernels import FP8, Adapter, Linear, Quantisation, ScaleCodes

# The codes, the scales' dtype (uint8 for coded ones), and whether there are zero points
KINDS = {
    "int8": ("int8", torch.float32, False),
    "int8-zeros": ("int8", torch.bfloat16, True),
    "uint8-zeros": ("uint8", torch.float16, True),
    "fp8": ("fp8", torch.float32, False),
    "uint4": ("uint4", torch.bfloat16, False),
    "uint4-zeros": ("uint4", torch.float32, True),
    "table4": ("table4", torch.float32, False),
    "table4-coded": ("table4", torch.uint8, False),
}


def quantised(name, columns, depth, group, group_columns=1, bias=None):
    codes, dtype, has_zeros = KINDS[name]
    bits, groups = 4 if codes.endswith("4") else 8, depth // group
    weight = torch.randint(256, (columns, depth * bits // 8), dtype=torch.uint8)
    size = {"table4": 1, "uint4": 4, "fp8": 16}.get(codes, 64)
    scales = ((0.5 + torch.rand(-(-columns // group_columns), groups)) / size).to(dtype)
    zeros = table = coded = None
    if codes == "fp8":
        weight = (torch.randn(columns, depth) * size).to(FP8)
    if codes == "table4":
        table = torch.randn(16)
    if dtype == torch.uint8:
        scales = torch.randint(256, scales.shape, dtype=dtype)
        coded = ScaleCodes(torch.randn(256) / 4, torch.rand(-(-scales.numel() // 256)), torch.tensor(0.7))
    if has_zeros and codes == "int8":
        zeros = torch.randint(-128, 128, scales.shape, dtype=torch.int8)
    elif has_zeros:
        zeros = torch.randint(-(2**31), 2**31, (-(-columns * bits // 32), groups), dtype=torch.int32)
    kind = Quantisation(codes, columns, depth, scales, group, group_columns, zeros, table, coded)
    return Linear(weight, bias, quantisation=kind)


def adapter(columns, depth, rank, dtype=torch.float32, bias=False, gains=False, number=0):
    down, up = (torch.randn(rank, depth) / depth**0.5).to(dtype), torch.randn(columns, rank).to(dtype)
    extras = torch.randn(columns).to(dtype) if bias else None, number, 0.5 + torch.rand(columns) if gains else None
    return Adapter(down, up, 0.75, *extras)
