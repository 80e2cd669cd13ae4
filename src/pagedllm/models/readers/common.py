"""What all readers share: their result, and the kernels' demands on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedllm_kernels import DTYPES, Linear, Quantisation


class Reading(NamedTuple):
    part: Linear
    autocasts: bool = True  # under autocast its result has autocast's dtype, and otherwise its input's
    by_row: bool = False  # its adapters go by the step's numbers
    in_head: bool = False  # its rows are the step's logit rows


def is_class(value: Any, library: str, *names: str) -> bool:
    return type(value).__name__ in names and type(value).__module__.startswith(f"{library}.")


def lies_plainly(tensor: Any, *dtypes: torch.dtype) -> bool:
    """Whether a kernel can read it through its address. A sharded or offloaded weight has no such memory."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return ordinary and tensor.is_contiguous() and tensor.dtype in (dtypes or DTYPES)


def quantised(codes: Tensor, bias: Tensor | None, kind: Quantisation, autocasts: bool = True) -> Reading | None:
    """`None` unless every tensor has the size that `kind` implies."""
    if kind.group <= 0 or kind.depth % kind.group or kind.group * kind.bits % 128:
        return None
    groups = kind.depth // kind.group
    scales = -(-kind.columns // kind.group_columns) * groups
    wanted: list[tuple[Tensor | None, int, tuple[torch.dtype, ...]]] = [
        (bias, kind.columns, DTYPES),
        (kind.scales, scales, DTYPES if kind.scale_codes is None else (torch.uint8,)),
        (kind.table, 16, (torch.float32,)),
        (kind.zeros, scales, (torch.int8,))
        if kind.codes == "int8"
        else (kind.zeros, -(-kind.columns * kind.bits // 32) * groups, (torch.int32,)),
    ]
    if kind.scale_codes is not None:
        sizes = (256, -(-scales // 256), 1)
        wanted += [(tensor, size, (torch.float32,)) for tensor, size in zip(kind.scale_codes, sizes, strict=True)]
    fits = all(
        tensor is None or (lies_plainly(tensor, *dtypes) and tensor.numel() == size and tensor.device == codes.device)
        for tensor, size, dtypes in wanted
    )
    whole = lies_plainly(codes.data, codes.dtype) and 8 * codes.nbytes == kind.columns * kind.depth * kind.bits
    if not (fits and whole) or (kind.zeros is not None and kind.group_columns > 1):
        return None
    return Reading(Linear(codes, bias, quantisation=kind), autocasts)
