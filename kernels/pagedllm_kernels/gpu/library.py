"""The products in plain PyTorch, which gives them to cuBLAS. They are never invariant, and never wait for the device.

They serve where the library is faster than our kernels, and in place of a kernel that failed its self-check.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import Adapter, Linear, Quantisation
from pagedllm_kernels.gpu.tiles import tiles_in
from pagedllm_kernels.reference.linear import dense_weight

_CONVERTED_AT_ONCE = 2**24
_SCALES_IN_A_BLOCK = 256


def library_project(
    x: Tensor, parts: Sequence[Linear], invariant: bool, split: bool = True, adapters: Tensor | None = None
) -> list[Tensor]:
    """As `project`, with one split."""
    return [_product(x, part, adapters)[None] for part in parts]


def library_gated(
    x: Tensor, gate: Linear, up: Linear, activation: str, invariant: bool, adapters: Tensor | None = None
) -> Tensor:
    """As `gated`."""
    return activate(_product(x, gate, adapters), activation).mul_(_product(x, up, adapters))


def activate(gates: Tensor, activation: str) -> Tensor:
    """It may write to `gates`."""
    return functional.gelu(gates, approximate="tanh") if is_gelu(activation) else functional.silu(gates, inplace=True)


def is_gelu(activation: str) -> bool:
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f'A gated product takes the activation "silu" or "gelu_tanh", not {activation!r}.')
    return activation == "gelu_tanh"


def _product(x: Tensor, part: Linear, numbers: Tensor | None) -> Tensor:
    adapters = [adapter for adapter in part.adapters if numbers is not None or adapter.number == 0]
    if not adapters:
        return _unadapted(x, part, None if part.bias is None else part.bias.to(x.dtype))
    total, wide = _unadapted(x, part, None).float(), x.float()
    for adapter in adapters:
        adapted = _adapted(total, wide, adapter)
        total = adapted if numbers is None else torch.where(numbers.view(-1, 1) == adapter.number, adapted, total)
    return (total if part.bias is None else total.add_(part.bias)).to(x.dtype)


def _unadapted(x: Tensor, part: Linear, bias: Tensor | None) -> Tensor:
    if part.quantisation is None and part.weight.dtype == x.dtype:
        return functional.linear(x, part.weight.T if part.transposed else part.weight, bias)
    total = torch.cat([functional.linear(x, weight.to(x.dtype)) for weight in _slices(part)], 1)
    return total if bias is None else total.add_(bias)


def _slices(part: Linear) -> Iterator[Tensor]:
    """The weight as `[columns, depth]`, so many columns at a time that a converted copy stays small."""
    (columns, depth), kind = part.shape, part.quantisation
    # A slice starts on a word of zeros, and on a block of coded scales.
    unit = _SCALES_IN_A_BLOCK * (kind.group_columns if kind is not None and kind.scale_codes is not None else 1)
    step = unit * max(1, _CONVERTED_AT_ONCE // (unit * depth))
    if kind is None:
        yield from (part.weight.T if part.transposed else part.weight).split(step)
        return
    codes = part.weight.data.view(-1).view(torch.uint8).view(columns, -1)
    for first in range(0, columns, step):
        last = min(first + step, columns)
        yield dense_weight(Linear(codes[first:last], None, quantisation=_of_columns(kind, first, last)))


def _of_columns(kind: Quantisation, first: int, last: int) -> Quantisation:
    groups = kind.depth // kind.group
    scales, zeros = kind.scales.view(-1, groups), kind.zeros
    if zeros is not None:
        packed = 1 if kind.codes == "int8" else 32 // kind.bits
        zeros = zeros.view(-1, groups)[first // packed : tiles_in(last, packed)]
    kind = kind._replace(columns=last - first, zeros=zeros)
    if (coded := kind.scale_codes) is None:
        owners = torch.arange(first, last, device=scales.device) // kind.group_columns
        return kind._replace(scales=scales[owners], group_columns=1)
    top = first // kind.group_columns
    coded = coded._replace(factors=coded.factors[top * groups // _SCALES_IN_A_BLOCK :])
    return kind._replace(scales=scales[top : tiles_in(last, kind.group_columns)], scale_codes=coded)


def _adapted(total: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
    low = functional.linear(x, adapter.down.float())
    update = functional.linear(low, adapter.up.float(), None if adapter.bias is None else adapter.bias.float())
    total = total.add(update, alpha=adapter.scale)
    return total if adapter.gains is None else total.mul_(adapter.gains)
