"""Modules that hold one rank's share of a layer's weights, as plain tensors, and give the whole layer's result."""

from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.split.links import Links


class Shard(nn.Module):
    def __init__(self, inner: nn.Module, links: Links, width: int = 0) -> None:
        """`width` is the whole size of the dimension that is split."""
        super().__init__()
        self.inner = inner
        self.links = links
        self.width = width
        self.share = -(-width // links.shards)

    @property
    def weight(self) -> Any:
        """Models look at its dtype and device."""
        return self.inner.weight


class _Sum(nn.Module):
    """A module of its own, so that a program hands only this to torch, and keeps the product."""

    def __init__(self, links: Links) -> None:
        super().__init__()
        self.links = links

    def forward(self, part: Tensor) -> Tensor:
        return self.links.sum(part.clone(memory_format=torch.contiguous_format))


class Summed(Shard):
    """Its input is already split. A bias is zero on all ranks but the first."""

    def __init__(self, inner: nn.Module, links: Links, width: int = 0) -> None:
        super().__init__(inner, links, width)
        self.sum = _Sum(links)

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        whole: Tensor = self.sum(self.inner(*inputs, **named))
        return whole


class SplitAndSummed(Summed):
    def forward(self, x: Tensor) -> Tensor:
        start = self.links.shard * self.share
        return super().forward(x[..., start : start + self.share])


class Gathered(Shard):
    def forward(self, x: Tensor) -> Tensor:
        return self.links.gather(self.inner(x), self.width)


class SplitVocabulary(Shard):
    def forward(self, tokens: Tensor) -> Tensor:
        own = tokens - self.links.shard * self.share
        foreign = (own < 0) | (own >= len(self.weight))
        return self.links.sum(self.inner(own.masked_fill(foreign, 0)).masked_fill_(foreign[..., None], 0))
