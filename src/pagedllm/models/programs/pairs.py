"""Complex numbers, in which some models write RoPE. A complex tensor's twin holds two lanes in each number's bits."""

import torch
from torch import Tensor

from pagedllm.models.programs.lanes import Sketch


def as_complex(lanes: Tensor) -> Tensor:
    """From `[..., 2]`. It is a view."""
    return torch.view_as_complex(lanes.view(torch.float64))


def as_real(twin: Tensor) -> Tensor:
    return torch.view_as_real(twin).view(torch.int64)


def multiply(sketch: Sketch, first: Tensor, second: Tensor) -> Tensor:
    (a, b), (c, d) = as_real(first).unbind(-1), as_real(second).unbind(-1)
    ac, bd, ad, bc = (sketch.map("mul", torch.float32, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return as_complex(
        torch.stack((sketch.map("sub", torch.float32, ac, bd), sketch.map("add", torch.float32, ad, bc)), -1)
    )
