"""A model writes the very turn that its template renders, and gets it back. TRL installs the templates."""

import importlib.util
import json
import re
import warnings
from pathlib import Path

import pytest

import dictation
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams
from pagedllm.engine.requests.limits import Limits
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Update
from pagedllm.text.job import Job, Setting
from pagedllm.text.prompts import Chat, encode_prompt

if (TRL := importlib.util.find_spec("trl")) is None:
    pytest.skip("needs trl", allow_module_level=True)
FOLDER = Path(TRL.origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem}
FAMILIES = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_v3", "gemma4", "gptoss", "glm4moe"]
FAMILIES += ["deepseekv3", "deepseekv4_1_flash", "nemotron_3_nano", "olmo3_instruct", "lfm2_2_5"]

ASK = [{"role": "user", "content": "What now?"}]
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "Its postal code."},
    "days": {"type": "integer", "description": "How long."},
    "options": {"type": "object", "description": "More.", "properties": {"hours": {"type": "array"}}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}
    for name, parameters in [
        ("weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
        ("clock", {"type": "object", "properties": {}}),
    ]
]
WEATHER = "weather", {"city": "Tromsø 北京", "code": "9008", "days": -2, "options": {"hours": [6, 12.5], "wind": True}}
THOUGHT, ANSWER = "Is 1 < 2?\nYes, so go on.", "Take a coat – 冷.\n\n- It is [very] cold."
TURNS = {
    "answer": ("", ANSWER, []),
    "reasoned answer": (THOUGHT, ANSWER, []),
    "call": ("", "", [WEATHER]),
    "reasoned call": (THOUGHT, "", [WEATHER]),
    "two calls": ("", "", [WEATHER, ("clock", {})]),
}
MARKER = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|</?(?:think|tool_call|start_of_turn|end_of_turn)>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(name):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.add_tokens(sorted(set(MARKER.findall(TEMPLATES[name]))), special_tokens=True)
    return tokenizer


def render(tokenizer, messages, **arguments):
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except Exception:  # a template may raise anything
        return ""


def as_written(tokenizer, reasoning, content, calls):
    """The template's variables, the prompt and the reply; or `None` if the template cannot write this turn."""
    for thinks in ({}, {"enable_thinking": bool(reasoning), "thinking_mode": "thinking" if reasoning else "chat"}):
        for dump in (dict, lambda given: json.dumps(given, ensure_ascii=False)):
            turn = {"role": "assistant", "content": content}
            turn |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"] * bool(reasoning), reasoning)
            if calls:
                turn["tool_calls"] = [
                    {"id": f"abcdefgh{place}", "type": "function", "function": {"name": name, "arguments": dump(given)}}
                    for place, (name, given) in enumerate(calls)
                ]
            tools = TOOLS if calls else None
            prompt = render(tokenizer, ASK, tools=tools, add_generation_prompt=True, **thinks)
            whole = render(tokenizer, [*ASK, turn], tools=tools, **thinks)
            reply = whole.removeprefix(prompt).rstrip()
            wanted = [reasoning[:9], content[:9], *(name for name, _ in calls), "Tromsø" * bool(calls)]
            if prompt and whole.startswith(prompt) and all(each in reply for each in wanted) and "{'city" not in reply:
                return (
                    thinks,
                    prompt,
                    reply.removesuffix(prompt.rpartition("What now?")[2].strip()).partition("</s>")[0],
                )
    return None


def read(tokenizer, thinks, reply, with_tools):
    """As `LLM` does, but with no model, since there are hundreds of turns. Whole, and then a token at a time."""
    prompt = encode_prompt(tokenizer, "it", Chat(ASK, TOOLS if with_tools else None, template_arguments=thinks))
    tokens = [*tokenizer.encode(reply, add_special_tokens=False), tiny.EOS]
    setting = Setting(
        tokenizer, Limits(len(tokenizer), 99_999, False, 99_999, ""), frozenset([tiny.EOS]), b"", True, None
    )
    found = []
    for counts in ([len(tokens)], range(1, len(tokens) + 1)):
        job = Job(setting, "it", prompt, SamplingParams(), 0)
        (request,) = job.requests
        request.tokens.extend(tokens)
        request.status = Status.STOPPED
        outputs = [job.delta(Update(request, count, count == len(tokens))).outputs[0] for count in counts]
        reasoning, content = ("".join(getattr(each, field) for each in outputs) for field in ("reasoning", "content"))
        found.append((reasoning, content, dictation.calls(outputs[-1])))
    return prompt.text, found


def without_end(tokenizer, reply):
    """A real model's last marker is its end token."""
    after = render(tokenizer, [*ASK, {"role": "assistant", "content": "Over"}]).partition("Over")[2]
    return reply.rstrip().removesuffix(after.partition("</s>")[0].rstrip())


@pytest.mark.slow
def test_turns_come_back_as_they_were_written():
    turns, lost, misread = 0, [], []
    for name in TEMPLATES:
        tokenizer = tokenizer_for(name)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for kind, turn in TURNS.items():
                if (written := as_written(tokenizer, *turn)) is None:
                    continue
                thinks, prompt, reply = written
                ours, found = read(tokenizer, thinks, without_end(tokenizer, reply), bool(turn[2]))
                turns += 1
                if ours != prompt or found != [turn, turn]:
                    lost.append((name, kind))
                if found != [turn, turn] and not warned:
                    misread.append((name, kind, reply, found))
    print(f"{turns - len(lost)} of {turns} turns of {len(TEMPLATES)} templates came back. Not: {lost}")
    assert not misread, "\n".join(map(str, misread))
    assert turns > 200
    assert len(lost) <= 0.1 * turns


@pytest.mark.parametrize("name", FAMILIES)
def test_a_random_model_is_forced_to_call_in_its_own_form(name):
    llm = llm_for(name)
    tokenizer = llm.get_tokenizer()
    properties = {"city": {"enum": ["Oslo", "北京"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
    parameters = {"type": "object", "properties": properties, "required": ["city", "days"]}
    tool = {"name": "weather", "description": "Looks.", "parameters": parameters}

    (result,) = llm.chat(ASK, SamplingParams(n=4, max_tokens=500, seed=0), tools=[tool], tool_choice="weather")

    for answer in result.outputs:
        assert answer.tool_calls, tokenizer.decode(answer.token_ids)
        ((called, arguments),) = dictation.calls(answer)
        assert (answer.finish_reason, answer.content, called) == ("tool_calls", "", "weather")
        assert arguments["city"] in ("Oslo", "北京")
        assert arguments["days"] in range(1, 8)
        own = as_written(tokenizer, "", "", [("weather", {**arguments, "city": "Tromsø"})])
        written = tokenizer.decode(answer.token_ids).replace(arguments["city"], "Tromsø")
        assert own is None or re.search(r"weather\S*", own[2])[0][:12] in written


def llm_for(name):
    tokenizer = tokenizer_for(name)
    return LLM(tiny.model(vocab_size=len(tokenizer), eos_token_id=tiny.EOS, max_position_embeddings=4096), tokenizer)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def lfm(arguments):
    return f"<|tool_call_start|>[weather({arguments})]<|tool_call_end|>"


A, B = hermes('{"city": "A"}'), hermes('{"city": "B"}')
NEXT, TO_A = "<|end|><|start|>assistant<|channel|>", ' to=functions.weather <|constrain|>json<|message|>{"city": "A"}'
# What models write beyond their template: the reply, and its reasoning, content and cities.
REPLIES = [
    ("olmo3_think", f"Hm {A}\n</think>\n\n42", f"Hm {A}", "42", []),
    ("qwen3", f"{A}\n{hermes('bad')}\n{B}\nBye", "", "Bye", ["A", "B"]),
    ("qwen3", (A + B).replace("</tool_call><tool_call>", ""), "", "", ["A", "B"]),
    ("qwen3", '<tool_call>[{"name": "weather", "arguments": {"city": "A"}}]</tool_call>', "", "", ["A"]),
    ("qwen3", "Use `<tool_call>` and <think> tags.", "", "Use `<tool_call>` and <think> tags.", []),
    ("qwen3", f"Sure.\n<think>Maybe {A}</think>{B}", f"Maybe {A}", "Sure.", ["B"]),
    ("qwen3", "<think>Hm</think>\n\n  indented", "Hm", "  indented", []),
    ("llama3_1", '{\n  "name": "weather",\n  "parameters": {"city": "A"}\n}', "", "", ["A"]),
    (
        "gptoss",
        f"<|channel|>analysis<|message|>Hm{NEXT}commentary<|message|>Wait.{NEXT}commentary{TO_A}",
        "Hm",
        "Wait.",
        ["A"],
    ),
    ("gptoss", f"<|channel|>analysis{TO_A}", "", "", ["A"]),
    ("gptoss", f"<|channel|>commentary<|message|>So.{NEXT}final json<|message|>[1]", "", "So.\n\n[1]", []),
    ("lfm2_2_5", lfm(r"city='print(\'hi\')'"), "", "", ["print('hi')"]),
    ("lfm2_2_5", lfm("city='f('a', x='b')', days=2"), "", "", ["f('a', x='b')"]),
    ("lfm2_2_5", lfm(r"city='C:\new'"), "", "", [r"C:\new"]),
    ("gemma4", '<|tool_call>call:weather{days:2,city:"A"}<tool_call|>', "", "", ["A"]),
    (
        "qwen3_coder",
        "<tool_call>\n<function=weather>\n<parameter=city>\nA\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        *("", "", []),
    ),
]


@pytest.mark.parametrize(("name", "reply", "reasoning", "content", "cities"), REPLIES)
def test_a_reply_that_the_template_would_not_write(name, reply, reasoning, content, cities):
    whole, streamed = read(tokenizer_for(name), {}, reply, with_tools=True)[1]
    assert whole == streamed
    assert (*whole[:2], [arguments["city"] for _, arguments in whole[2]]) == (reasoning, content, cities)


@pytest.mark.parametrize("name", ["lfm2_2_5", "gemma4", "qwen3_coder", "deepseekv4_1_flash"])
def test_a_forced_call_keeps_awkward_and_optional_strings(name):
    values = ['print("hi")', "a\nb\\n", "12"]
    properties = {"code": {"anyOf": [{"enum": values}, {"type": "null"}]}}
    tool = {"name": "run", "description": "Runs.", "parameters": {"properties": properties, "required": ["code"]}}
    params = SamplingParams(n=64, max_tokens=400, seed=0, temperature=9)
    (result,) = llm_for(name).chat(ASK, params, tools=[tool], tool_choice="run", enable_thinking=False)
    assert {answer.tool_calls[0].arguments["code"] for answer in result.outputs} == {*values, None}


def test_an_answer_that_names_a_tool_is_no_call():
    schema = {"properties": {"name": {"const": "clock"}}, "required": ["name"], "description": "With no <think>."}
    params = SamplingParams(n=16, max_tokens=60, seed=0, structured_outputs={"json": {"type": "object", **schema}})
    for name in "qwen3_5_think", "llama3_1":
        answers = llm_for(name).chat(ASK, params, tools=TOOLS[1:])[0].outputs
        assert {answer.content for answer in answers} - {""} == {'{"name": "clock"}'}


@pytest.mark.parametrize("name", ["olmo3_think", "glm5_3", "gptoss"])
def test_thinking_that_cannot_be_turned_off_is_refused(name):
    with pytest.raises(InvalidRequestError, match="cannot turn thinking off"):
        encode_prompt(tokenizer_for(name), "it", Chat(ASK, enable_thinking=False))
