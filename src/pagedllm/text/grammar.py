"""Holding an answer to a grammar, with llguidance."""

from __future__ import annotations

import functools
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.sampling_params import StructuredOutputsParams
from pagedllm.text.compile_trial import check_cost
from pagedllm.text.deep_stack import on_deep_stack
from pagedllm.text.grammar_limits import check_gbnf, check_grammar
from pagedllm.text.sizes import check_data

if TYPE_CHECKING:
    import llguidance

# Given a free hand with whitespace, a small model can write it until max_tokens.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS = {"verbose_errors": False}  # the parser's state holds the user's text
# JSON Schema's times may have a leap second, which Python's may not.
_NO_LEAP_SECOND = r"^[^:]*:[0-9]{2}:[0-5]"
# llguidance's own test takes quadratic time on blank lines.
_IS_LARK = re.compile(r"^[^\S\n]*+(%llguidance\b|start\s*+:)", re.MULTILINE)

_vocabularies: WeakKeyDictionary[Any, tuple[object, llguidance.LLTokenizer]] = WeakKeyDictionary()
_building = threading.Lock()


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, name: str, start: llguidance.LLMatcher) -> None:
        self._name = name
        self._start = start

    @functools.cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        """Not before it runs: most of a huge batch is waiting."""
        return self._start.deep_copy()

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> bool:
        # A matcher that gave up while it made the mask allows only the end token, and takes it.
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise InvalidRequestError(f"The grammar of {self._name} cannot go on: {self._matcher.get_error()}")
        return self._matcher.is_stopped()


class Grammars:
    """The grammars of one call, each compiled once."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._compiled: dict[str, llguidance.LLMatcher] = {}

    def matcher(self, name: str, grammar: str) -> Matcher:
        if grammar not in self._compiled:
            with reading(name) as subject:
                check_grammar(subject, grammar)
                check_cost(subject, grammar, _library())
            self._compiled[grammar] = on_deep_stack(functools.partial(_compile, self._vocabulary(), grammar))
        if error := self._compiled[grammar].get_error():
            raise InvalidRequestError(f"The schema or grammar of {name} cannot be enforced: {error}")
        return Matcher(name, self._compiled[grammar])

    def _vocabulary(self) -> llguidance.LLTokenizer:
        tokenizer = self._tokenizer
        key = (len(tokenizer), self._vocab_size, self._end_tokens)
        with _building:  # it takes about a second
            if tokenizer not in _vocabularies or _vocabularies[tokenizer][0] != key:
                size = max(len(tokenizer), self._vocab_size)
                try:
                    built = _library().hf.from_tokenizer(tokenizer, size, self._end_tokens or None)
                except ValueError as error:
                    raise InvalidRequestError(f"Grammars cannot be used with this tokenizer: {error}") from error
                _vocabularies[tokenizer] = key, built
            return _vocabularies[tokenizer][1]


@contextmanager
def reading(name: str) -> Iterator[str]:
    """Make any fault in a schema or grammar fail only its prompt. It gives the subject for errors."""
    subject = f"The schema or grammar of {name}"
    try:
        yield subject
    except InvalidRequestError:
        raise
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"{subject} cannot be read: {error}") from error


def structure_grammar(name: str, structure: StructuredOutputsParams) -> str:
    with reading(name) as subject:
        check_data(subject, structure.regex or structure.choice or structure.grammar)
        if structure.regex is not None:
            return f"start: /{_library().regex_to_lark(structure.regex, 'd')}/"  # where \d is only 0 to 9
        if structure.choice is not None:
            # One terminal, since a rule may have only 2,000 alternatives.
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, structure.choice))
        if structure.grammar is not None:
            return str(_library().LLMatcher.grammar_from_lark(_as_lark(subject, structure.grammar)))
        schema = _schema(structure.json)
        check_data(subject, schema)
        return str(_library().LLMatcher.grammar_from_json_schema(schema_text(schema)))


def literal(text: str) -> str:
    """`text` as a string of a Lark grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def schema_text(schema: Mapping[str, Any]) -> str:
    """`schema` as llguidance takes it."""
    # The parts of an allOf each name only some of the properties.
    closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return json.dumps({"x-guidance": _LAYOUT, **closed})


def describe_schema(schema: Mapping[str, Any]) -> str:
    """An instruction for the prompt. A grammar enforces a schema, but shows the model nothing of it."""
    check_data("The schema", schema)
    return f"Answer with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def _as_lark(subject: str, grammar: str) -> str:
    if _IS_LARK.search(grammar):
        return grammar
    check_gbnf(subject, grammar)
    convert = _library().gbnf_to_lark.gbnf_to_lark
    try:
        return str(convert(grammar))
    except Exception as error:  # it raises the bare class
        raise ValueError(f"it has no start rule, and is not GBNF: {error}") from error


def _compile(vocabulary: llguidance.LLTokenizer, grammar: str) -> Any:
    compiled = _library().LLMatcher(vocabulary, grammar, log_level=0, limits=_library().LLParserLimits(**_LIMITS))
    compiled.compute_bitmask()  # some faults show only here
    return compiled


def _library() -> Any:
    """Imported at first use, since all else runs from a checkout on a machine that lacks it."""
    try:
        import llguidance.hf
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            "Structured outputs and forced tool calls need llguidance: pip install llguidance"
        ) from error
    return llguidance


def _schema(given: Any) -> Mapping[str, Any]:
    if given is None:
        return {"type": "object"}
    if hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except RuntimeError as error:  # Pydantic's, for a field that JSON cannot hold
            raise ValueError(error) from error
    schema = json.loads(given) if isinstance(given, str) else given
    if not isinstance(schema, Mapping):
        raise ValueError("a JSON schema must be an object")
    return dict(schema)


def _closed(schema: Any) -> Any:
    """Allow no properties but the named ones, where the schema is silent: models invent them without end."""
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    if schema.get("format") in ("date-time", "time"):
        closed.setdefault("pattern", _NO_LEAP_SECOND)
    combines = bool(schema.keys() & {"anyOf", "oneOf", "$ref"})
    if combines and "properties" in schema:
        return closed
    for keyword in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        closed[keyword] = _closed(schema[keyword])
    for keyword in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[keyword], Mapping):
            closed[keyword] = {name: _closed(part) for name, part in schema[keyword].items()}
    named = schema.get("properties")
    if isinstance(named, Mapping) and "minProperties" not in schema and set(schema.get("required", ())) <= set(named):
        closed.setdefault("additionalProperties", False)
    return closed
