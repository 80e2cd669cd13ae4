import json
import re
from dataclasses import replace
from typing import Literal

import pytest
import torch

import tiny
import walks
from pagedllm import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagedllm.text.grammars.grammar import Grammars, structure_grammar

llguidance, pydantic = pytest.importorskip("llguidance"), pytest.importorskip("pydantic")
BaseModel, Field = pydantic.BaseModel, pydantic.Field


class Pet(BaseModel):
    name: str = Field(max_length=6)
    kind: Literal["cat", "狗"]
    legs: int = Field(ge=0, le=8)


class Home(BaseModel):
    pets: list[Pet] = Field(min_length=1, max_length=2)
    rented: bool | None = None


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(eos_token_id=tiny.EOS), tiny.tokenizer())


def held_to(max_tokens=400, **structure):
    return SamplingParams(max_tokens=max_tokens, seed=0, structured_outputs=StructuredOutputsParams(**structure))


def answers(llm, params, n=6):
    return llm.generate("Hello", replace(params, n=n))[0].outputs


@pytest.mark.parametrize("schema", [Home, Home.model_json_schema(), json.dumps(Home.model_json_schema())])
def test_a_random_model_is_held_to_a_schema(llm, schema):
    found = answers(llm, held_to(json=schema))
    assert {answer.finish_reason for answer in found} == {"stop"}
    assert len({Home.model_validate_json(answer.text, extra="forbid").model_dump_json() for answer in found}) > 1


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"^\d{3}-[a-f]{2}/是$"}, r"[0-9]{3}-[a-f]{2}/是"),
        ({"choice": ["yes", 'a "b" \\ {c}', "否😀", "a|b"]}, r'yes|a "b" \\ \{c\}|否😀|a\|b'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "n=" [0-9] [0-9]'}, r"n=[0-9]{2}"),
    ],
)
def test_the_other_forms(llm, structure, pattern):
    texts = {answer.text for answer in answers(llm, held_to(**structure), 24)}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_pydantic_class_or_a_dict_stands_for_the_params():
    assert SamplingParams(structured_outputs=Pet).structured_outputs == StructuredOutputsParams(json=Pet)
    assert SamplingParams(structured_outputs={"regex": "a"}).structured_outputs == StructuredOutputsParams(regex="a")


def test_greedy_tokens_are_stocks_under_the_same_mask():
    model, tokenizer = tiny.model(eos_token_id=tiny.EOS), tiny.tokenizer()
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    (prompt,) = tiny.prompts(20)
    expected = tiny.solo(model, prompt, 12, prefix_allowed_tokens_fn=lambda *_: digits)

    params = replace(held_to(regex="[0-9]{12}"), temperature=0)
    (answer,) = LLM(model, tokenizer).generate({"prompt_token_ids": prompt}, params)[0].outputs

    assert (answer.token_ids, answer.finish_reason) == (expected, "stop")


def test_held_and_free_requests_share_steps_and_preemption_changes_neither():
    model, rows = tiny.model(), tiny.prompts(30, 30, 30)
    params = [held_to(json=Pet), tiny.greedy(60), held_to(regex="[a-z]{60}")]
    with LLM(model, tiny.tokenizer()) as roomy:
        alone = [roomy.generate({"prompt_token_ids": r}, p)[0].outputs[0] for r, p in zip(rows, params, strict=True)]
    tight = LLM(tiny.model(), tiny.tokenizer(), kv_cache_memory_bytes=10 * tiny.PAGE_BYTES)

    together = tight.generate(tiny.as_prompts(rows), [replace(p, max_tokens=min(p.max_tokens, 120)) for p in params])

    assert [output.outputs[0] for output in together] == alone
    assert alone[1].token_ids == tiny.solo(model, rows[1], 60)
    assert tight.stats().peak_running == 3
    assert tight.stats().preemptions > 0


def test_a_model_with_more_logits_than_the_tokenizer_has_tokens():
    llm = LLM(tiny.model(vocab_size=301), tiny.tokenizer())
    assert all(max(answer.token_ids) < tiny.VOCAB for answer in answers(llm, held_to(regex="(?s).{20}")))


def test_truncation_shows_and_a_stream_agrees(llm):
    assert answers(llm, held_to(5, json=Home))[0].finish_reason == "length"
    whole = llm.generate("Hello", held_to(json=Home))[0].outputs[0].text
    assert "".join(delta.outputs[0].text for delta in llm.stream("Hello", held_to(json=Home))) == whole


def test_a_schema_that_is_open_on_purpose_or_in_parts_is_still_met(llm):
    number = {"type": "integer", "minimum": 0, "maximum": 9}
    parts = [{"type": "object", "properties": {key: number}, "required": [key]} for key in "ab"]
    unnamed = {"type": "object", "properties": {"a": number}, "required": ["a", "b"]}
    for schema in ({"allOf": parts}, unnamed):
        assert re.match(r'\{"a": \d, "b": ', answers(llm, held_to(20, json=schema), 1)[0].text)


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"json": {"type": "nonsense"}}, "nonsense"),
        ({"json": "{not json"}, "cannot be read"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"regex": "(unclosed"}, "unclosed"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_schema_fails_only_its_own_request(llm, structure, cause):
    params = [held_to(regex="ab"), held_to(**structure), held_to(regex="cd")]
    first, bad, last = llm.generate(["Hello"] * 3, params, return_exceptions=True)
    assert (first.outputs[0].text, last.outputs[0].text) == ("ab", "cd")
    assert isinstance(bad, InvalidRequestError)
    assert "prompt 1" in str(bad)
    assert cause in str(bad)


@pytest.mark.parametrize("given", [{}, {"regex": "a", "json_object": True}, {"choice": "ab"}, {"type": "object"}, 3])
def test_bad_settings_are_refused(given):
    with pytest.raises(InvalidRequestError, match=r"structured_outputs|choice"):
        SamplingParams(structured_outputs=given)


@pytest.mark.slow
def test_a_hundred_sampled_answers_of_a_real_model_validate():
    class Person(BaseModel):
        name: str = Field(max_length=30)
        age: int = Field(ge=0, le=120)
        mood: Literal["happy", "sad"]

    llm = LLM(tiny.SMOL, dtype=torch.float32)
    params = SamplingParams(n=100, temperature=1, max_tokens=200, seed=0, structured_outputs=Person)
    (output,) = llm.chat([{"role": "user", "content": "Invent a person, in JSON."}], params)

    assert [answer.finish_reason for answer in output.outputs] == ["stop"] * 100
    assert len({Person.model_validate_json(answer.text).name for answer in output.outputs}) > 20


@pytest.mark.parametrize(("kind", "day"), [("time", ""), ("date-time", "2024-06-30T")])
def test_a_time_has_no_leap_second(kind, day):
    tokenizer = tiny.tokenizer()
    grammar = structure_grammar("it", StructuredOutputsParams(json={"type": "string", "format": kind}))
    grammars = Grammars(tokenizer, len(tokenizer), frozenset({tiny.EOS}))

    def write(text):
        matcher = grammars.starter("it", grammar)()
        return [matcher.advance(token) for token in tokenizer.encode(text, add_special_tokens=False)][-1]

    assert write(f'"{day}23:59:59.5+01:00"')
    with pytest.raises(InvalidRequestError, match="cannot go on"):
        write(f'"{day}23:59:60Z"')


@pytest.mark.parametrize("choice", [[f"label {number}" for number in range(5000)], ["", "a", "ab"]])
def test_choices_may_be_many_or_begin_one_another(llm, choice):
    found = answers(llm, replace(held_to(choice=choice), temperature=100), n=24)
    assert {answer.finish_reason for answer in found} == {"stop"}
    texts = {answer.text for answer in found}
    assert texts <= set(choice)
    assert len(texts) >= 3


def test_a_grammar_that_proves_too_complex_does_not_pass_for_complete(llm, monkeypatch):
    monkeypatch.setattr("pagedllm.text.grammars.grammar._LIMITS", {"step_lexer_fuel": 500})
    params = held_to(json={"enum": [f"{number * 7919 % 10007} x" for number in range(3000)]})
    with pytest.raises(InvalidRequestError, match="cannot go on"):
        answers(llm, params, n=1)


@pytest.fixture(scope="module")
def marked():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    "structure",
    [
        {"regex": "<think>[a-z]{2}</think>yes"},
        {"choice": ["<think>ab</think>yes", "no"]},
        {"grammar": 'root ::= "<think>" [a-z]+ "</think>yes"'},
        {"grammar": '?start: "<think>" /[a-z]+/ "</think>yes"'},
        {"grammar": 'start: <think> /[a-z]+/ </think> "yes"'},
        {"grammar": f'start: <[{tiny.VOCAB}]> /[a-z]+/ <[{tiny.VOCAB + 1}]> "yes"'},
    ],
)
def test_an_added_token_may_be_spelled_or_named(marked, structure):
    assert walks.can_write("<think>ab</think>yes", marked, **structure)
    assert not walks.can_write("<think>ab<think>yes", marked, **structure)


def test_a_special_token_is_spelled_in_pieces_so_that_its_text_is_kept(marked):
    matcher, tokens = walks.starter(marked, choice=["a<|turn|>b"])(), []
    while not tokens or not matcher.advance(tokens[-1]):
        tokens.append(int(walks.allowed(matcher)[0]))
    assert marked.decode(tokens, skip_special_tokens=True) == "a<|turn|>b"


def test_an_added_token_stays_out_of_a_string_that_does_not_spell_it(marked):
    assert walks.can_write('"think"', marked, json={"type": "string"})
    assert not walks.can_write('"</think>"', marked, json={"type": "string"})


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
def test_a_tool_in_mcps_or_anthropics_shape_keeps_its_arguments(key):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    llm = LLM(tiny.model(max_position_embeddings=2048, eos_token_id=tiny.EOS), tiny.tokenizer())
    ask, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=100)
    (output,) = llm.chat(ask, params, tools=[{"name": "f", key: schema}], tool_choice="f")
    assert [call.arguments for call in output.outputs[0].tool_calls] == [{"n": 7}]
