"""A linear layer of any kind, as stages of a program."""

from collections.abc import Sequence

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.matmul import linear_op
from pagedllm_kernels.cpu.operands import Place, Space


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
    """Packed `x` through each of `parts`, into plain fp32 `outs`. `adapters` has each row's number, or is 0."""
    if any(part.adapters or part.transposed or part.quantisation for part in parts):
        raise NotImplementedError("The CPU's programs take only dense weights so far.")
    biases = [0 if part.bias is None else place(part.bias) for part in parts]
    return [
        [
            linear_op(x, place(part.weight), bias, out, rows, part.weight, threads, True)
            for part, bias, out in zip(parts, biases, outs, strict=True)
        ]
    ]
