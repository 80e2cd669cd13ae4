"""Limits on how the definitions of a schema, or the rules of a grammar, refer to each other."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from pagedllm.text.sizes import LONGEST_GRAMMAR, check_count

_LONGEST_CHAIN = 500


def check_chains(subject: str, uses: Mapping[Any, Iterable[Any]]) -> bool:
    """Return whether any of the definitions is recursive."""
    chains: dict[Hashable, int] = {}
    recursive = False
    for group in _groups(uses):
        used = {other for name in group for other in uses.get(name, ())}
        recursive |= not used.isdisjoint(group)
        # A compiler may pass through every member of a cycle before it comes back to one.
        chain = len(group) + max((chains[other] for other in used - group), default=0)
        check_count(subject, chain - 1, "or more references in a chain", _LONGEST_CHAIN)
        chains |= dict.fromkeys(group, chain)
    return recursive


def check_expansion(subject: str, lengths: Mapping[int, int], copies: Mapping[int, Mapping[int, int]]) -> None:
    """`copies` says how many times each definition has each other one written into it. A cycle counts once."""
    expanded: dict[int, int] = {}
    for group in _groups(copies):
        copied = (expanded.get(other, 0) * times for name in group for other, times in copies[name].items())
        length = sum(lengths[name] for name in group) + sum(copied)
        check_count(subject, length, "or more characters once its references are expanded", LONGEST_GRAMMAR)
        expanded |= dict.fromkeys(group, length)


def _groups(uses: Mapping[Any, Iterable[Any]]) -> Iterator[set[Any]]:
    """The strongly connected components, each after those that it uses, by Gabow's algorithm without recursion."""
    pending: list[Hashable] = []
    places: dict[Hashable, int] = {}  # in `pending`
    firsts: list[int] = []  # where each unfinished group begins
    done: set[Hashable] = set()
    path: list[tuple[int, Iterator[Hashable]]] = [(-1, iter(uses))]
    while path:
        place, rest = path[-1]
        for name in rest:
            if name not in places:
                places[name] = len(pending)
                pending.append(name)
                firsts.append(places[name])
                path.append((places[name], iter(uses.get(name, ()))))
                break
            while name not in done and firsts[-1] > places[name]:
                firsts.pop()
        else:
            path.pop()
            if firsts and firsts[-1] == place:
                group = set(pending[firsts.pop() :])
                del pending[place:]
                done.update(group)
                yield group
