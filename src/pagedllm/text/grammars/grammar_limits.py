"""Refusing a grammar that would overflow llguidance's stack, or that it would compile without end."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pagedllm.text.grammars.references import check_chains
from pagedllm.text.grammars.schema_limits import check_schema
from pagedllm.text.sizes import LONGEST_GRAMMAR, check_count

_MOST_RULES = 5_000

# The closing marks are optional, so that an unclosed string is not scanned again from each quote in it.
_STRING = r'"(?:\\.|[^"\\])*+"?'
_LARK = re.compile(
    r"(?P<comment>(?:#|//).*)|(?P<json>%(?:json|regex|llguidance)\s*+)"
    r"|(?:^|%lark\s*+\{)[ \t]*+[?!]?(?P<rule>[\w-]++)|(?P<name>[\w-]++)"
    rf"|(?P<text>{_STRING}|/(?:\\.|[^/\\])*+/?)",
    re.MULTILINE,
)
_GBNF = re.compile(
    r"(?P<comment>#.*)|(?P<rule>[\w-]++)[ \t]*+::=|(?P<name>[\w-]++)"
    rf"|(?P<text>{_STRING}|\[(?:\\.|[^\]\\])*+\]?|\.)"
)


def check_grammar(subject: str, grammar: str) -> None:
    """`grammar` is as llguidance takes it: Lark, or JSON that lists schemas and Lark grammars."""
    check_count(subject, len(grammar), "characters", LONGEST_GRAMMAR)
    parts = json.loads(grammar)["grammars"] if grammar.lstrip().startswith("{") else [{"lark_grammar": grammar}]
    for part in parts:
        if "json_schema" in part:
            check_schema(subject, part["json_schema"])
        else:
            _check_rules(subject, part["lark_grammar"], _LARK)


def check_gbnf(subject: str, grammar: str) -> None:
    """For use before the conversion to Lark, which passes over all the rules for each link of a chain."""
    _check_rules(subject, grammar, _GBNF)


def _check_rules(subject: str, text: str, notation: re.Pattern[str]) -> None:
    uses: defaultdict[str, set[str]] = defaultdict(set)
    rule, rules = "", 0
    for kind, value in _tokens(text, notation):
        if kind == "rule":
            rule, rules = value, rules + 1
            check_count(subject, rules, "or more rules", _MOST_RULES)
        elif kind == "name":
            uses[rule].add(value)
        elif kind == "json":
            check_schema(subject, value)
    check_chains(subject, uses)


def _tokens(text: str, notation: re.Pattern[str]) -> Iterator[tuple[str | None, Any]]:
    place, decoder = 0, json.JSONDecoder()
    while found := notation.search(text, place):
        kind, place = found.lastgroup, found.end()
        if kind == "json":
            value, place = decoder.raw_decode(text, place)
            yield kind, value
        elif kind != "comment":
            yield kind, found[kind or 0]
