"""Linears of every kind, with nothing in them. `random_like` fills one."""

import torch

from pagedllm_kernels.contract import FP8, Adapter, Linear, Quantisation, ScaleCodes

# The codes, the group (None for a whole column), and what else they have.
QUANTISED = {
    "int8": ("int8", None, ""),
    "int8-zeros": ("int8", None, "zeros"),
    "int8-groups": ("int8", 48, "zeros"),
    "uint8-groups": ("uint8", 16, "zeros"),
    "fp8": ("fp8", None, "one-scale"),
    "fp8-blocks": ("fp8", 128, "blocks"),
    "int4": ("uint4", 128, ""),
    "int4-zeros": ("uint4", 32, "zeros"),
    "int4-columns": ("uint4", None, "zeros"),
    "int4-odd-groups": ("uint4", 96, "zeros"),
    "nf4": ("table4", 64, ""),
    "nf4-nested": ("table4", 64, "coded-scales"),
}
KINDS = ["dense", "transposed", *QUANTISED]


def empty_linear(kind, columns, depth, dtype, device="meta", bias=False, adapters=()):
    """Each of `adapters` is a dict of `empty_adapter`'s arguments."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    def empty_adapter(rank, half=False, number=0, bias=False, dora=False):
        down, up = (empty(*shape, dtype=dtype if half else torch.float32) for shape in ((rank, depth), (columns, rank)))
        gains = empty(columns, dtype=torch.float32) if dora else None
        return Adapter(down, up, 2.0, empty(columns, dtype=down.dtype) if bias else None, number, gains)

    rest = {"bias": empty(columns) if bias else None, "adapters": tuple(empty_adapter(**each) for each in adapters)}
    if kind == "transposed":
        return Linear(empty(depth, columns), transposed=True, **rest)
    if kind == "dense":
        return Linear(empty(columns, depth), **rest)

    codes, group, extra = QUANTISED[kind]
    group_columns = {"one-scale": columns, "blocks": 128}.get(extra, 1)
    groups = depth // (group or depth)
    count = -(-columns // group_columns) * groups
    scales = empty(count, dtype=torch.float32 if codes in ("fp8", "table4") else dtype)
    form = Quantisation(codes, columns, depth, scales, group or depth, group_columns)
    if extra == "zeros" and codes == "int8":
        form = form._replace(zeros=empty(columns, groups, dtype=torch.int8))
    elif extra == "zeros":
        form = form._replace(zeros=empty(-(-columns * form.bits // 32), groups, dtype=torch.int32))
    if codes == "table4":
        form = form._replace(table=empty(16, dtype=torch.float32))
    if extra == "coded-scales":
        coded = ScaleCodes(*(empty(size, dtype=torch.float32) for size in (256, -(-count // 256), 1)))
        form = form._replace(scales=empty(count, dtype=torch.uint8), scale_codes=coded)
    held = {"int8": torch.int8, "fp8": FP8, "table4": torch.uint8}.get(codes, torch.int32)
    return Linear(empty(columns, depth * form.bits // 8 // held.itemsize, dtype=held), quantisation=form, **rest)
