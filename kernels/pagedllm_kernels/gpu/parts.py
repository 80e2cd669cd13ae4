"""Several linears in one launch. Each program works on one *part*, and picks that part's arguments out of tuples."""

import triton
import triton.language as tl


@triton.jit
def choose(part: tl.tensor, options: tl.tuple) -> tl.tensor:
    """`options[part]`. They have one type."""
    chosen = options[len(options) - 1]
    for number in tl.static_range(len(options) - 2, -1, -1):
        chosen = tl.where(part == number, options[number], chosen)
    return chosen


@triton.jit
def load_tile(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """From `start` on, in these rows of a matrix that is `width` wide. It is zero past the edge and in dead rows."""
    steps = tl.arange(0, WIDTH)[None, :]
    pointers = matrix + (rows.to(tl.int64)[:, None] * width + steps)
    return tl.load(pointers + start, mask=live[:, None] & (steps < width - start), other=0.0)


@triton.jit
def accumulate(total: tl.tensor, inputs: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`weights` is `[columns, depth]`."""
    return tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")


@triton.jit
def add_bias(total: tl.tensor, bias: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + columns, mask=live, other=0.0).to(tl.float32)[None, :]
    return total
