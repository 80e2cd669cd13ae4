"""The products in plain PyTorch, which gives them to cuBLAS. They are never invariant, and never wait for the device.

They serve where the library is faster than our kernels, and in place of a kernel that failed its self-check.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import Adapter, Linear


def library_project(
    x: Tensor, parts: Sequence[Linear], invariant: bool, split: bool = True, adapters: Tensor | None = None
) -> list[Tensor]:
    """As `project`, with one split."""
    return [_product(x, part, adapters)[None] for part in parts]


def library_gated(
    x: Tensor, gate: Linear, up: Linear, activation: str, invariant: bool, adapters: Tensor | None = None
) -> Tensor:
    """As `gated`."""
    return activate(_product(x, gate, adapters), activation).mul_(_product(x, up, adapters))


def activate(gates: Tensor, activation: str) -> Tensor:
    """It may write to `gates`."""
    return functional.gelu(gates, approximate="tanh") if is_gelu(activation) else functional.silu(gates, inplace=True)


def is_gelu(activation: str) -> bool:
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f'A gated product takes the activation "silu" or "gelu_tanh", not {activation!r}.')
    return activation == "gelu_tanh"


def _product(x: Tensor, part: Linear, numbers: Tensor | None) -> Tensor:
    adapters = [adapter for adapter in part.adapters if numbers is not None or adapter.number == 0]
    weight = (part.weight.T if part.transposed else part.weight).to(x.dtype)
    if not adapters:
        return functional.linear(x, weight, None if part.bias is None else part.bias.to(x.dtype))
    total = functional.linear(x, weight).float()
    for adapter in adapters:
        adapted = _adapted(total, x, adapter)
        total = adapted if numbers is None else torch.where(numbers.view(-1, 1) == adapter.number, adapted, total)
    return (total if part.bias is None else total.add_(part.bias)).to(x.dtype)


def _adapted(total: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
    low = functional.linear(x.float(), adapter.down.float())
    update = functional.linear(low, adapter.up.float(), None if adapter.bias is None else adapter.bias.float())
    total = total.add(update, alpha=adapter.scale)
    return total if adapter.gains is None else total.mul_(adapter.gains)
