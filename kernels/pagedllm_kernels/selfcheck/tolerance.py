"""Telling rounding from a wrong result."""

import torch
from torch import Tensor

from pagedllm_kernels.contract import FP8

# What one rounding can do. In fp32 the order of a long sum matters more than that.
_ROUNDING = {torch.float32: 5e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# In roundings. A right kernel stays under half of each.
_ONE_NUMBER, _ALL_NUMBERS = 8, 2


def difference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str:
    """What is wrong with `actual`, `[..., width]`, for arithmetic in `dtype`. It is empty if nothing is."""
    if actual.shape != expected.shape:
        return f"its result had the shape {list(actual.shape)}, not {list(expected.shape)}"
    in_fp8, rounding = expected.dtype == FP8, _rounding(dtype, expected.device)
    actual, expected = actual.float(), expected.float()
    # The user's own weights may overflow.
    known = expected.isfinite()
    errors, sizes = (actual - expected).where(known, 0).abs_(), expected.where(known, 0).abs_()
    if not errors.isfinite().all():
        return "it gave NaN or infinity where the reference gave numbers"
    if in_fp8:
        # A number near a tie may go to either neighbour.
        errors = (errors - sizes / 8 - 2**-9).clamp_(min=0)
    # A sum that cancels still has the error of its terms, which the rest of its row shows.
    typical = sizes.norm(dim=-1, keepdim=True) / sizes.shape[-1] ** 0.5 + torch.finfo(dtype).tiny
    overall = float(errors.norm() / (sizes.norm() + torch.finfo(dtype).tiny))
    worst = float((errors / (sizes + typical)).max())
    if overall > _ALL_NUMBERS * rounding or worst > _ONE_NUMBER * rounding:
        return f"its result was up to {max(worst, overall):.2%} off the reference's"
    return ""


def _rounding(dtype: torch.dtype, device: torch.device) -> float:
    if device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        # The reference's own products then keep as few digits as fp16, of both their operands.
        return max(_ROUNDING[dtype], 4 * _ROUNDING[torch.float16])
    return _ROUNDING[dtype]
