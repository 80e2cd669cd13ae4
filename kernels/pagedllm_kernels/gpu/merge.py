"""Joining attention to the parts of a context, by the logarithms of their total weights."""

import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.gpu.plan import MERGE_FIELDS, Plan
from pagedllm_kernels.gpu.tiles import padded

_PARTS_AT_ONCE = tl.constexpr(32)


def merge(partials: Tensor, log_totals: Tensor, plan: Plan, output: Tensor) -> None:
    """`partials` is `[places, heads, dim]`. A token that the plan gave no places is in `output` already."""
    _, heads, dim = partials.shape
    _merge_kernel[(plan.merges.shape[0], heads)](
        partials,
        log_totals,
        output,
        plan.merges,
        plan.prefixes,
        DIM=dim,
        WIDTH=padded(dim),
        num_warps=max(2, padded(dim) // 32),
        enable_fp_fusion=True,
    )


@triton.jit
def _merge_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    merges: tl.tensor,
    prefixes: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    entry, head, heads = merges + tl.program_id(0) * MERGE_FIELDS, tl.program_id(1), tl.num_programs(1)
    token, own_place, own_parts, member = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if token < 0:
        return
    prefix_place = tl.load(prefixes + 2 * member, mask=member >= 0, other=0)
    parts = own_parts + tl.load(prefixes + 2 * member + 1, mask=member >= 0, other=0)

    dims = tl.arange(0, WIDTH)
    peak, total = tl.full([], -float("inf"), tl.float32), tl.full([], 0, tl.float32)
    result = tl.full([WIDTH], 0, tl.float32)
    for base in tl.range(0, parts, _PARTS_AT_ONCE, num_stages=1):
        lanes = base + tl.arange(0, _PARTS_AT_ONCE)
        rows = (lanes + tl.where(lanes < own_parts, own_place, prefix_place - own_parts)).to(tl.int64) * heads + head
        logs = tl.load(log_totals + rows, mask=lanes < parts, other=-float("inf"))
        mask = (lanes < parts)[:, None] & (dims < DIM)[None, :]
        results = tl.load(partials + rows[:, None] * DIM + dims[None, :], mask=mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        result = result * decay + tl.sum(results * weights[:, None], 0)
        total = total * decay + tl.sum(weights)
        peak = new_peak
    tl.store(output + (token.to(tl.int64) * heads + head) * DIM + dims, result / total, mask=dims < DIM)
