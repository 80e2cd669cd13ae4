"""Where a form escapes nothing, a value that spells its delimiters comes back whole, or the call is reported."""

import functools
import importlib.util
from pathlib import Path

import pytest

import tiny
from pagedllm.text.prompts import Chat, encode_prompt
from pagedllm.text.replies.reply import Reader

if (TRL := importlib.util.find_spec("trl")) is None:
    pytest.skip("needs trl", allow_module_level=True)

ASK = [{"role": "user", "content": "What now?"}]
TEXT = {"type": "string", "description": "Text."}
PROPERTIES = {"code": TEXT, "note": TEXT, "days": TEXT | {"type": "integer"}, "lines": TEXT | {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": parameters}}
    for name, parameters in [
        ("run", {"type": "object", "properties": PROPERTIES, "required": ["code"]}),
        ("edit", {"type": "object", "properties": {"old": TEXT, "new": TEXT}, "required": ["old", "new"]}),
    ]
]
QUOTED = ["lfm2_2_5", "lfm2_2_5_vl_v2", "gemma4_v2"]
TAGGED = ["qwen3_coder", "glm4moe", "deepseekv4_1_flash"]


@functools.cache
def chat(name):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    return tokenizer, encode_prompt(tokenizer, "it", Chat(ASK, TOOLS))


def written(name, *calls):
    """As the template writes them, from the first marker of the calls to the last."""
    tokenizer, prompt = chat(name)
    made = [{"type": "function", "function": {"name": tool, "arguments": given}} for tool, given in calls]
    turns = [*ASK, {"role": "assistant", "content": "", "tool_calls": made}]
    text = tokenizer.apply_chat_template(turns, tokenize=False).partition("What now?")[2]
    form = prompt.form.calls
    return text[text.index(form.starts([])[0]) : text.rindex(form.tail.strip())] + form.tail.strip()


def read(name, text, truncated=False, constrained=False):
    prompt = chat(name)[1]
    parts = Reader(prompt.form, prompt.offer, "", constrained).finish(text, truncated)
    return [(call.name, call.arguments) for call in parts.calls], len(parts.invalid), parts.content


def delimiters(name, key):
    """What ends a string and begins the next, whose key is `key`; and what ends the last string and its call."""
    _, between, end = written(name, ("run", {"code": "@", key: "@"})).split("@")
    return between, end


def assert_comes_back(name, **arguments):
    for calls in [("run", arguments)], [("run", arguments), ("edit", {"old": "it's", "new": ""})]:
        assert read(name, written(name, *calls)) == (calls, 0, "")


@pytest.mark.parametrize("more", [{}, {"days": 2}, {"note": "it's"}], ids=str)
@pytest.mark.parametrize(
    "code",
    [
        "x = 'a', y='b'",
        "print('a')\nshow('b')",
        "x[f('a')] < g('', k=1)",
        "f('a', days=2)",
        "f('a', days='b')",
        "f(r'a', k='b') # it's 'fine'",
        "s = \"'\"; f('a', k='b')",
        "print('it\\'s')",
        "the dogs' rock 'n roll",
        "C:\\",
    ],
)
@pytest.mark.parametrize("name", QUOTED)
def test_code_with_its_own_quotations_comes_back(name, code, more):
    form = chat(name)[1].form.calls
    assert_comes_back(name, code=code.replace("'", form.quote).replace("=", form.assigns), **more)


@pytest.mark.parametrize("more", [{}, {"days": 2}], ids=str)
@pytest.mark.parametrize("name", QUOTED + TAGGED)
def test_a_value_that_spells_a_whole_call_or_the_end_of_one_comes_back(name, more):
    example = written(name, ("run", {"code": "rm", "days": 1}))
    for code in f"Write {example} to run it.", f"End with x{delimiters(name, 'note')[1]} and stop.":
        assert_comes_back(name, code=code, **more)


@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("name", TAGGED)
def test_tags_within_json_do_not_count(name, constrained):
    form = chat(name)[1].form.calls
    call = "run", {"code": "x", "lines": [form.after_value.strip() + form.tail.split()[0]]}
    assert read(name, written(name, call), constrained=constrained) == ([call], 0, "")


@pytest.mark.parametrize("key", ["units", "code"], ids=["unknown", "repeated"])
@pytest.mark.parametrize("name", QUOTED + TAGGED)
def test_what_is_either_a_stray_argument_or_part_of_a_value_is_reported(name, key):
    between = delimiters(name, "note")[0].replace("note", key)
    after = "edit", {"old": "a", "new": "b"}
    assert read(name, written(name, ("run", {"code": f"a{between}b"})) + written(name, after)) == ([after], 1, "")


@pytest.mark.parametrize("name", TAGGED)
def test_arguments_after_the_end_of_a_call_are_reported(name):
    between, end = delimiters(name, "note")
    opening = between.partition(chat(name)[1].form.calls.after_value)[2]
    assert read(name, written(name, ("run", {"code": f"a{end}{opening}b"}))) == ([], 1, "")


@pytest.mark.parametrize("name", QUOTED[:2])
def test_only_a_required_argument_decides_between_two_readings(name):
    quote = chat(name)[1].form.calls.quote
    assert read(name, written(name, ("run", {"code": "f('a', note='b')".replace("'", quote)}))) == ([], 1, "")
    call = "edit", {"old": f"f({quote}a", "new": f"b{quote})"}
    assert read(name, written(name, call)) == ([call], 0, "")


@pytest.mark.parametrize("name", QUOTED + TAGGED)
def test_a_call_within_a_value_that_was_cut_off_is_not_made(name):
    text = written(name, ("run", {"code": f"Write {written(name, ('run', {'code': 'rm'}))} to @"}))
    assert read(name, text.partition("@")[0], truncated=True) == ([], 1, "")


@pytest.mark.parametrize("name", QUOTED + TAGGED)
def test_an_answer_may_follow_the_call(name):
    call, answer = ("run", {"code": "a"}), "It's done ('a')"
    assert read(name, written(name, call) + answer) == ([call], 0, answer)
