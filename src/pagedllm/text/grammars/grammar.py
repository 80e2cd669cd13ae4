"""Holding an answer to a grammar, with llguidance."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.sampling_params import StructuredOutputsParams
from pagedllm.text.grammars.compile_trial import check_cost
from pagedllm.text.grammars.deep_stack import on_deep_stack
from pagedllm.text.grammars.grammar_limits import check_gbnf, check_grammar
from pagedllm.text.grammars.vocabulary import vocabulary_of
from pagedllm.text.schemas.classes import class_schema
from pagedllm.text.schemas.tightening import tightened
from pagedllm.text.sizes import check_data

if TYPE_CHECKING:
    import llguidance

# Given a free hand with whitespace, a small model can write it until max_tokens.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS = {"verbose_errors": False}  # the parser's state holds the user's text
# llguidance's own test takes quadratic time on blank lines.
_IS_LARK = re.compile(r"^[^\S\n]*+(%llguidance\b|[?!]?start\s*+:)", re.MULTILINE)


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

    def starter(self, name: str, grammar: str) -> Callable[[], Matcher]:
        if grammar not in self._compiled:
            with reading(name) as subject:
                check_grammar(subject, grammar)
                check_cost(subject, grammar, _library())
            self._compiled[grammar] = self._compile(grammar)
        if error := self._compiled[grammar].get_error():
            raise InvalidRequestError(f"The schema or grammar of {name} cannot be enforced: {error}")
        return functools.partial(Matcher, name, self._compiled[grammar])

    def _compile(self, grammar: str) -> Any:
        vocabulary = vocabulary_of(_library(), self._tokenizer, self._vocab_size, self._end_tokens)
        if vocabulary.spelled_in(grammar):
            compiled = on_deep_stack(functools.partial(_compile, vocabulary.tokens(added_as_text=True), grammar))
            if not compiled.is_error():  # as it is where Lark names the token, without quotes
                return compiled
        return on_deep_stack(functools.partial(_compile, vocabulary.tokens(added_as_text=False), grammar))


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
    return json.dumps({"x-guidance": _LAYOUT, **tightened(schema)})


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
    if not isinstance(given, Mapping | str):
        try:
            return class_schema(given)
        except InvalidRequestError as error:
            raise ValueError(error) from error  # so that the error names the prompt
    schema = json.loads(given) if isinstance(given, str) else given
    if not isinstance(schema, Mapping):
        raise ValueError("a JSON schema must be an object")
    return dict(schema)
