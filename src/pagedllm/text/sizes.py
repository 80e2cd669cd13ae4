"""Refusing data that would take too long, or too much stack, to write as JSON or to pass through a template."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pagedllm.errors import LimitError

LONGEST_GRAMMAR = 4_000_000
_DEEPEST = 120  # llguidance reads JSON to a depth of 128, and wraps the schema in a few levels of its own
_MOST_VALUES = 1_000_000


def check_count(subject: str, count: int, things: str, limit: int) -> None:
    if count > limit:
        raise LimitError(f"{subject} has {count:,} {things}, but may have {limit:,}.")


def check_data(subject: str, data: Any, longest: int = LONGEST_GRAMMAR) -> None:
    """A dict or list that is shared counts each time, as it would be written, but is read once for each level."""
    values = characters = 0
    level: list[tuple[Any, int]] = [([data], 1)]
    for _ in range(_DEEPEST + 1):
        inner, copies = {}, Counter[int]()
        for container, times in level:
            values += times * len(container)
            check_count(subject, values, "values or more when written out", _MOST_VALUES)
            for value in [*container, *container.values()] if isinstance(container, Mapping) else container:
                if isinstance(value, str):
                    characters += times * len(value)
                elif isinstance(value, Mapping | list | tuple):
                    inner[id(value)] = value
                    copies[id(value)] += times
        check_count(subject, characters, "characters or more", longest)
        if not inner:
            return
        level = [(value, copies[key]) for key, value in inner.items()]
    raise LimitError(f"{subject} contains itself, or is nested more than {_DEEPEST} levels deep.")
