"""Sharing one pool among layers that need different parts of their past.

Layers with the same window and shape go in the same page table, or in several. The pool is *shelves*, and a page is
one row of them all. Each table has a layer in each shelf, so any table can take any page. Layers that are a
fraction of the widest lie several to a shelf.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pagedllm.models.layers.attention import LayerSpec
from pagedllm_kernels import Kernels

# Each extra page table means one more allocation whenever a request fills a page.
_MOST_TABLES = 8
_MOST_WASTE = 1.25  # a short request would take so many times what it needs


class Place(NamedTuple):
    table: int
    shelf: int
    part: int


class Placement(NamedTuple):
    places: list[Place]  # one for each layer
    shelves: list[LayerSpec]  # the widest layer of each
    windows: tuple[int | None, ...]  # one for each table
    parts: tuple[int, ...]  # how many of each table's layers lie in a shelf


def token_bytes(layer: LayerSpec, kernels: Kernels) -> tuple[int, ...]:
    """Of keys and of values, with any padding that the kernels add."""
    return tuple(
        cache.untyped_storage().nbytes() // 16 for cache in layer.new_cache(kernels, 1, 16, torch.device("meta"))
    )


def place(layers: Sequence[LayerSpec], kernels: Kernels, by_window: bool) -> Placement:
    """Unless it goes `by_window`, there is one table, which keeps all its pages."""
    owners = [index if layer.source is None else layer.source for index, layer in enumerate(layers)]
    windows = {owner: layers[owner].window if by_window else None for owner in owners}
    for owner, layer in zip(owners, layers, strict=True):
        windows[owner] = _widest([windows[owner], layer.window])
    if len(set(windows.values())) > 1 and (placement := _in_tables(layers, kernels, owners, windows)):
        return placement
    places = {owner: Place(0, shelf, 0) for shelf, owner in enumerate(windows)}
    shelves = [layers[owner] for owner in windows]
    return Placement([places[owner] for owner in owners], shelves, (_widest(list(windows.values())),), (1,))


def _widest(windows: list[int | None]) -> int | None:
    return max(window or 0 for window in windows) if all(windows) else None


def _in_tables(
    layers: Sequence[LayerSpec], kernels: Kernels, owners: list[int], windows: dict[int, int | None]
) -> Placement | None:
    """`None` if the layers do not fit together."""
    sizes = {owner: token_bytes(layers[owner], kernels) for owner in windows}
    widest = max(sizes, key=sizes.__getitem__)
    kinds: dict[tuple[int, int], list[int]] = {}
    for owner, size in sizes.items():
        parts = sizes[widest][0] // size[0]
        if tuple(parts * each for each in size) != sizes[widest] or layers[owner].device != layers[widest].device:
            return None
        kinds.setdefault((windows[owner] or 0, parts), []).append(owner)
    if len(kinds) > _MOST_TABLES:
        return None

    def cost(shelves: int) -> tuple[bool, float, int]:
        shares = [(len(members), shelves * parts) for (_, parts), members in kinds.items()]
        tables = [-(-count // room) for count, room in shares]
        waste = max(taken * room / count for taken, (count, room) in zip(tables, shares, strict=True))
        return sum(tables) > _MOST_TABLES, waste, sum(tables)

    shelves = min(range(1, len(sizes) + 1), key=cost)
    taken = sum(-(-len(members) // (shelves * parts)) for (_, parts), members in kinds.items()) * shelves
    if taken * sum(sizes[widest]) > _MOST_WASTE * sum(map(sum, sizes.values())):
        return None
    places = {}
    tables: list[tuple[int | None, int]] = []
    for (window, parts), members in sorted(kinds.items()):
        for start in range(0, len(members), shelves * parts):
            for number, owner in enumerate(members[start : start + shelves * parts]):
                places[owner] = Place(len(tables), *divmod(number, parts))
            tables.append((window or None, parts))
    table_windows, table_parts = zip(*tables, strict=True)
    return Placement([places[owner] for owner in owners], [layers[widest]] * shelves, table_windows, table_parts)
