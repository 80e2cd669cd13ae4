"""Ranks that hold parts of one model must use the same kernels, or their graphs and collectives would not match."""

from typing import Any

import torch.distributed as dist

from pagedllm.models.split.shards import Shard
from pagedllm.models.split.stages import stage_links


def of_all_ranks(model: Any, faults: dict[str, str]) -> dict[str, str]:
    """`faults`, with those of every other rank. Each must call it."""
    for group in _groups(model):
        found: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(found, faults, group=group)
        faults = {name: cause for others in found for name, cause in others.items()} | faults
    return faults


def _groups(model: Any) -> list[Any]:
    links = stage_links(model) or next((each.links for each in model.modules() if isinstance(each, Shard)), None)
    if links is not None:
        return [links.mesh.get_group(1), *[links.mesh.get_group(0)] * (not links.alone)]
    # transformers has split it, if anybody has.
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    return next((list(mesh.get_all_groups()) for mesh in meshes if mesh is not None), [])
