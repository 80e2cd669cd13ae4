"""Without their limits, most of these inputs kill the process or never end."""

import asyncio
import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams
from pagedllm.text.grammars import compile_trial
from pagedllm.text.grammars.references import check_chains

pytest.importorskip("llguidance")

HELLO = [{"role": "user", "content": "Hi"}]
NAMES_ONLY = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}<tool_call>{{ messages[0].content }}"
CHAIN, EXPANDED, DEEP = "in a chain, but may have 500", "expanded, but may have 4,000,000", "more than 120 levels"


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(eos_token_id=tiny.EOS, max_position_embeddings=2048), tiny.tokenizer())


def ref(number):
    return {"$ref": f"#/$defs/d{number}"}


def holding(*parts):
    return {"type": "object", "properties": dict(zip("ab", parts, strict=False))}


def chain(links, link=holding, end=None):
    definitions = {f"d{n}": link(ref(n + 1)) for n in range(links)}
    return {"$defs": definitions | {f"d{links}": end or {"type": "null"}}, **ref(0)}


def named_chain(name, reference):
    definitions = {f"d{n}": name(n) | holding({"$ref": reference(n + 1)}) for n in range(600)}
    return {"$defs": definitions, "$ref": reference(0)}


def rules(first, rule, links=600):
    return {"grammar": "\n".join([first, *(rule.format(n, n + 1) for n in range(links))])}


def nested(levels, wrap):
    return reduce(lambda inner, _: wrap(inner), range(levels), {})


def twice_merged(part):
    return holding(part | {"type": "object"}, part | {"type": "object"})


def containing_itself():
    schema = holding()
    schema["properties"]["a"] = schema
    return schema


def tool(schema, name="f"):
    return {"name": name, "parameters": schema}


TOO_LARGE = {
    "properties": ({"json": chain(1000)}, CHAIN),
    "text": ({"json": json.dumps(chain(600))}, CHAIN),
    "anyOf": ({"json": chain(600, lambda part: {"anyOf": [{"type": "null"}, part]})}, CHAIN),
    "allOf": ({"json": chain(600, lambda part: {"allOf": [part]})}, CHAIN),
    "items": ({"json": chain(600, lambda part: {"items": part})}, CHAIN),
    "cycle": ({"json": chain(600, end=holding(ref(0)))}, CHAIN),
    "pointer": ({"json": {"a/ b": [{"$ref": f"#/a~1%20b/{n + 1}"} for n in range(600)], "$ref": "#/a~1%20b/0"}}, CHAIN),
    "anchor": ({"json": named_chain(lambda n: {"$anchor": f"a{n}"}, lambda n: f"#a{n}")}, CHAIN),
    "id": ({"json": named_chain(lambda n: {"$id": f"/x/{n}"}, lambda n: f"../x/{n}")}, CHAIN),
    "doubling": ({"json": chain(30, twice_merged)}, EXPANDED),
    "doubling in a cycle": ({"json": chain(30, twice_merged, holding(ref(0)))}, EXPANDED),
    "doubling a long text": ({"json": chain(8, twice_merged, holding({"const": "a" * 100_000}))}, EXPANDED),
    "deep": ({"json": nested(2000, holding)}, DEEP),
    "deep text": ({"json": "[" * 100_000}, "cannot be read"),
    "itself": ({"json": containing_itself()}, DEEP),
    "shared": ({"json": nested(50, lambda part: holding(part, part))}, "may have 4,000,000"),
    "shared lists": ({"json": {"const": nested(50, lambda part: [part, part])}}, "may have 1,000,000"),
    "shared text": ({"choice": ["a" * 10**6] * 10**5}, "may have 4,000,000"),
    "rules": (rules("start: r0", 'r{}: "#" /"/ // a: b\n  | r{}'), CHAIN),
    "terminals": (rules("start: T0", 'T{}: "a" T{}'), CHAIN),
    "gbnf": (rules("root ::= r-0", 'r-{} ::= ["#] r-{}'), CHAIN),
    "many rules": (rules("root ::= r0", 'r{} ::= "{}"', 5000), "rules, but may have 5,000"),
    "json in lark": ({"grammar": f"start: %json {json.dumps(chain(600))}"}, CHAIN),
    "parentheses": ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "too deeply nested"),
    "gbnf parentheses": ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "recursion"),
    "alternatives multiply": (
        {"json": nested(50, lambda part: {"anyOf": [{"type": "object"}] * 3, "additionalProperties": part})},
        "to compile",
    ),
    "intersections": ({"grammar": "start: A\nA: " + " & ".join(f"/.*a{n}.*/" for n in range(100))}, "to compile"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_grammar_past_a_limit_fails_only_its_own_prompt(llm, monkeypatch, case):
    monkeypatch.setattr(compile_trial, "_SECONDS", 1)
    structure, cause = TOO_LARGE[case]
    params = [SamplingParams(structured_outputs=each) for each in ({"regex": "ab"}, structure)]

    good, bad = llm.generate(["a", "b"], params, return_exceptions=True)

    assert good.outputs[0].text == "ab"
    assert isinstance(bad, InvalidRequestError)
    assert "prompt 1" in str(bad)
    assert cause in str(bad)


EXPRESSION = {"anyOf": [{"type": "null"}, *map(ref, range(40))]}
WITHIN = {
    "chain": {"json": chain(490)},
    "shared definitions": {"json": chain(40, lambda part: holding(part | {"description": "It."}, part))},
    "each refers to all": {"json": {"$defs": {f"d{n}": holding(EXPRESSION) for n in range(40)}, **ref(0)}},
    "enum": {"json": {"enum": [f"value {n}" for n in range(20_000)]}},
    "optional properties": {"json": {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(400)}}},
    "counts": {"json": {"type": "array", "minItems": 10**9, "items": {"type": "string", "maxLength": 10**9}}},
    "many rules": rules("start: r0 | r1", 'r{}: "r{}" start?', 3000),
    "blank lines": {"grammar": "\n" * 200_000 + 'root ::= "a"'},
}


@pytest.mark.parametrize("case", WITHIN)
def test_a_large_grammar_within_the_limits_runs(llm, case):
    assert llm.generate("a", SamplingParams(seed=0, structured_outputs=WITHIN[case]))[0].outputs[0].text


def calling(arguments, times=1):
    return [*HELLO, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}] * times}]


CHATS = {
    "messages": (HELLO * 10_001, {}, "10,001 messages, but may have 10,000"),
    "shared text": ([{"role": "user", "content": "a" * 10**5}] * 2000, {}, "may have 100,000,000"),
    "calls": (calling({}, 10_001), {}, "10,001 tool calls, but may have 10,000"),
    "arguments": (calling(containing_itself()), {}, DEEP),
    "arguments as text": (calling("[" * 200 + "]" * 200), {}, DEEP),
    "arguments that cannot be parsed": (calling("[" * 100_000), {}, "cannot be read"),
    "template's arguments": (HELLO, {"chat_template_kwargs": {"documents": containing_itself()}}, DEEP),
    "tools": (HELLO, {"tools": [tool({}, f"f{n}") for n in range(2001)]}, "2,001 tools, but may have 2,000"),
    "shown tool": (HELLO, {"tools": [tool(containing_itself())]}, DEEP),
    "forced tool": (
        HELLO,
        {"tools": [tool(chain(600))], "tool_choice": "f", "chat_template_kwargs": {"chat_template": NAMES_ONLY}},
        CHAIN,
    ),
}


@pytest.mark.parametrize("case", CHATS)
def test_a_conversation_past_a_limit_is_refused(llm, case):
    messages, arguments, cause = CHATS[case]
    (error,) = asyncio.run(llm.achat(messages, return_exceptions=True, **arguments))
    assert isinstance(error, InvalidRequestError)
    assert cause in str(error)


def test_a_chain_is_measured_from_its_start_in_whatever_order_it_is_read():
    backwards = {n: [n + 1] for n in reversed(range(501))}
    with pytest.raises(InvalidRequestError, match=CHAIN):
        check_chains("It", backwards)
    del backwards[0]
    assert not check_chains("It", backwards)
    assert check_chains("It", backwards | {400: [401, 7]})


@pytest.mark.slow
def test_a_caller_with_a_small_stack_compiles_the_longest_chain():
    program = """
import json, sys, threading, tiny
from concurrent.futures import ThreadPoolExecutor
from pagedllm import LLM, SamplingParams
params = SamplingParams(structured_outputs={"json": json.load(sys.stdin)})
threading.stack_size(512 << 10)
llm = LLM(tiny.model(), tiny.tokenizer())
assert ThreadPoolExecutor().submit(llm.generate, "a", params).result()[0].outputs[0].text.startswith("{")
"""
    folder, schema = Path(tiny.__file__).parent, json.dumps(chain(490))
    assert subprocess.run([sys.executable, "-c", program], input=schema, text=True, cwd=folder).returncode == 0
