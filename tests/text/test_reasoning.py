import json

import pytest

import dictation
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams

ASK = [{"role": "user", "content": "Well?"}]
TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
)
OPENINGS = {
    "chooses": "",
    "always": "<think>",
    "switch": "{{ '<think></think>' if enable_thinking is false else '<think>' }}",
}
SCHEMA = {"type": "object", "properties": {"n": {"enum": [3, 4]}}, "required": ["n"]}
CALL = '<tool_call>{"name": "go", "arguments": {"to": "%s"}}</tool_call>'


def make_llm(kind, special=False):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TURNS.replace("OPENING", OPENINGS[kind])
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    return LLM(tiny.model(vocab_size=len(tokenizer), eos_token_id=tiny.EOS, max_position_embeddings=2048), tokenizer)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("kind", "written", "reasoning", "content"),
    [
        ("chooses", "<think>\nHm 好.\n</think>\n\nYes.", "Hm 好.", "Yes."),
        ("chooses", "Yes.", "", "Yes."),
        ("chooses", "<think>Never ends", "Never ends", ""),
        ("always", "Hm.</think>Yes.", "Hm.", "Yes."),
    ],
)
def test_reasoning_is_apart_from_the_content_and_the_text_has_both(kind, special, written, reasoning, content):
    (answer,) = dictation.chat(make_llm(kind, special), ASK, written)[0].outputs
    assert (answer.text, answer.reasoning, answer.content) == (written, reasoning, content)


def test_a_call_inside_reasoning_is_not_made():
    written = f"Try {CALL % 'Bern'}?</think>{CALL % 'Oslo'}"
    (answer,) = dictation.chat(make_llm("always"), ASK, written, tools=[{"name": "go"}])[0].outputs
    assert dictation.calls(answer) == [("go", {"to": "Oslo"})]
    assert (answer.reasoning, answer.content) == (f"Try {CALL % 'Bern'}?", "")


@pytest.mark.parametrize("kind", OPENINGS)
@pytest.mark.parametrize("special", [False, True])
def test_a_schema_starts_after_the_reasoning_and_within_the_limit(kind, special):
    params = SamplingParams(n=12, seed=0, max_tokens=30, structured_outputs={"json": SCHEMA})
    answers = make_llm(kind, special).chat(ASK, params)[0].outputs
    assert {answer.finish_reason for answer in answers} == {"stop"}
    assert {json.loads(answer.content)["n"] for answer in answers} <= {3, 4}
    assert any(answer.reasoning for answer in answers)


def test_a_raw_prompt_is_held_to_its_schema_at_once_unless_it_opens_reasoning():
    llm, params = make_llm("chooses"), SamplingParams(n=8, seed=0, max_tokens=30, structured_outputs={"json": SCHEMA})
    assert all(answer.text.startswith('{"n"') for answer in llm.generate("JSON:", params)[0].outputs)
    assert all("</think>" in answer.text for answer in llm.generate("So: <think>", params)[0].outputs)


def test_one_argument_switches_thinking():
    llm = make_llm("switch")
    (answer,) = dictation.chat(llm, ASK, "Yes.", enable_thinking=False)[0].outputs
    assert (answer.reasoning, answer.content) == ("", "Yes.")
    assert llm.chat(ASK, tiny.greedy(1), enable_thinking=True)[0].prompt.endswith("<|assistant|><think>")
    with pytest.raises(InvalidRequestError, match="cannot turn thinking off"):
        make_llm("always").chat(ASK, enable_thinking=False)


def test_reasoning_goes_into_the_history_under_the_templates_key():
    messages = [*ASK, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, *ASK]
    assert "<think>Hm.</think>Yes." in make_llm("chooses").chat(messages, tiny.greedy(1))[0].prompt


@pytest.mark.parametrize(("kind", "opening"), [("chooses", "<think>"), ("always", "")])
def test_a_stop_string_waits_for_the_answer_unless_it_closes_the_reasoning(kind, opening):
    llm, written = make_llm(kind), f"{opening}Hm.\n\nSo.</think>\n\nYes.\n\nMore"
    for stop, content in ("\n\n", "Yes."), ("</think>", ""):
        (answer,) = dictation.chat(llm, ASK, written, stop=[stop])[0].outputs
        assert (answer.reasoning, answer.content, answer.stop_reason) == ("Hm.\n\nSo.", content, stop)


def test_the_space_that_a_grammar_asks_for_is_kept():
    params = SamplingParams(n=8, seed=0, max_tokens=20, structured_outputs={"choice": [" yes"]})
    assert {answer.content for answer in make_llm("always").chat(ASK, params)[0].outputs} == {" yes"}


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}Bot:", "<think>"),
        ("{{ messages[0].content }} Bot:<think>", ""),
    ],
)
def test_a_generation_prompt_need_not_be_how_the_history_starts_a_turn(template, opening):
    llm = make_llm("chooses")
    llm.get_tokenizer().chat_template = template
    (answer,) = dictation.chat(llm, ASK, f"{opening}Hm.</think>Yes.")[0].outputs
    assert (answer.reasoning, answer.content) == ("Hm.", "Yes.")
    params = SamplingParams(n=8, seed=0, max_tokens=20, structured_outputs={"choice": ["Yes."]})
    assert {answer.content for answer in llm.chat(ASK, params)[0].outputs} == {"Yes."}


def test_a_call_that_an_open_message_begins_is_read_whole():
    start, end = (CALL % "Oslo").split('"to"')
    chat, arguments = [*ASK, {"role": "assistant", "content": f"Well.{start}"}], {"tools": [{"name": "go"}]}
    result, _ = dictation.chat(make_llm("chooses"), chat, f'"to"{end}', continue_final_message=True, **arguments)
    (answer,) = result.outputs
    assert (dictation.calls(answer), answer.invalid_tool_calls, answer.content) == ([("go", {"to": "Oslo"})], [], "")
