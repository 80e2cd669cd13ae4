"""A linear layer of any kind, as stages of a program."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from pagedllm_kernels.contract import Adapter, Linear
from pagedllm_kernels.cpu.adapter_rows import Sites
from pagedllm_kernels.cpu.adapters import adapter_ops
from pagedllm_kernels.cpu.amx import amx_op
from pagedllm_kernels.cpu.dots import dot_op, pair_op
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, Space
from pagedllm_kernels.cpu.pairs import OVERRUN, STEP, pack_op
from pagedllm_kernels.cpu.transposed import transposed_op
from pagedllm_kernels.cpu.units import PRESENT_PAIR_UNITS, PairUnit


def linear_stages(
    parts: Sequence[Linear],
    x: Argument,
    dtype: torch.dtype,
    outs: Sequence[Argument],
    rows: Argument,
    threads: Argument,
    sites: Sites,
    place: Place,
    space: Space,
) -> list[list[Op]]:
    """Plain fp32 `x`, which stock holds in `dtype`, through each of `parts`, into plain fp32 `outs`."""
    downs: list[Op] = []
    ups: dict[int, list[Op]] = defaultdict(list)
    for part, out in zip(parts, outs, strict=True):
        for (turn, *_), adapters in _by_turn(part).items():
            down, up = adapter_ops(part, adapters, x, out, sites, place, space)
            downs.append(down)
            ups[turn].append(up)
    units, depth = [pair_unit(part, dtype) for part in parts], parts[0].shape[1]
    packed = {unit: space(depth // 2, OVERRUN) for unit in dict.fromkeys(units) if unit}
    bases = [
        product_op(part, unit)(part, packed[unit] if unit else x, out, rows, threads, place)
        for part, unit, out in zip(parts, units, outs, strict=True)
    ]
    # The narrow products have few tasks, so they go first, while the other threads start on the wide ones.
    return [[pack_op(unit, x, target, rows, depth) for unit, target in packed.items()], downs + bases, *ups.values()]


def _by_turn(part: Linear) -> dict[tuple[int, torch.dtype, torch.dtype], list[Adapter]]:
    """Adapters with one number take turns. Those with different numbers write different rows."""
    earlier: Counter[int] = Counter()
    found = defaultdict(list)
    for adapter in part.adapters:
        found[earlier[adapter.number], adapter.down.dtype, adapter.up.dtype].append(adapter)
        earlier[adapter.number] += 1
    return found


def pair_unit(part: Linear, dtype: torch.dtype) -> PairUnit | None:
    """The unit for inputs of that dtype, if not the fp32 one. The rows play no part, or they would change the bits."""
    (columns, depth), kind = part.shape, part.quantisation
    fits = part.weight.dtype == dtype if kind is None else kind.group % STEP == 0
    if dtype != torch.bfloat16 or depth % STEP or not fits:
        return None
    unit = next(iter(PRESENT_PAIR_UNITS), None)
    in_place = kind is None and not part.transposed
    return unit if unit and columns >= unit.least_columns and (in_place or unit.unpacks) else None


def product_op(
    part: Linear, unit: PairUnit | None
) -> Callable[[Linear, Argument, Argument, Argument, Argument, Place], Op]:
    """What makes its op, without the adapters."""
    if unit is not None:
        return amx_op if unit.has_tiles else pair_op
    return transposed_op if part.transposed else dot_op
