"""Modules that hold one rank's share of a layer's weights, as plain tensors, and give the whole layer's result."""

from typing import Any

from torch import Tensor, nn

from pagedllm.models.links import Links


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


class Summed(Shard):
    """Its input is already split. A bias is zero on all ranks but the first."""

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        return self.links.sum(self.inner(*inputs, **named).contiguous())


class SplitAndSummed(Shard):
    def forward(self, x: Tensor) -> Tensor:
        start = self.links.shard * self.share
        return self.links.sum(self.inner(x[..., start : start + self.share]))


class Gathered(Shard):
    def forward(self, x: Tensor) -> Tensor:
        return self.links.gather(self.inner(x), self.width)


class SplitVocabulary(Shard):
    def forward(self, tokens: Tensor) -> Tensor:
        own = tokens - self.links.shard * self.share
        foreign = (own < 0) | (own >= len(self.weight))
        return self.links.sum(self.inner(own.masked_fill(foreign, 0)).masked_fill_(foreign[..., None], 0))
