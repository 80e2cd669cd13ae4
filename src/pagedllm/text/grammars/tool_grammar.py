"""The grammar of a reply that has to call a tool, in the form that the model was trained on."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pagedllm.text.chat.tools import Offer
from pagedllm.text.forms.calls import BARE, Bracketed, CallForm, Named, Objects, Tagged
from pagedllm.text.forms.form import Form
from pagedllm.text.forms.markers import CALL_ID, NAME
from pagedllm.text.forms.values import target
from pagedllm.text.grammars.grammar import literal, schema_text

_NOTES = {"title", "description", "default", "examples"}
_NULL = {"type": "null"}
_OF_AN_OBJECT = _NOTES | {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}


def forced_form(form: Form, offer: Offer) -> CallForm:
    """Arguments that can be held to their schema only as one JSON object make it a bare call in JSON."""
    calls = form.calls if form.own_calls or not form.keeps_calls else BARE
    fits = isinstance(calls, Objects | Named) or all(map(_lists_its_properties, _parameters(offer).values()))
    return calls if fits else BARE


def call_grammar(form: Form, offer: Offer) -> str:
    calls, schemas = forced_form(form, offer), _parameters(offer)
    writer = _Writer(form, calls)
    bodies = {name: writer.body(name, schema) for name, schema in schemas.items()}

    def choice(glue: str) -> str:
        options = (f"{writer.text(glue.replace(NAME, name))} {body}" for name, body in bodies.items())
        return f"({' | '.join(options)})"

    # A model that was not trained on tools repeats its call until max_tokens.
    several = form.takes_tools if offer.several is None else offer.several
    more = f"{choice(calls.between)}*" if several and calls.between is not None else ""
    return "\n".join([f"start: {choice(calls.head)} {more} {writer.text(calls.tail.rstrip())}", *writer.rules])


def is_written_as_json(schema: Any, root: Mapping[str, Any]) -> bool:
    """Otherwise it is a string, or one of a list of them, which a tagged call writes with no quotation marks."""
    return _plain_strings(_without_null(schema), root) is None


def _parameters(offer: Offer) -> dict[str, dict[str, Any]]:
    functions = offer.forced or [schema["function"] for schema in offer.schemas]
    return {each["name"]: {"type": "object", **(each.get("parameters") or {"properties": {}})} for each in functions}


def _without_null(schema: Any) -> Any:
    """`X`, for a schema that says no more than `X | None`."""
    options = schema.get("anyOf") if isinstance(schema, Mapping) and schema.keys() - _NOTES == {"anyOf"} else None
    if isinstance(options, list) and len(options) == 2 and _NULL in options:
        return options[options[0] == _NULL]
    return schema


def _plain_strings(schema: Any, root: Mapping[str, Any]) -> list[str] | None:
    """The strings that it allows, or an empty list for any string."""
    if isinstance(schema, Mapping) and schema.keys() - _NOTES == {"$ref"}:
        schema = target(schema, root)
    if not isinstance(schema, Mapping) or schema.keys() - _NOTES - {"type", "enum", "const"}:
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum") or []
    strings = all(isinstance(value, str) for value in values) and schema.get("type", values and "string") == "string"
    return list(values) if strings else None


def _lists_its_properties(schema: Mapping[str, Any]) -> bool:
    named = schema.get("properties")
    whole = re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
    plain = isinstance(named, Mapping) and schema.keys() <= _OF_AN_OBJECT and not whole
    return (
        plain
        and set(schema.get("required", ())) <= set(named or ())
        and all(re.fullmatch(r"[\w.-]+", key) for key in named or ())
    )


class _Writer:
    def __init__(self, form: Form, calls: CallForm) -> None:
        self._added, self._calls = form.added, calls
        self.rules: list[str] = []

    def text(self, text: str) -> str:
        """With the tokenizer's own tokens for its markers, and any id."""
        markers = sorted((marker for marker in self._added if marker.strip() and marker in text), key=len, reverse=True)
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, [*markers, CALL_ID]))})", text))
        known = {marker: f"<[{self._added[marker]}]>" for marker in markers} | {CALL_ID: "/[a-zA-Z0-9]{9}/"}
        return " ".join(known.get(part) or literal(part) for part in parts)

    def body(self, name: str, schema: Mapping[str, Any]) -> str:
        calls = self._calls
        if isinstance(calls, Objects):
            opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{calls.key}": '
            return f'{literal(opening)} {self._json(schema)} "}}"'
        if not isinstance(calls, Bracketed | Tagged):
            return self._json(schema)
        separator = self.text(calls.separator) if isinstance(calls, Bracketed) else ""
        # From the last argument back: the rules for those that are left, if none came before and if one did.
        first = later = '""'
        for key in reversed(schema["properties"]):
            pair, skip = self._rule(self._pair(calls, key, schema)), key not in schema.get("required", ())
            first = self._rule(f"{pair} {later}" + f" | {first}" * skip)
            later = self._rule(f"{separator} {pair} {later}" + f" | {later}" * skip)
        return f"{first} {self.text(calls.closing) if isinstance(calls, Bracketed) else ''}"

    def _pair(self, calls: Bracketed | Tagged, key: str, root: Mapping[str, Any]) -> str:
        schema = root["properties"][key]
        if (inner := _without_null(schema)) is not schema and _plain_strings(inner, root) is not None:
            return f"{self._keyed(calls, key, inner, root)} | {self._keyed(calls, key, _NULL, root)}"
        return self._keyed(calls, key, schema, root)

    def _keyed(self, calls: Bracketed | Tagged, key: str, schema: Any, root: Mapping[str, Any]) -> str:
        strings = _plain_strings(schema, root)
        if isinstance(calls, Tagged):
            if strings is None:
                value = self._json(schema, root)
                return (
                    f"{self.text(calls.before_key + key + calls.before_other)} {value} {self.text(calls.after_value)}"
                )
            return f"{self.text(calls.before_key + key + calls.before_string)} {self._raw(strings, calls.after_value)}"
        if strings is not None and len(calls.quote) > 1:
            return f"{self.text(key + calls.assigns + calls.quote)} {self._raw(strings, calls.quote)}"
        return f"{self.text(key + calls.assigns)} {self._json(schema, root)}"

    def _raw(self, strings: list[str], closing: str) -> str:
        """A string as it is, and what closes it."""
        if strings:
            return f"({' | '.join(map(literal, strings))}) {self.text(closing)}"
        if (marker := closing.strip()) in self._added:
            rest = re.escape(marker).replace("/", r"\/")
            self.rules.append(f"TEXT{len(self.rules)}: /(?s:.*)/ & ~/(?s:.*){rest}(?s:.*)/")
            return f"TEXT{len(self.rules) - 1} <[{self._added[marker]}]>"
        return self._rule(f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _json(self, schema: Any, root: Mapping[str, Any] | None = None) -> str:
        shared = {key: value for key, value in (root or {}).items() if key in ("$defs", "definitions")}
        return self._rule(f"%json {schema_text(shared | dict(schema if isinstance(schema, Mapping) else {}))}")

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"rule{len(self.rules)}{options}: {body}")
        return f"rule{len(self.rules) - 1}"
