"""Bounds that still hold once a number is read as a float, where 0.99999999999999999 is not below 1."""

from decimal import Context, Decimal
from typing import Any

_FLOAT = Context(prec=15, Emin=-16)  # the digits that a float keeps; its next number after 0 is 1e-30


def round_bounds(schema: dict[str, Any]) -> None:
    outer = {}
    for inclusive, exclusive, side in ("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1):
        for keyword in schema.keys() & {inclusive, exclusive}:
            bound = schema[keyword]
            if type(bound) not in (int, float) or not abs(bound) < 1e300:
                continue
            inner = float((_FLOAT.next_minus if side > 0 else _FLOAT.next_plus)(Decimal(str(bound))))
            if abs(bound) > 2**53:  # llguidance reads the bound as a float too
                schema[keyword] = inner
            elif keyword == inclusive or schema.get("type") == "integer":
                continue
            elif bound * side <= 0:  # the end nearer to 0, where llguidance may allow a whole bound itself
                schema[inclusive] = (min if side > 0 else max)(inner, schema.get(inclusive, inner))
            elif "multipleOf" not in schema:
                outer[inclusive] = inner
    if outer:
        # llguidance leaves out the numbers with which a bound begins, such as 0.99. The second choice has those.
        schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": [outer, {"multipleOf": 1e-6}]}]
