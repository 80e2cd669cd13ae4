"""Where top-p cuts a distribution, with no sort and no word to the host. A program takes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The bits of 128.0. A score that far below zero has no weight in fp32.
_WEIGHTLESS = tl.constexpr(0x43000000)


def nucleus_edge(scores: Tensor, best: Tensor, wanted: Tensor) -> Tensor:
    rows, vocab = scores.shape
    edge = scores.new_empty(rows, 1)
    with torch.cuda.device_of(scores):
        _nucleus_kernel[(rows,)](
            scores.contiguous(),
            best.contiguous(),
            wanted.contiguous(),
            edge,
            vocab,
            best.shape[1],
            CANDIDATES=256,
            TILE=8192,
            num_warps=16,
            enable_fp_fusion=True,
        )
    return edge


@triton.jit(do_not_specialize=["best", "wanted", "best_count"])
def _nucleus_kernel(
    scores: tl.tensor,
    best: tl.tensor,
    wanted: tl.tensor,
    output: tl.tensor,
    vocab: tl.tensor,
    best_count: tl.tensor,
    CANDIDATES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, CANDIDATES)
    goal = tl.load(wanted + row)
    candidates = tl.load(best + row * best_count + ranks, mask=ranks < best_count, other=-float("inf"))
    edge = tl.max(tl.where(tl.cumsum(tl.exp(candidates), 0) >= goal, candidates, -float("inf")))
    if edge == -float("inf"):
        edge = _search(scores + row * vocab, vocab, goal, TILE)
    tl.store(output + row, edge)


@triton.jit
def _search(scores: tl.tensor, vocab: tl.tensor, goal: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lowest score such that all above it weigh less than `goal`.

    Magnitudes are in the order of their bits, so each pass over the row settles two of the edge's. The sums
    keep one order, which makes them grow with the bound, and only at a score: the result is one exactly.
    """
    found = tl.full([], 0, tl.int32)
    for done in range(16):
        step = 1 << tl.maximum(29 - 2 * done, 0)
        near = tl.full([TILE], 0, tl.float32)
        middle = tl.full([TILE], 0, tl.float32)
        far = tl.full([TILE], 0, tl.float32)
        for start in range(0, vocab, TILE):
            tokens = start + tl.arange(0, TILE)
            tile = tl.load(scores + tokens, mask=tokens < vocab, other=-float("inf"))
            weights, beyond = tl.exp(tile), (tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF) - found
            near += tl.where(beyond < step, weights, 0.0)
            middle += tl.where(beyond < 2 * step, weights, 0.0)
            far += tl.where(beyond < 3 * step, weights, 0.0)
        short = (tl.sum(near) < goal).to(tl.int32) + (tl.sum(middle) < goal).to(tl.int32)
        found = tl.minimum(found + (short + (tl.sum(far) < goal).to(tl.int32)) * step, _WEIGHTLESS)
    return -found.to(tl.float32, bitcast=True)
