import json

import pytest

import dictation
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams

TOOLS_IN_PROMPT = "<s>{% for t in tools or [] %}TOOL {{ t | tojson }}\n{% endfor %}"
TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
# How each family's template writes a call, and the tokens that it adds: special ones, then ordinary ones.
FORMS = {
    "hermes": (
        f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>',
        [],
        ["<tool_call>", "</tool_call>"],
    ),
    "llama": (f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}', ["<|python_tag|>"], []),
    "mistral": (f'[TOOL_CALLS] [{{"name": "{NAME}", "arguments": {ARGUMENTS}}}]', ["[TOOL_CALLS]"], []),
    "mistral_new": (f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", ["[TOOL_CALLS]", "[ARGS]"], []),
    "xml": (
        f"<call={NAME}>{{% for k, v in c.function.arguments.items() %}}<{{{{ k }}}}>{{{{ v }}}};{{% endfor %}}</call>",
        ["</call>"],
        [],
    ),
    "none": None,
}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<call=(?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?);"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}
ASK = [{"role": "user", "content": "Weather in {city}?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "天气预报",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
            "required": ["city", "days"],
            "$defs": {"City": {"enum": ["北京", "Oslo"]}},
        },
    },
}


def clock():
    """Tell the time."""


def make_llm(form):
    tokenizer = tiny.tokenizer()
    if FORMS[form] is not None:
        call, special, ordinary = FORMS[form]
        tokenizer.chat_template = TOOLS_IN_PROMPT + TURNS.replace("CALL", call)
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.add_tokens(ordinary)
    if form == "xml":
        tokenizer.response_template = RESPONSE_TEMPLATE
    return LLM(tiny.model(vocab_size=len(tokenizer), eos_token_id=tiny.EOS), tokenizer)


def reply(form, text, max_tokens=999):
    result, deltas = dictation.chat(make_llm(form), ASK, text, max_tokens, tools=[WEATHER, clock])
    if text.startswith("Plain"):
        assert deltas[0].text == "P"
    return result.outputs[0]


OSLO, OSLO_JSON = ("weather", {"city": "Oslo", "days": 2}), '{"city": "Oslo", "days": 2}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO_JSON}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("form", "written", "text", "calls"),
    [
        ("hermes", f"I will look. 好\n{HERMES}\n{HERMES}", "I will look. 好", [OSLO, OSLO]),
        ("none", HERMES.removesuffix("</tool_call>"), "", [OSLO]),
        (
            "none",
            '<tool_call>{"name": "clock", "arguments": {"a": "</tool_call>"}}</tool_call>Done',
            "Done",
            [("clock", {"a": "</tool_call>"})],
        ),
        ("llama", f'{{"name": "weather", "parameters": {OSLO_JSON}}}', "", [OSLO]),
        (
            "llama",
            f'<|python_tag|>{{"name": "weather", "parameters": {OSLO_JSON}}}; {{"name": "clock"}}',
            "",
            [OSLO, ("clock", {})],
        ),
        (
            "mistral",
            f'[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO_JSON}}}, {{"name": "clock", "arguments": {{}}}}]',
            "",
            [OSLO, ("clock", {})],
        ),
        (
            "mistral_new",
            f"So:[TOOL_CALLS]weather[ARGS]{OSLO_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
            "So:",
            [OSLO, ("clock", {})],
        ),
        ("xml", "<think>Hm.</think>\nI will look.\n<call=weather><city>Oslo;<days>2;</call>", "I will look.", [OSLO]),
    ],
)
def test_calls_are_parsed_out_of_the_text(form, written, text, calls):
    answer = reply(form, written)
    assert (answer.text, dictation.calls(answer), answer.finish_reason) == (text, calls, "tool_calls")


@pytest.mark.parametrize(
    ("form", "written"),
    [
        ("hermes", "Plain text, with a < and a <tool in it. \n"),
        ("xml", "Plain  text, with a < and a <call in it."),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "weather", "city": "Oslo"}'),
    ],
)
def test_what_is_not_a_call_stays_text(form, written):
    answer = reply(form, written)
    assert (answer.text, answer.tool_calls, answer.invalid_tool_calls) == (written, [], [])


@pytest.mark.parametrize(
    ("form", "written"),
    [
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "city": "Oslo"}\n</tool_call>'),
        ("llama", '{"name": "weather", "parameters": {"city": Oslo}}'),
        ("mistral_new", '[TOOL_CALLS]weather[ARGS]["Oslo"]'),
    ],
)
def test_a_malformed_call_is_reported(form, written):
    answer = reply(form, written)
    (call,) = answer.invalid_tool_calls
    assert (answer.text, answer.tool_calls, call.name, call.text) == ("", [], "weather", written)
    assert "malformed" in call.error


def test_a_malformed_call_does_not_take_the_next_with_it():
    answer = reply("hermes", f'<tool_call>\n{{"name": broken}}\n</tool_call>\n{HERMES}')
    assert (dictation.calls(answer), len(answer.invalid_tool_calls), answer.content) == ([OSLO], 1, "")


def test_arguments_in_a_string_are_decoded():
    written = f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO_JSON)}}}</tool_call>'
    assert dictation.calls(reply("hermes", written)) == [OSLO]


@pytest.mark.parametrize(("form", "written"), [("hermes", HERMES), ("xml", "<call=weather><city>Oslo;<days>2;</call>")])
def test_half_a_call_is_not_made(form, written):
    answer = reply(form, written, max_tokens=28)
    assert (answer.tool_calls, answer.finish_reason) == ([], "length")
    assert [call.error for call in answer.invalid_tool_calls] == ["It was cut off."]


def test_half_a_closing_marker_is_no_content():
    answer = reply("none", HERMES, max_tokens=len(HERMES) - 5)
    assert (dictation.calls(answer), answer.content) == ([OSLO], "")


def test_tools_and_a_schema_allow_a_call_or_an_answer():
    params = SamplingParams(n=24, max_tokens=200, seed=0, structured_outputs=StructuredOutputsParams(choice=["<ok>"]))
    answers = make_llm("hermes").chat(ASK, params, tools=[clock])[0].outputs
    assert {(answer.content, *{call.name for call in answer.tool_calls}) for answer in answers} == {
        ("<ok>",),
        ("", "clock"),
    }


@pytest.mark.parametrize("form", FORMS)
def test_a_random_model_is_forced_to_call(form):
    llm, params = make_llm(form), SamplingParams(n=8, max_tokens=300, seed=0)
    named = {"type": "function", "function": {"name": "weather"}}

    for answer in llm.chat(ASK, params, tools=[WEATHER, clock], tool_choice=named)[0].outputs:
        (call,) = answer.tool_calls
        assert (answer.text, answer.finish_reason, call.name) == ("", "tool_calls", "weather")
        assert call.arguments.keys() == {"city", "days"}
        assert call.arguments["city"] in ("北京", "Oslo")
        if form not in ("xml", "none"):
            turn = {"role": "assistant", "content": "", "tool_calls": [{"function": vars(call)}]}
            native = llm.get_tokenizer().apply_chat_template([turn], tokenize=False)
            assert llm.get_tokenizer().decode(answer.token_ids).replace(" [", "[") in native.replace(" [", "[")

    required = llm.chat(ASK, params, tools=[WEATHER, clock], tool_choice="required")[0].outputs
    assert all(answer.tool_calls for answer in required)
    assert {call.name for answer in required for call in answer.tool_calls} == {"weather", "clock"}


def history(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Snow, {heavy}"}
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


def test_a_template_that_knows_tools_gets_them_and_the_history():
    llm = make_llm("hermes")
    messages = history(OSLO[1])
    messages[1]["content"] = ""
    expected = llm.get_tokenizer().apply_chat_template(messages, tools=[WEATHER], add_generation_prompt=True)
    (output,) = llm.chat(history(OSLO_JSON), tiny.greedy(1), tools=[WEATHER])
    assert output.prompt_token_ids == expected["input_ids"]


@pytest.mark.parametrize("system", ["given", "absent", "rejected"])
def test_a_template_that_ignores_tools_gets_them_as_plain_messages(system):
    llm = make_llm("none")
    if system == "rejected":
        check = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        llm.get_tokenizer().chat_template = check + llm.get_tokenizer().chat_template
    orders = [{"role": "system", "content": "Be brief."}] * (system == "given")

    (output,) = llm.chat([*orders, *history(OSLO_JSON)], tiny.greedy(1), tools=[WEATHER])

    assert json.dumps(WEATHER["function"], ensure_ascii=False) in output.prompt
    assert f"assistant: {HERMES}</s>user: The tool's result is: Snow, {{heavy}}\n" in output.prompt
    assert output.prompt.count("system:") == (system != "rejected")
    assert ("Be brief." in output.prompt) == (system == "given")


def test_a_parsed_call_goes_back_in_as_it_is():
    llm, params = make_llm("hermes"), SamplingParams(max_tokens=200, seed=0)
    (answer,) = llm.chat(ASK, params, tools=[clock], tool_choice="clock")[0].outputs
    turn = {"role": "assistant", "content": answer.text, "tool_calls": answer.tool_calls}
    assert '{"name": "clock", "arguments": {}}' in llm.chat([*ASK, turn], tiny.greedy(1))[0].prompt


def test_tool_choice_none_hides_the_tools():
    (output,) = make_llm("hermes").chat(ASK, tiny.greedy(1), tools=[WEATHER], tool_choice="none")
    assert "weather" not in output.prompt


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER], "tool_choice": "clock"}, "one of the tools .weather"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [{"description": "Nameless."}]}, "A tool must be"),
        ({"tools": [lambda city: city]}, "cannot be described"),
        ({"tools": WEATHER}, "a list"),
    ],
)
def test_bad_tools_are_refused(arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        make_llm("hermes").chat(ASK, **arguments)


def test_a_form_that_cannot_be_read_gives_way_to_hermes():
    llm = make_llm("none")
    llm.get_tokenizer().chat_template = TOOLS_IN_PROMPT + TURNS.replace(
        "CALL", f"<call={NAME}>{{{{ c.function.arguments.values() | join }}}}"
    )

    with pytest.warns(UserWarning, match="could not learn"):
        (output,) = llm.chat(history(OSLO_JSON), tiny.greedy(1), tools=[WEATHER])

    assert HERMES in output.prompt
    assert "<call=" not in output.prompt


@pytest.mark.parametrize("form", ["hermes", "llama", "mistral", "mistral_new"])
def test_a_form_that_can_be_read_is_kept(form):
    assert make_llm(form).chat(ASK, tiny.greedy(1), tools=[WEATHER])[0].prompt.startswith("<s>TOOL ")


@pytest.mark.parametrize("second_call", ["{{ raise_exception('one at a time') }}", ""])
@pytest.mark.parametrize("with_ids", [True, False])
def test_a_template_of_one_call_a_turn_gets_each_call_before_its_result(second_call, with_ids):
    llm = make_llm("llama")
    call = f"{{% if loop.first %}}{FORMS['llama'][0]}{{% else %}}{second_call}{{% endif %}}"
    llm.get_tokenizer().chat_template = TOOLS_IN_PROMPT + TURNS.replace("CALL", call)
    cities = ["Oslo", "Rome"]
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    results = [{"role": "tool", "content": f"Snow in {city}"} for city in cities]
    if with_ids:
        results = [result | {"tool_call_id": city} for result, city in zip(results, cities, strict=True)][::-1]

    (output,) = llm.chat([*ASK, {"role": "assistant", "tool_calls": calls}, *results], tiny.greedy(1), tools=[WEATHER])

    for city in cities:
        assert f'{{"city": "{city}"}}}}</s><|tool|>Snow in {city}</s>' in output.prompt
