"""A linear layer of any kind, as stages of a program."""

from collections import Counter
from collections.abc import Sequence

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.adapters import adapter_op
from pagedllm_kernels.cpu.dots import dot_op
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, Space
from pagedllm_kernels.cpu.transposed import transposed_op


def linear_stages(
    parts: Sequence[Linear],
    x: Argument,
    outs: Sequence[Argument],
    rows: Argument,
    threads: Argument,
    adapters: Argument,
    place: Place,
    space: Space,
) -> list[list[Op]]:
    """Plain fp32 `x` through each of `parts`, into plain fp32 `outs`. `adapters` has each row's number, or is 0."""
    downs: list[Op] = []
    ups: list[list[Op]] = []
    for part, out in zip(parts, outs, strict=True):
        # Adapters with one number take turns. Those with different numbers write different rows.
        earlier: Counter[int] = Counter()
        for adapter in part.adapters:
            low = space(len(adapter.down))
            downs.append(dot_op(Linear(adapter.down, None), x, low, rows, threads, place))
            if (turn := earlier[adapter.number]) == len(ups):
                ups.append([])
            ups[turn].append(adapter_op(adapter, low, out, rows, adapters, part.bias, place))
            earlier[adapter.number] += 1
    bases = [product_op(part, x, out, rows, threads, place) for part, out in zip(parts, outs, strict=True)]
    # The narrow products have few tasks, so they go first, while the other threads start on the wide ones.
    return [downs + bases, *ups]


def product_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """Without the adapters."""
    return (transposed_op if part.transposed else dot_op)(part, x, out, rows, threads, place)
