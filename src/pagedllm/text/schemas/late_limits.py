"""Limits that Pydantic checks on the finished value: those on a union, on a class such as a URL, or after a validator.

Its JSON schema leaves them out, or writes them where they mean something else. So each is moved down, in the core
schema, to the plain types that the value is made from.
"""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaValidator

Core = dict[str, Any]

LATE = "late"  # in a string's or a URL's core schema: a limit holds after it is normalised. Its value lists patterns.

_LENGTHS = ("min_length", "max_length")
_BOUNDS = ("ge", "gt", "le", "lt")
_CHANGES = ("strip_whitespace", "to_lower", "to_upper", "coerce_numbers_to_str")
_OF_TEXT = ("pattern", "ascii_only", *_CHANGES)
_SIZED = {"str", "bytes", "list", "tuple", "set", "frozenset", "deque", "url", "multi-host-url"}
_SIZED |= {"dict", "ordered-dict", "frozendict", "counter"}
_CLOCKS = {"date": date, "time": time, "datetime": datetime, "timedelta": timedelta}
_ANYTHING = {"type": "union", "choices": [{"type": kind} for kind in ("str", "float", "list")]}
# Those of Pydantic's own validators whose result is as long as their input. A `Path`, for one, has no length.
_KEEP_LENGTH = ("deque_validator", "defaultdict_validator", "SecretStr", "SecretBytes", "wrap_val")
_WRAPPED = {
    "default": ("schema",),
    "json-or-python": ("json_schema",),
    "lax-or-strict": ("lax_schema", "strict_schema"),
    **dict.fromkeys(("function-before", "function-after", "function-wrap"), ("schema",)),
}


class UnfitError(Exception):
    """No value of the type is sure to meet the limit. The message says which."""


def lowered(core: Core, definitions: Mapping[str, Core]) -> Core:
    """`core`, with the limits that it checks itself moved down."""
    if core["type"] == "chain":
        first, *steps = core["steps"]
        for step in filter(_is_check, steps):
            for name in step["schema"].keys() & set(_OF_TEXT):
                first = _Limit(name, step["schema"][name], step, definitions).on(first)
        return core | {"steps": [first, *steps]}
    if not _is_check(core) or core["type"] != "function-after":
        return core
    ((name, value),) = getattr(core["function"]["function"], "keywords", {"allow_inf_nan": False}).items()
    inner = _Limit(name, value, core | {"schema": {"type": "any"}}, definitions).on(core["schema"])
    metadata = core.get("metadata", {})
    own = (name, "minLength", "maxLength", "minItems", "maxItems")
    notes = {key: note for key, note in metadata.get("pydantic_js_updates", {}).items() if key not in own}
    return core | {"schema": inner, "metadata": metadata | {"pydantic_js_updates": notes}}


def _pydantics_validator(core: Core) -> str:
    """The name of its function, if that is Pydantic's own."""
    function = core["function"]["function"] if isinstance(core.get("function"), dict) else None
    function = function.func if isinstance(function, functools.partial) else function
    is_own = str(getattr(function, "__module__", "")).startswith("pydantic.")
    return getattr(function, "__qualname__", "") if is_own else ""


def _is_check(core: Core) -> bool:
    name = _pydantics_validator(core)
    if name.endswith(("forbid_inf_nan_check", "_apply_constraint_with_incompatibility_info")):
        return True
    keywords = getattr(core["function"]["function"], "keywords", {}) if name else {}
    return bool(keywords.keys() & {*_LENGTHS, *_BOUNDS, "multiple_of", "max_digits", "decimal_places"})


@dataclass
class _Limit:
    name: str
    value: Any
    check: Core  # of this limit alone
    definitions: Mapping[str, Core]

    def on(self, core: Core) -> Core:
        """A copy that allows only values within the limit. It takes the user's validators to leave them so."""
        core = {key: value for key, value in core.items() if key != "ref"}  # other fields may share the original
        kind, validator = core["type"], _pydantics_validator(core)
        if validator == "ByteSize._validate":
            return self.on({"type": "int", "ge": 0})
        keeps_length = self.name in _LENGTHS and validator.endswith(_KEEP_LENGTH)
        self._require(not validator or keeps_length or validator == "EmailStr._validate" or _is_check(core))
        if kind == "lax-or-strict":  # a secret's own writer would pass over its core schema
            core["metadata"] = core.get("metadata", {}) | {"pydantic_js_functions": []}
        if kind in _WRAPPED:
            return core | {key: self.on(core[key]) for key in _WRAPPED[kind]}
        match kind:
            case "definition-ref":
                self._require(core["schema_ref"] in self.definitions)
                return self.on(self.definitions[core["schema_ref"]])
            case "nullable":  # the check raises on `None`
                return self.on(core["schema"])
            case "any" | "function-plain":
                return self.on(core.get("json_schema_input_schema", _ANYTHING))
            case "chain":
                return core | {"steps": [self.on(core["steps"][0]), *core["steps"][1:]]}
            case "union":
                return core | {"choices": self._on_members(core["choices"])}
            case "literal" | "enum":
                key = "expected" if kind == "literal" else "members"
                self._require(bool(kept := list(filter(self._passes, core[key]))))
                return core | {key: kept}
        return core | self._keywords(core)

    def _on_members(self, choices: list[Any]) -> list[Core]:
        kept = []
        for choice in choices:
            with suppress(UnfitError):
                kept.append(self.on(choice[0] if isinstance(choice, tuple) else choice))
        self._require(bool(kept))
        return kept

    def _passes(self, value: Any) -> bool:
        try:
            SchemaValidator(self.check).validate_python(value)
        except (TypeError, ValueError):
            return False
        return True

    def _keywords(self, core: Core) -> Core:
        name, value, kind = self.name, self.value, core["type"]
        self._require(self._suits(core))
        if name in _CHANGES:
            return {name: value or core.get(name)}
        late = {LATE: core.get(LATE, [])} if kind in ("str", "url", "multi-host-url") else {}
        if name in _OF_TEXT:
            pattern = getattr(value, "pattern", value) if name == "pattern" else r"^[\x00-\x7f]*$"
            return {LATE: [*late[LATE], pattern]} if value else {}
        if core.get(name) is not None and name != "allow_inf_nan":
            self._require(name != "multiple_of" or value % core[name] == 0)
            value = (max if name in ("min_length", "ge", "gt", "multiple_of") else min)(value, core[name])
        return late | {name: value}

    def _suits(self, core: Core) -> bool:
        name, value, kind = self.name, self.value, core["type"]
        if name in _OF_TEXT:
            return bool(kind == "str")
        if name in _LENGTHS:  # a URL's defaults make it longer
            return kind in _SIZED and not (core.get("default_port") or core.get("default_path"))
        if kind in _CLOCKS:
            return name in _BOUNDS and type(value) is _CLOCKS[kind]
        if kind == "decimal":
            return isinstance(value, int | Decimal) or (name in _BOUNDS and isinstance(value, float))
        if kind not in ("int", "float") or name in ("max_digits", "decimal_places"):
            return False
        # This check of a multiple allows for no rounding.
        return isinstance(value, int | float) and (name != "multiple_of" or float(value * 1024).is_integer())

    def _require(self, holds: bool) -> None:
        if not holds:
            raise UnfitError(f"within {self.name}={self.value}, which Pydantic checks on the finished value")
