"""JSON schemas for the limits on numbers and times that Pydantic checks, but leaves out of its own schema.

Each function takes one of Pydantic's core schemas.
"""

import math
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pagedllm.text.schemas.formats import durations_pattern
from pagedllm.text.schemas.ranges import either, integers
from pagedllm.text.schemas.tightening import UNENFORCED, Schema

Core = Mapping[str, Any]

KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_EXACT_DIGITS = 15  # a JSON number is read as a float
_MOST_PLACES = 8  # llguidance checks multiples in 32 bits
_LARGEST_MULTIPLE = 4_000_000  # beyond it, rounding exceeds the 1e-9 that Pydantic allows a multiple
_SECOND = timedelta(seconds=1)


def _within(schema: Schema, limit: float) -> Schema:
    return schema | {
        "minimum": max(schema.get("minimum", -limit), -limit),
        "maximum": min(schema.get("maximum", limit), limit),
    }


def float_schema(schema: Schema, finite: bool) -> Schema:
    if "multipleOf" in schema:
        exact = float(schema["multipleOf"] * 1024).is_integer()
        return _within(schema, 10**12 if exact else _LARGEST_MULTIPLE)
    # A bound rules out exponents, and so 1e999.
    return _within(schema, 10**18) if finite and not schema.keys() & set(KEYWORDS.values()) else schema


def decimal_schema(core: Core) -> Schema:
    """A string keeps every digit, but only a number can have bounds."""
    digits, places = core.get("max_digits"), core.get("decimal_places")
    bounds = {keyword: float(core[name]) for name, keyword in KEYWORDS.items() if core.get(name) is not None}
    if not bounds:
        text = {"type": "string", "pattern": f"^-?{_decimal_pattern(digits, places)}$"}
        free = digits is None and places is None
        return {"anyOf": [_within({"type": "number"}, 10**_EXACT_DIGITS), text]} if free else text
    number = {"type": "number", **bounds}
    if "multipleOf" in bounds:
        needed = max(-int(Decimal(str(core["multiple_of"])).normalize().as_tuple().exponent), 0)
        if places is not None and needed > places:
            return number | {UNENFORCED: "a Decimal whose multiple_of has more than its decimal_places"}
        places = needed if places is None else places
    elif places is None and digits is None:
        return _within(number, 10**_EXACT_DIGITS)
    elif places is None:
        assert digits is not None
        widest = max(len(str(int(abs(bound)))) for bound in bounds.values())
        places = max(digits - widest, 0) if len(bounds) > 1 else min(2, digits // 2)
    whole = (_EXACT_DIGITS if digits is None else digits) - places
    if whole < 1:
        return number | {UNENFORCED: "a Decimal with bounds and no digit before its point"}
    places = min(places, _MOST_PLACES)
    limit = 10 ** min(whole, _EXACT_DIGITS - places)
    return {
        "multipleOf": float(f"1e-{places}"),
        **number,
        "exclusiveMinimum": max(bounds.get("exclusiveMinimum", -limit), -limit),
        "exclusiveMaximum": min(bounds.get("exclusiveMaximum", limit), limit),
    }


def _decimal_pattern(digits: int | None, places: int | None) -> str:
    def form(whole: int | None, fraction: int | None) -> str:
        after = "" if fraction == 0 else rf"\.[0-9]{{1,{fraction or ''}}}"
        if whole == 0:
            return f"0{after}"
        return f"(?:0|[1-9][0-9]{{0,{'' if whole is None else whole - 1}}})" + (after and f"(?:{after})?")

    if digits is None:
        return form(None, places)
    if places is None:
        return either(form(digits - fraction, fraction) for fraction in range(digits))
    return form(max(digits - places, 0), min(places, digits))


def integer_key_schema(core: Core) -> Schema:
    if "multiple_of" in core:
        return {UNENFORCED: "a dict whose keys are multiples"}
    return {"pattern": f"^{integers(*_inclusive(core, 1))}$"}


def duration_schema(core: Core) -> Schema:
    low, high = _inclusive(core, timedelta(microseconds=1))
    if low is None and high is None:
        return {"type": "string", "format": "duration"}
    first = 0 if low is None else max(math.ceil(low / _SECOND), 0)
    last = None if high is None else high // _SECOND
    if last is not None and last < first:
        return {"type": "string", UNENFORCED: "a timedelta that is negative or within one second"}
    return {"type": "string", "format": "duration", "pattern": f"^{durations_pattern(first, last)}$"}


def clock_schema(core: Core) -> Schema:
    """For a date, a time or a datetime."""
    kind, zone = core["type"], core.get("tz_constraint")
    given = {name: core[name] for name in ("ge", "gt", "le", "lt") if core.get(name) is not None}
    schema = {"type": "string", "format": "date-time" if kind == "datetime" else kind}
    if isinstance(zone, int) or not all(isinstance(bound, date | time) for bound in given.values()):
        return schema | {UNENFORCED: f"a {kind} with a fixed offset, or with bounds of another type"}
    moments = {name: _as_datetime(bound) for name, bound in given.items()}
    has_naive_bound = any(moment.tzinfo is None for moment in moments.values())
    if kind != "date" and (zone == "naive" or (zone is None and has_naive_bound)):
        schema["format"] = f"local-{schema['format']}"
        moments = {name: moment.replace(tzinfo=None) for name, moment in moments.items()}
    else:
        moments = {name: moment.replace(tzinfo=moment.tzinfo or UTC) for name, moment in moments.items()}
    step = timedelta(days=1) if kind == "date" else timedelta(microseconds=1)
    for keyword, bound in zip(("formatMinimum", "formatMaximum"), _inclusive(moments, step), strict=True):
        if bound is not None:
            schema[keyword] = {"date": bound.date(), "time": bound.timetz(), "datetime": bound}[kind].isoformat()
    if side := {"past": "formatMaximum", "future": "formatMinimum"}.get(core.get("now_op", "")):
        if side in schema:
            return schema | {UNENFORCED: f"a {core['now_op']} {kind} with a second bound on that side"}
        schema[side] = "now"  # not the time itself, since a schema may be kept for days
    return schema


def _as_datetime(bound: date | time) -> datetime:
    if isinstance(bound, time):
        return datetime.combine(date(2000, 1, 2), bound)
    return bound if isinstance(bound, datetime) else datetime.combine(bound, time())


def _inclusive(bounds: Core, step: Any) -> tuple[Any, Any]:
    lows = [bounds[name] + step * (name == "gt") for name in ("ge", "gt") if bounds.get(name) is not None]
    highs = [bounds[name] - step * (name == "lt") for name in ("le", "lt") if bounds.get(name) is not None]
    return max(lows, default=None), min(highs, default=None)
