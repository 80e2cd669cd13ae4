"""A tile's sum, in a form that lets unpacked weights go from registers straight to NVIDIA's tensor cores.

A thread loads 16 bytes of codes from each of two columns, 32 apart, and unpacks them. Tensor cores want something
else: two columns that are 8 apart, and the depth *dealt* to four threads in turn, a few numbers at a time. To get
there, Triton would pass every weight through shared memory. But a sum may be taken in any order. So the tile is
reordered until each thread has what it is meant to have, the inputs are reordered to match, and the columns are put
back at the end. The weights are the left operand, which is the one that an H100 takes from registers.

`DEAL` is how many numbers are dealt at a time, or zero for a plain product. The result is right with any value. If it
is not the compiler's own, the product is only slower.
"""

import triton
import triton.language as tl

from pagedllm_kernels.gpu.parts import accumulate


@triton.jit
def new_sum(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEAL: tl.constexpr) -> tl.tensor:
    return tl.zeros([COLUMNS, ROWS] if DEAL else [ROWS, COLUMNS], tl.float32)


@triton.jit
def add_product(total: tl.tensor, inputs: tl.tensor, weights: tl.tensor, DEAL: tl.constexpr) -> tl.tensor:
    if DEAL:
        weights = weights.reshape(weights.shape[0] // 64, 2, 4, 8, weights.shape[1])
        weights = weights.permute(0, 2, 1, 3, 4).reshape(total.shape[0], inputs.shape[1])
        total = accumulate(total, _dealt(weights, DEAL), _dealt(inputs, DEAL))
    else:
        total = accumulate(total, inputs, weights)
    return total


@triton.jit
def finish_sum(total: tl.tensor, DEAL: tl.constexpr) -> tl.tensor:
    """As `[rows, columns]`."""
    if DEAL:
        COLUMNS: tl.constexpr = total.shape[0]
        ROWS: tl.constexpr = total.shape[1]
        total = total.reshape(COLUMNS // 64, 4, 2, 8, ROWS).permute(4, 0, 2, 1, 3).reshape(ROWS, COLUMNS)
    return total


@triton.jit
def _dealt(tile: tl.tensor, DEAL: tl.constexpr) -> tl.tensor:
    return tile.reshape(tile.shape[0], 4, tile.shape[1] // 4 // DEAL, DEAL).permute(0, 2, 1, 3).reshape(tile.shape)
