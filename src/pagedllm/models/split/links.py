"""One rank's ties to the others that hold its model, with a count of what crosses them."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Traffic:
    collectives: int = 0
    sends: int = 0
    bytes: int = 0  # of the tensors that this rank put in


class Links:
    def __init__(self, mesh: Any) -> None:
        """`mesh` is a `DeviceMesh` of stages by shards."""
        self.mesh = mesh
        self.stages, self.shards = mesh.shape
        self.stage, self.shard = mesh.get_coordinate()
        self.traffic = Traffic()
        self.waited_seconds = 0.0  # for other stages
        self.shares_logits = False  # while the model is probed, so that all ranks come to one verdict
        self.alone = False  # while a stage is tried by itself, and nothing passes between stages
        self._stage_group, self._shard_group = mesh.get_group(0), mesh.get_group(1)

    @property
    def is_last(self) -> bool:
        return bool(self.stage == self.stages - 1)

    def sum(self, part: Tensor) -> Tensor:
        """In place, over the stage's shards."""
        self._count(part, collectives=1)
        dist.all_reduce(part, group=self._shard_group)
        return part

    def gather(self, part: Tensor, width: int) -> Tensor:
        """The shards' parts side by side. The last ones may be narrower."""
        part = torch.nn.functional.pad(part, (0, -(-width // self.shards) - part.shape[-1])).contiguous()
        parts = [torch.empty_like(part) for _ in range(self.shards)]
        self._count(part, collectives=1)
        dist.all_gather(parts, part, group=self._shard_group)
        return torch.cat(parts, -1)[..., :width]

    def send(self, hidden: Tensor) -> None:
        if self.alone:
            return
        self._count(hidden, sends=1)
        start = time.perf_counter()
        dist.send(hidden.contiguous(), group=self._stage_group, group_dst=self.stage + 1)
        self.waited_seconds += time.perf_counter() - start

    def receive(self, like: Tensor) -> Tensor:
        hidden = torch.empty_like(like, memory_format=torch.contiguous_format)
        if self.alone:
            return hidden.copy_(torch.linspace(-1, 1, hidden.shape[-1]))
        start = time.perf_counter()
        dist.recv(hidden, group=self._stage_group, group_src=self.stage - 1)
        self.waited_seconds += time.perf_counter() - start
        return hidden

    def from_last_stage(self, value: Tensor) -> Tensor:
        value = value.contiguous()
        if not self.alone:
            dist.broadcast(value, group=self._stage_group, group_src=self.stages - 1)
        return value

    def _count(self, tensor: Tensor, collectives: int = 0, sends: int = 0) -> None:
        self.traffic.collectives += collectives
        self.traffic.sends += sends
        self.traffic.bytes += tensor.nbytes
