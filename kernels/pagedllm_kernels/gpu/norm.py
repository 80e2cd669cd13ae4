"""RMSNorm, alone or after adding a branch to the residual stream. It is always invariant."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import Norm
from pagedllm_kernels.gpu.matmul import load_sum
from pagedllm_kernels.gpu.tiles import padded, tiles_in

NO_NORM = (None, 0.0, 0.0)
_LEAST_ELEMENTS = 1024  # of a program, which takes several rows if they are narrow


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
    normed = x.new_empty(x.shape, dtype=dtype)
    _launch(x.contiguous(), None, None, None, norm, normed)
    return normed


def add_and_norm(
    hidden: Tensor, branch: Tensor, branch_norm: Norm | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Contiguous `hidden` plus `branch`, `[splits, rows, width]`; and the norm of that, in `dtype`."""
    total, normed = hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape, dtype=dtype)
    _launch(hidden, branch, branch_norm, total, norm, normed)
    return total, normed


def _launch(
    x: Tensor, branch: Tensor | None, branch_norm: Norm | None, total: Tensor | None, norm: Norm, normed: Tensor
) -> None:
    dim = x.shape[-1]
    row_count, width = x.numel() // dim, padded(dim)
    rows = tiles_in(_LEAST_ELEMENTS, width)
    with torch.cuda.device_of(x):
        _norm_kernel[(tiles_in(row_count, rows),)](
            x,
            branch,
            1 if branch is None else branch.shape[0],
            *(branch_norm or NO_NORM),
            total,
            *norm,
            normed,
            row_count,
            DIM=dim,
            WIDTH=width,
            ROWS=rows,
            # In decode one program is all that runs, so it takes many threads to have its loads in flight.
            num_warps=min(rows * width // 256, 16),
            enable_fp_fusion=False,  # so that all rows of a tile round alike
        )


@triton.jit(do_not_specialize=["splits", "row_count"])
def _norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    splits: tl.tensor,
    branch_weight: tl.tensor,
    branch_eps: tl.tensor,
    branch_offset: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    normed: tl.tensor,
    row_count: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets, live = rows.to(tl.int64) * DIM + dims, (rows < row_count) & (dims < DIM)
    states = tl.load(x + offsets, mask=live, other=0.0).to(tl.float32)
    factors = load_factors(weight, offset, dims, dims < DIM)
    if branch is not None:
        addend = load_sum(branch + offsets, live, splits, row_count.to(tl.int64) * DIM)
        if branch_weight is not None:
            addend *= tl.rsqrt(tl.sum(addend * addend, 1) / DIM + branch_eps)[:, None]
            addend *= load_factors(branch_weight, branch_offset, dims, dims < DIM)
        states += addend
        tl.store(total + offsets, states, mask=live)
    states *= tl.rsqrt(tl.sum(states * states, 1) / DIM + eps)[:, None]
    tl.store(normed + offsets, states * factors, mask=live)


@triton.jit
def load_factors(weight: tl.tensor, offset: tl.tensor, dims: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(weight + dims, mask=live, other=0.0).to(tl.float32) + offset
