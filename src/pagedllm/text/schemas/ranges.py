"""Regular expressions for ranges of numbers and times, which JSON Schema cannot bound inside a string."""

import re
from collections.abc import Iterable


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def escape(text: str) -> str:
    """Rust's `regex` refuses some of the escapes that `re.escape` writes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def between(low: str, high: str) -> str:
    """The texts from `low` to `high`. Both have digits in the same places, and are alike in the others."""
    if low > high:
        raise ValueError(f"nothing lies between {low} and {high}")
    if low == high:
        return escape(low)
    if low[0] == high[0]:
        return escape(low[0]) + between(low[1:], high[1:])
    least, most = re.sub(r"\d", "0", low[1:]), re.sub(r"\d", "9", low[1:])
    first, last = int(low[0]), int(high[0])
    parts = []
    if low[1:] != least:
        parts.append(low[0] + between(low[1:], most))
        first += 1
    if high[1:] != most:
        parts.append(high[0] + between(least, high[1:]))
        last -= 1
    if first <= last:
        parts.append(f"[{first}-{last}]" + escape(least).replace("0", "[0-9]"))
    return either(parts)


def integers(low: int | None, high: int | None) -> str:
    """The integers from `low` to `high`, without leading zeros. `None` leaves that end open."""
    if low is not None and high is not None and low > high:
        raise ValueError(f"no integer lies between {low} and {high}")
    parts = []
    if high is None or high >= 0:
        parts += _naturals(max(low or 0, 0), high)
    if low is None or low < 0:
        parts.append("-" + either(_naturals(max(-(high or 0), 1), None if low is None else -low)))
    return either(parts)


def _naturals(low: int, high: int | None) -> list[str]:
    shortest, longest = len(str(low)), len(str(low if high is None else high))
    top = 10**longest - 1 if high is None else high
    parts = [
        between(str(low if length == shortest else 10 ** (length - 1)), str(min(top, 10**length - 1)))
        for length in range(shortest, longest + 1)
    ]
    return parts if high is not None else [*parts, f"[1-9][0-9]{{{longest},}}"]
