"""Joining attention to the parts of a context, by the logarithms of their total weights."""

import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.gpu.tiles import padded

MOST_PARTS = 32


def merge(
    partials: Tensor, log_totals: Tensor, own_parts: int, query_starts: Tensor, prefix_lengths: Tensor, output: Tensor
) -> None:
    """`partials` is `[requests, tokens of each, heads, parts, dim]`: a request's own parts, then its prefix's.

    A request with one part of its own and no prefix is in `output` already.
    """
    requests, places, heads, parts, dim = partials.shape
    _merge_kernel[(requests * places, heads)](
        partials,
        log_totals,
        output,
        query_starts,
        prefix_lengths,
        places,
        own_parts,
        parts,
        DIM=dim,
        WIDTH=padded(dim),
        PARTS=MOST_PARTS,
        num_warps=max(2, padded(dim) // 64),
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["query_starts", "prefix_lengths", "places", "own_parts", "parts"])
def _merge_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    prefix_lengths: tl.tensor,
    places: tl.tensor,
    own_parts: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    request, head, heads = tl.program_id(0) // places, tl.program_id(1), tl.num_programs(1)
    token = tl.load(query_starts + request) + tl.program_id(0) % places
    prefix_length = tl.load(prefix_lengths + request, mask=parts > own_parts, other=0)
    written = tl.where(prefix_length > 0, parts, own_parts)
    if (token < tl.load(query_starts + request + 1)) & (written > 1):
        lanes, dims = tl.arange(0, PARTS), tl.arange(0, WIDTH)
        rows = (tl.program_id(0).to(tl.int64) * heads + head) * parts + lanes
        logs = tl.load(log_totals + rows, mask=lanes < written, other=-float("inf"))
        mask = (lanes < written)[:, None] & (dims < DIM)[None, :]
        results = tl.load(partials + rows[:, None] * DIM + dims[None, :], mask=mask, other=0.0)
        weights = tl.exp2(logs - tl.max(logs))
        result = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        tl.store(output + (token.to(tl.int64) * heads + head) * DIM + dims, result, mask=dims < DIM)
