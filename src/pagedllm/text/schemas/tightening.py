"""Rewriting a JSON schema so that llguidance allows all that it means, and nothing that would fail validation."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pagedllm.text.grammars.schema_limits import Links
from pagedllm.text.schemas.formats import ANY_TEXT, PATTERNS, bounds_pattern
from pagedllm.text.schemas.number_bounds import round_bounds
from pagedllm.text.schemas.ranges import either, escape

Schema = dict[str, Any]

# Says what no grammar can enforce. It is refused only here, since a tool that is merely offered may have it.
UNENFORCED = "x-unenforced"

_NOTES = {"title", "description", "default", "examples"}
_ROOT_KEYWORDS = {"$defs", "definitions", "$schema", "$id", "$anchor", "x-guidance"}


def tightened(given: Mapping[str, Any]) -> Schema:
    text = json.dumps(given)
    root: Schema = json.loads(text)
    if '"allOf"' not in text:  # its parts each name only some of the properties
        _close(root)
    links, parts = Links(root), list(_parts(root, "the answer"))
    tagged: set[tuple[int, str]] = set()
    for name, part in parts:
        if UNENFORCED in part:
            raise ValueError(f"no grammar can ensure that {name} is {part[UNENFORCED]}. Use another type.")
        _require_tag(part, links, tagged)
        _name_keys(part, links)
    for _, part in parts:
        _spell_format(part)
        round_bounds(part)
        _allow_null(part)
    return root


def add_pattern(schema: Schema, pattern: str) -> None:
    if "pattern" in schema:
        schema["allOf"] = [*schema.get("allOf", ()), {"pattern": pattern}]
    else:
        schema["pattern"] = pattern


def _parts(schema: Any, name: str) -> Iterator[tuple[str, Schema]]:
    """Each schema within `schema`, and what to call it in an error."""
    if isinstance(schema, list):
        for part in schema:
            yield from _parts(part, name)
    elif isinstance(schema, dict):
        yield name, schema
        for keyword in "items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties", "propertyNames":
            yield from _parts(schema.get(keyword), name)
        for keyword in "properties", "patternProperties", "$defs", "definitions":
            if isinstance(named := schema.get(keyword), dict):
                for key, part in named.items():
                    yield from _parts(part, name if keyword == "patternProperties" else repr(key))


def _close(schema: Any) -> None:
    """Allow no properties but the named ones, where the schema is silent: models invent them without end."""
    if isinstance(schema, list):
        for part in schema:
            _close(part)
    if not isinstance(schema, dict) or ("properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}):
        return
    for keyword in "items", "prefixItems", "anyOf", "oneOf", "additionalProperties":
        _close(schema.get(keyword))
    for keyword in "properties", "patternProperties", "$defs", "definitions":
        if isinstance(schema.get(keyword), dict):
            _close(list(schema[keyword].values()))
    named = schema.get("properties", {} if "patternProperties" in schema else None)
    if isinstance(named, dict) and "minProperties" not in schema and set(schema.get("required", ())) <= set(named):
        schema.setdefault("additionalProperties", False)


def _require_tag(union: Schema, links: Links, done: set[tuple[int, str]]) -> None:
    """A validator picks a member of a tagged union by its tag, so the tag must be written even if it has a default."""
    discriminator = union.pop("discriminator", None)  # beside it, llguidance would refuse a recursive member
    if not isinstance(discriminator, dict) or not isinstance(tag := discriminator.get("propertyName"), str):
        return
    if "oneOf" in union and "anyOf" not in union:
        union["anyOf"] = union.pop("oneOf")  # llguidance cannot always prove that the members differ
    rest = list(union.get("anyOf", ()))
    while rest:
        member = rest.pop()
        if isinstance(member, dict) and (id(member), tag) not in done:
            done.add((id(member), tag))
            rest += [links.target(member), *member.get("anyOf", ()), *member.get("oneOf", ())]
            if tag in member.get("properties", ()) and tag not in member.get("required", ()):
                member["required"] = [*member.get("required", ()), tag]


def _name_keys(schema: Schema, links: Links) -> None:
    """llguidance has no `propertyNames`, but one condition on the keys can be a pattern."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or schema.get("properties") or "patternProperties" in schema:
        return
    if names.keys() - _NOTES == {"$ref"} and isinstance(target := links.target(names), dict):
        names = target
    if (pattern := _key_pattern({key: names[key] for key in names.keys() - _NOTES - {"type"}})) is not None:
        del schema["propertyNames"]
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False


def _key_pattern(names: Schema) -> Any:
    if names.keys() == {"pattern"}:
        return names["pattern"]
    if names.keys() in ({"enum"}, {"const"}):
        keys = names["enum"] if "enum" in names else [names["const"]]
        return f"^{either(escape(key if isinstance(key, str) else json.dumps(key)) for key in keys)}$"
    if names.keys() == {"format"} and names["format"] in PATTERNS:
        return f"^{PATTERNS[names['format']]}$"
    if names.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _spell_format(schema: Schema) -> None:
    kind = schema.get("format")
    if kind in ANY_TEXT:
        del schema["format"]
    elif isinstance(kind, str) and kind in PATTERNS:
        for pattern in filter(None, (PATTERNS[kind], bounds_pattern(schema))):
            add_pattern(schema, f"^{pattern}$")
        del schema["format"]


def _allow_null(schema: Schema) -> None:
    """OpenAPI's `nullable`."""
    if schema.get("nullable") is not True:
        return
    del schema["nullable"]
    if schema.keys() & {"enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        inner = {keyword: schema.pop(keyword) for keyword in list(schema) if keyword not in _ROOT_KEYWORDS}
        schema["anyOf"] = [inner, {"type": "null"}]
    elif "type" in schema:
        schema["type"] = [*(schema["type"] if isinstance(schema["type"], list) else [schema["type"]]), "null"]
