"""What OpenAI's client and LangChain's get, beside what stock transformers and `LLM` give."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch

import loras
import reciter
import seeing
import tiny
from pagedllm import LLM, SamplingParams
from serving import CHAT, HI, TEXT, dictated, openai, served

pydantic = pytest.importorskip("pydantic")
types = openai.types


class Paint(pydantic.BaseModel):
    """Paint the wall."""

    colour: Literal["red", "blue"]


PAINT = {"type": "function", "function": {"name": "Paint", "parameters": Paint.model_json_schema()}}
CALL = '<tool_call>\n{"name": "Paint", "arguments": {"colour": "%s"}}\n</tool_call>'


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def api(model):
    with served(LLM(model, tiny.tokenizer())) as api:
        yield api


@pytest.fixture(scope="module")
def reasoner():
    with served(reciter.llm(*reciter.THOUGHT, "Four.")) as api:
        yield api


def stock_text(model, ids, count):
    return tiny.tokenizer().decode(tiny.solo(model, ids, count), skip_special_tokens=True).rstrip("\ufffd")


def chat_ids(messages):
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids


def joined(chunks, field="content", index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_concurrent_chats_and_streams_give_stocks_answers(api, model):
    chats = [[{"role": "user", "content": f"Question {number}"}] for number in range(6)]
    steps = api.llm.stats().steps
    with ThreadPoolExecutor(6) as pool:
        wholes = list(pool.map(api.chat, chats))
        streams = list(pool.map(lambda chat: list(api.chat(chat, stream=True)), chats))

    for chat, whole, chunks in zip(chats, wholes, streams, strict=True):
        assert whole.choices[0].message.content.rstrip("\ufffd") == stock_text(model, chat_ids(chat), 12)
        assert joined(chunks) == whole.choices[0].message.content
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(chat_ids(chat)), 12)
    assert api.llm.stats().steps > steps


def test_every_reply_has_the_shape_of_openais_types(api):
    forced = {"tools": [PAINT], "tool_choice": "required", "logprobs": True, "top_logprobs": 2, "max_tokens": 99}
    for path, fields, whole, chunk in (
        (CHAT, {"messages": HI, **forced}, types.chat.ChatCompletion, types.chat.ChatCompletionChunk),
        (TEXT, {"prompt": "Hi", "logprobs": 2}, types.Completion, None),
    ):
        whole.model_validate(api.ask(path, fields)[1], strict=True)
        *events, done = api.ask(path, fields | {"stream": True, "stream_options": {"include_usage": True}})[1].split(
            "\n\n"
        )[:-1]
        assert done == "data: [DONE]"
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        for each in chunks if chunk else chunks[-2:]:  # its type for a completion has no unfinished choice
            (chunk or whole).model_validate(each, strict=True)
        assert [each["usage"] is None for each in chunks] == [True] * (len(chunks) - 1) + [False]
        assert len({each["id"] for each in chunks}) == 1
    types.Model.model_validate(api.ask("/v1/models/model")[1], strict=True)


def test_sampling_is_llms_with_the_same_settings(api):
    own = {"temperature": 0.9, "top_p": 0.8, "seed": 5, "n": 3, "frequency_penalty": 1.5, "presence_penalty": -0.5}
    own |= {"logit_bias": {"70": 3}, "stop": ["e"], "max_tokens": 20}
    more = {"top_k": 30, "min_p": 0.02, "repetition_penalty": 1.2, "min_tokens": 3}
    (expected,) = api.llm.chat(HI, SamplingParams(**own, **more))
    whole = api.chat(**own, extra_body=more)
    chunks = list(api.chat(**own, extra_body=more, stream=True, stream_options={"include_usage": True}))

    texts = [answer.content for answer in expected.outputs]
    assert len(set(texts)) == 3
    assert [choice.message.content for choice in whole.choices] == texts == [joined(chunks, index=i) for i in range(3)]
    tokens = sum(len(answer.token_ids) for answer in expected.outputs)
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == tokens
    assert whole.usage.prompt_tokens_details.cached_tokens == 16
    assert api.chat(temperature=1, top_p=0).choices[0].message.content == api.chat().choices[0].message.content


def test_logprobs_are_stocks_whole_and_streamed(api, model):
    ids = chat_ids(HI)
    best = tiny.stock_logprobs(model, ids + tiny.solo(model, ids, 6))[len(ids) - 1 : -1].topk(3).values
    asked = {"model": "model", "messages": HI, "temperature": 0, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    with api.client.chat.completions.stream(**asked) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")

    for reply in api.chat(**asked), last:
        content = reply.choices[0].logprobs.content
        found = torch.tensor([[each.logprob, *(top.logprob for top in each.top_logprobs)] for each in content])
        torch.testing.assert_close(found, torch.cat([best[:, :1], best], 1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("as_tokens", [False, True])
def test_several_prompts_are_completed_in_order(api, model, as_tokens):
    texts = ["One", "and another"]
    rows = tiny.tokenizer()(texts).input_ids
    prompts, streamed = rows if as_tokens else texts, [""] * 4
    whole = api.complete(prompts, n=2, max_tokens=8)
    for chunk in api.complete(prompts, n=2, max_tokens=8, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text

    assert [choice.text for choice in whole.choices] == streamed
    assert [text.rstrip("\ufffd") for text in streamed] == [stock_text(model, row, 8) for row in rows for _ in "ab"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, rows)), 32)


def test_echo_scores_a_prompt_as_stock_does(api, model):
    ids = tiny.tokenizer()("Score me").input_ids
    reply = api.complete("Score me", echo=True, logprobs=1, max_tokens=0)
    (choice,), expected = reply.choices, tiny.stock_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]

    assert (choice.text, reply.usage.completion_tokens) == ("Score me", 0)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["<s>", *"Score me"], [0, *range(8)])
    assert choice.logprobs.token_logprobs == [None, *(pytest.approx(each, abs=2e-4) for each in expected.tolist())]
    assert len(api.complete("Score me", echo=True, logprobs=1, max_tokens=2).choices[0].logprobs.tokens) == 11
    streamed = "".join(chunk.choices[0].text for chunk in api.complete("Score me", echo=True, stream=True))
    assert streamed == "Score me" + api.complete("Score me").choices[0].text


def test_a_response_format_holds_the_answer(api):
    parsed = api.client.chat.completions.parse(model="model", messages=HI, response_format=Paint)
    assert isinstance(parsed.choices[0].message.parsed, Paint)
    assert api.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    assert api.chat(extra_body={"structured_outputs": {"choice": ["yes"]}}).choices[0].message.content == "yes"


def test_calls_come_back_and_go_into_the_next_turn(api):
    asked = {"model": "model", "messages": HI, "tools": [PAINT], "max_tokens": 200}
    with dictated(api.llm, f"Right.\n{CALL % 'red'}\n{CALL % 'blue'}"):
        (whole,), (single,) = api.chat(**asked).choices, api.chat(**asked, parallel_tool_calls=False).choices
        chunks = list(api.chat(**asked, stream=True))

    arguments = ['{"colour": "red"}', '{"colour": "blue"}']
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", "Right.")
    assert [call.function.arguments for call in whole.message.tool_calls] == arguments
    assert [(call.index, call.function.arguments) for call in chunks[-1].choices[0].delta.tool_calls] == [
        *enumerate(arguments)
    ]
    assert len(single.message.tool_calls) == 1
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in whole.message.tool_calls]
    history = [*HI, whole.message.model_dump(), *results]
    (expected,) = api.llm.chat(history, SamplingParams(temperature=0, max_tokens=12))
    for turn in whole.message, history[1]:
        assert api.chat([*HI, turn, *results]).choices[0].message.content == expected.outputs[0].content


def test_a_malformed_call_is_text(api):
    with dictated(api.llm, '<tool_call>\n{"name": "Paint", "arguments": {oops}}\n</tool_call>'):
        (choice,) = api.chat(tools=[PAINT], max_tokens=99).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert "{oops}" in choice.message.content


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_a_strict_tool_is_called_as_its_schema_says_or_not_at_all(reasoner, thought):
    def reply(text, tool):
        with dictated(reasoner.llm, thought + text):
            return reasoner.chat(tools=[tool], max_tokens=200).choices[0].message

    strict = openai.pydantic_function_tool(Paint)
    assert reply(CALL % "green", PAINT).tool_calls[0].function.arguments == '{"colour": "green"}'
    assert reply(CALL % "blue", strict).tool_calls[0].function.arguments == '{"colour": "blue"}'
    Paint.model_validate_json(reply(CALL % "green", strict).tool_calls[0].function.arguments)
    assert reply("No <tool> {needed}.\n", strict).content == "No <tool> {needed}.\n"
    assert "<tool_call>" not in reply("Well, " + CALL % "green", strict).content


def test_reasoning_is_kept_apart_and_can_be_turned_off(reasoner):
    message, chunks = reasoner.chat(reasoning_effort="low").choices[0].message, list(reasoner.chat(stream=True))
    offs = {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}
    plain = [reasoner.ask(CHAT, {"messages": HI, "temperature": 0, **off})[1]["choices"][0]["message"] for off in offs]
    lengths = [reasoner.chat([*HI, turn, *HI]).usage.prompt_tokens for turn in (message, plain[0])]

    assert (message.reasoning, message.reasoning_content, message.content) == ("Two and two.", "Two and two.", "Four.")
    assert (joined(chunks, "reasoning"), joined(chunks)) == ("Two and two.", "Four.")
    assert plain == [{"role": "assistant", "content": "Four.", "refusal": None}] * 2
    assert lengths[0] == lengths[1] + len("Two and two.") + 2


def test_roles_parts_and_variables_reach_the_template(api, model):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HI]
    text = "<s>system: Be brief</s>user: Hi there</s>assistant, gladly:"
    reply = api.chat(messages, extra_body={"chat_template_kwargs": {"mood": ", gladly"}})
    ids = tiny.tokenizer().encode(text, add_special_tokens=False)
    assert reply.choices[0].message.content.rstrip("\ufffd") == stock_text(model, ids, 12)
    begun = api.chat([*HI, {"role": "assistant", "content": "Well"}], extra_body={"continue_final_message": True})
    assert begun.usage.prompt_tokens == len("user: Hi there" + "assistant: Well") + 2


def test_an_image_is_read_from_a_data_url_and_from_nowhere_else(tmp_path):
    (model, processor), picture, file = seeing.build(), seeing.picture(0), tmp_path / "picture.png"
    picture.save(file)

    def shown(url):
        return [seeing.turn({"type": "image_url", "image_url": {"url": url}}, "What is it?")]

    with served(LLM(model, processor, allowed_local_media_path=tmp_path, allowed_media_domains=["127.0.0.1"])) as api:
        text = api.chat(shown(seeing.data_url(picture)), max_tokens=8).choices[0].message.content
        assert api.llm.chat(shown(str(file)), tiny.greedy(8))[0].outputs[0].text == text
        for url in str(file), file.as_uri(), f"{api.url}/models":
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                api.chat(shown(url))
        others = {"type": "image", "image": str(file)}, {"type": "text", "text": "", "image": str(file)}
        prompt = {"prompt": "<image>", "multi_modal_data": {"image": str(file)}}
        asked = [(CHAT, {"messages": [seeing.turn(part)]}) for part in others] + [(TEXT, {"prompt": [prompt]})]
        assert [api.ask(*each)[0] for each in asked] == [400] * 3
    assert text.rstrip("\ufffd") == seeing.stock_text(model, processor, [seeing.turn(picture, "What is it?")])


def test_adapters_are_the_models_that_the_operator_named(tmp_path, caplog):
    (lora, adapted), model = loras.saved(tmp_path / "sql"), tiny.model()
    with served(LLM(model, tiny.tokenizer()), adapters={"team/sql": lora.lora_path}) as api:
        assert [each.id for each in api.client.models.list()] == ["model", "team/sql"]
        assert api.client.models.retrieve("team/sql").id == "team/sql"
        texts = [api.chat(model=name).choices[0].message.content.rstrip("\ufffd") for name in ("model", "team/sql")]
        assert joined(api.chat(model="team/sql", stream=True)).rstrip("\ufffd") == texts[1]
        with pytest.raises(openai.NotFoundError, match="There is no model"):
            api.chat(model=lora.lora_path)
        (tmp_path / "sql").rename(tmp_path / "gone")
        status, body = api.ask(CHAT, {"model": "team/sql", "messages": HI})

    assert texts == [stock_text(each, chat_ids(HI), 12) for each in (model, adapted)]
    assert texts[0] != texts[1]
    assert (status, body["error"]["message"]) == (500, "The server could not answer. Its log says why.")
    assert "no such folder" in caplog.text


def test_the_answers_follow_a_model_that_is_being_trained():
    model, ids, texts = tiny.model().train(), torch.tensor([chat_ids(HI)]), []
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    with served(LLM(model, tiny.tokenizer())) as api:
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimiser.step()
            texts.append(api.chat().choices[0].message.content.rstrip("\ufffd"))
            assert texts[-1] == stock_text(model, chat_ids(HI), 12)
    assert texts[0] != texts[1]


def test_clients_draw_anew_and_leave_the_training_loops_generator_alone(api):
    before, asked = torch.get_rng_state(), {"temperature": 2, "extra_body": {"ignore_eos": True}, "logprobs": 0}
    whole = [choice.logprobs.token_logprobs for _ in "ab" for choice in api.complete(["Hi"] * 2, **asked).choices]
    list(api.chat(temperature=1, stream=True))
    assert len(set(map(tuple, whole))) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_langchains_chat_openai_invokes_streams_and_calls_tools(api):
    langchain = pytest.importorskip("langchain_openai")
    chat = langchain.ChatOpenAI(base_url=api.url, api_key="none", model="model", temperature=0, max_retries=0)
    expected, message = api.chat().choices[0].message.content, chat.invoke("Hi there", max_tokens=12)
    first, *rest = chat.stream("Hi there", max_tokens=12, stream_usage=True)

    for each in message, sum(rest, first):
        assert (each.content, each.usage_metadata["output_tokens"]) == (expected, 12)
    for method in "json_schema", "function_calling":
        assert isinstance(chat.with_structured_output(Paint, method=method).invoke("Hi there"), Paint)
    calling = chat.bind_tools([Paint], tool_choice="any").invoke("Hi there")
    result = {"role": "tool", "tool_call_id": calling.tool_calls[0]["id"], "content": "Done"}
    assert chat.invoke([*HI, calling, result], max_tokens=3).usage_metadata["output_tokens"] == 3
    with pytest.raises(pytest.importorskip("langchain_core.exceptions").ContextOverflowError):
        chat.invoke("x" * 2000)
