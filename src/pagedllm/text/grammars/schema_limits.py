"""Refusing a JSON schema that would overflow llguidance's stack, or that it would compile without end."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from pagedllm.text.grammars.references import check_chains, check_expansion
from pagedllm.text.sizes import LONGEST_GRAMMAR, check_count, check_data

_NAMED = {"properties", "patternProperties"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_NESTING = {*_NAMED, "allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions"}
_ROOT = "https://schema.invalid/"  # only a base for relative names: nothing is fetched


def check_schema(subject: str, schema: Any, inlined: bool = False) -> bool:
    """Return whether `schema` is recursive. With `inlined`, it is for code that expands every reference."""
    check_data(subject, schema)
    links = Links(schema)
    uses: dict[int, set[int]] = {id(schema): set()}
    copies: dict[int, Counter[int]] = {}
    lengths = Counter[int]()
    definitions, read = [schema], 0
    for definition in definitions:  # it grows as they are found
        key = id(definition)
        copies[key] = Counter()
        for part, merged in _parts(definition, inlined):
            lengths[key] += _own_length(part)
            if (target := links.target(part)) is not None:
                if id(target) not in uses:
                    uses[id(target)] = set()
                    definitions.append(target)
                uses[key].add(id(target))
                if merged:
                    copies[key][id(target)] += 1
        read += lengths[key]  # a pointer may lead into a definition, so they can overlap
        check_count(subject, read, "or more characters once its references are expanded", LONGEST_GRAMMAR)
    recursive = check_chains(subject, uses)
    check_expansion(subject, lengths, copies)
    return recursive


def _parts(schema: Any, merged: bool) -> Iterator[tuple[Mapping[str, Any], bool]]:
    """The schemas written within `schema`, and whether a reference in each is expanded."""
    rest = [(schema, merged)]
    while rest:
        part, merged = rest.pop()
        if isinstance(part, Mapping):
            merged = merged or _merges(part)
            yield part, merged
            rest += [(child, merged) for child in _children(part)]


def _own_length(schema: Mapping[str, Any]) -> int:
    """About the characters of `schema`, without its notes and the schemas within it."""
    length = 0
    for keyword in schema.keys() - _NOTES:
        value = schema[keyword]
        length += len(str(keyword))
        if keyword in _NESTING and isinstance(value, Mapping | list | tuple):
            length += len(str(list(value))) if keyword in _NAMED else len(value)
        else:
            length += len(str(value))
    return length


def _merges(schema: Mapping[str, Any]) -> bool:
    """llguidance shares a definition among its uses, unless it has to merge it with other keywords."""
    keywords = schema.keys() - _NOTES
    several = isinstance(parts := schema.get("allOf"), list | tuple) and len(parts) > 1
    return several or (len(keywords) > 1 and bool(keywords & _COMBINING))


def _children(schema: Mapping[str, Any]) -> Iterator[Any]:
    for keyword in schema.keys() & _NESTING:
        value = schema[keyword]
        if keyword in _NAMED and isinstance(value, Mapping):
            yield from value.values()
        else:
            yield from value if isinstance(value, list | tuple) else [value]


class Links:
    """Where each `$ref` leads: by a JSON pointer, an `$id` or an `$anchor`."""

    def __init__(self, root: Any) -> None:
        self._named: dict[tuple[str, str], Any] = {(_ROOT, ""): root}
        self._bases: dict[int, str] = {}
        old = isinstance(root, Mapping) and "draft-04" in str(root.get("$schema"))
        rest = [(root, _ROOT)]
        while rest:
            part, base = rest.pop()
            if isinstance(part, Mapping):
                if isinstance(name := part.get("id" if old else "$id"), str):
                    base, anchor = _address(base, name)
                    self._named.setdefault((base, anchor), part)
                for label in (part.get("$anchor"), part.get("$dynamicAnchor")):
                    if isinstance(label, str):
                        self._named.setdefault((base, label), part)
                self._bases[id(part)] = base
                rest += [(child, base) for child in part.values()]
            elif isinstance(part, list | tuple):
                rest += [(child, base) for child in part]

    def target(self, schema: Mapping[str, Any]) -> Any:
        """`None` also for a broken reference, which llguidance will name."""
        if isinstance(reference := schema.get("$ref"), str):
            base, fragment = _address(self._bases[id(schema)], reference)
            if not fragment.startswith("/"):
                return self._named.get((base, fragment))
            with suppress(LookupError, TypeError, ValueError):
                found = self._named[base, ""]
                for step in fragment.split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    found = found[key if isinstance(found, Mapping) else int(key)]
                return found
        return None


def _address(base: str, name: str) -> tuple[str, str]:
    path, _, fragment = name.partition("#")
    with suppress(ValueError):
        base = urljoin(base, path)
    return base, unquote(fragment)
