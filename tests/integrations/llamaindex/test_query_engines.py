"""The window, and how many requests each way of querying keeps in flight."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("llama_index.core")

from llama_index.core import Settings, SummaryIndex
from llama_index.core.schema import TextNode
from llama_index.core.utils import get_tokenizer
from pydantic import BaseModel

import pagedllm
import tiny
from gate import gate
from llama_index.llms.pagedllm import PagedLLM
from pagedllm import UnsupportedError

WINDOW, ANSWER = 2048, 8
DOCUMENTS = {
    "chinese": "".join(f"第{index}家茶馆在老桥旁边。\u3000" for index in range(70)),
    "numbers": "\n".join(f"{index * 7919:09d} {index * 104729:09d}" for index in range(140)),
}
MODES = ["compact", "refine", "tree_summarize", "accumulate", "compact_accumulate", "simple_summarize"]


def engine(*texts, **arguments):
    return SummaryIndex([TextNode(text=text) for text in texts]).as_query_engine(**arguments)


def lengths(tokenizer, prompts):
    return [len(tokenizer.encode(prompt, add_special_tokens=False)) for prompt in prompts]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "through_settings"), [("chinese", True), ("numbers", False)])
def test_every_prompt_leaves_room_for_its_answer_and_no_text_is_lost(
    make, tokenizer, sent, mode, kind, through_settings
):
    tokenizer.chat_template = "A long preamble. " * 6 + tokenizer.chat_template
    get_tokenizer()  # as any earlier use of LlamaIndex would have
    llm = make(system_prompt="请用中文回答。" * 4)
    if through_settings:
        Settings.llm = llm

    engine(DOCUMENTS[kind], response_mode=mode, llm=None if through_settings else llm).query("几点开门？")

    assert WINDOW / 2 < max(lengths(tokenizer, sent)) <= WINDOW - ANSWER
    if mode != "simple_summarize":  # which is defined to keep only what fits
        assert all(any(part in prompt for prompt in sent) for part in DOCUMENTS[kind].split())


@pytest.mark.parametrize(
    "own_format",
    [
        {"completion_to_prompt": lambda text: "-" * 200 + text},
        {"messages_to_prompt": lambda chat: "".join(f"{'-' * 100}{message}" for message in chat)},
        {"query_wrapper_prompt": "-" * 200 + "{query_str}"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_users_own_format_is_counted(make, tokenizer, sent, own_format):
    engine(DOCUMENTS["numbers"], response_mode="accumulate", llm=make(**own_format)).query("Which?")
    assert all("-" * 100 in prompt for prompt in sent)
    assert WINDOW / 2 < max(lengths(tokenizer, sent)) <= WINDOW - ANSWER


class Verdict(BaseModel):
    """Whether the documents say so. A description makes the schema longer than any slack in the window."""

    found: bool


def test_a_schema_never_overflows_the_window(make, tokenizer, sent):
    llm, document = make(max_new_tokens=40), DOCUMENTS["numbers"]
    response = engine(document, llm=llm.as_structured_llm(Verdict), response_mode="tree_summarize").query("?")
    assert isinstance(response.response, Verdict)
    assert all("Verdict" in prompt for prompt in sent)
    with pytest.warns(UserWarning, match="no room to show the model the schema of Verdict"):
        response = engine(document, llm=llm, output_cls=Verdict, response_mode="tree_summarize").query("?")
    assert isinstance(response.response, Verdict)
    assert max(lengths(tokenizer, sent)) <= WINDOW - 40


@pytest.mark.parametrize("streaming", [False, True])
def test_after_opting_out_an_overflow_is_an_error_and_not_an_empty_response(make, streaming):
    querying = engine("information " * 250, llm=make(set_global_tokenizer=False), streaming=streaming)
    with pytest.raises(pagedllm.PagedLLMError, match="2,048"):
        str(querying.query("Which?"))


def test_an_async_overflow_is_an_error_too(make):
    querying = engine("information " * 250, llm=make(set_global_tokenizer=False))
    with pytest.raises(UnsupportedError, match="2,048"):
        asyncio.run(querying.aquery("Which?"))


def test_an_answer_that_the_window_cuts_is_warned_of(make):
    with pytest.warns(UserWarning, match="cut at 3 of 8 tokens"):
        make().complete("x" * (WINDOW - 4), formatted=True)


def test_the_window_is_the_models_unless_a_smaller_one_is_given(make):
    raw = {"apply_chat_template": False}
    template = len("user: x\nassistant: ") + len("system: x\nuser: x\nassistant: x\n") + 1
    assert make(**raw).metadata.context_window == WINDOW - template
    assert make(**raw, context_window=1000).metadata.context_window == 1000 - template
    with pytest.warns(UserWarning, match="context_window is 3,900"):
        assert make(**raw, context_window=3900).metadata.context_window == WINDOW - template


def test_llamaindex_counts_with_the_models_tokenizer(make):
    Settings.num_output = 8  # builds a packer on the default tokenizer
    make()
    assert len(Settings.tokenizer("information")) == 11
    assert len(Settings.prompt_helper._token_counter.tokenizer("information")) == 11


def test_a_tokenizer_that_the_user_set_is_kept(make):
    earlier = make()
    Settings.tokenizer = str.split
    assert earlier.metadata == make().metadata
    assert Settings.tokenizer is str.split


def test_with_two_models_the_count_suits_both(make, model):
    words = tiny.tokenizer()
    words.add_tokens(["information"])
    first = PagedLLM(model, words)
    assert first.metadata
    assert len(Settings.tokenizer("information")) == 1
    assert make().metadata
    assert first.metadata
    assert len(Settings.tokenizer("information")) == 11


def gathered(querying):
    async def ask():
        await asyncio.gather(*(querying.aquery(f"Question {index}") for index in range(4)))

    asyncio.run(ask())


def threaded(querying):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(querying.query, "abcd"))


def looped(querying):
    for question in "abcd":
        querying.query(question)


def once(querying):
    querying.query("Which?")


def awaited(querying):
    asyncio.run(querying.aquery("Which?"))


SHORT, LONG = ["A short text."], [letter * 1000 for letter in "abc"]


@pytest.mark.parametrize(
    ("shape", "texts", "arguments", "peak"),
    [
        (gathered, SHORT, {}, 4),
        (threaded, SHORT, {}, 4),
        (looped, SHORT, {}, 1),
        (once, LONG, {"response_mode": "tree_summarize"}, 1),
        (once, LONG, {"response_mode": "tree_summarize", "use_async": True}, 3),
        (awaited, LONG, {"response_mode": "tree_summarize"}, 3),
        (once, LONG, {"response_mode": "accumulate"}, 1),
        (once, LONG, {"response_mode": "accumulate", "use_async": True}, 3),
        (awaited, LONG, {"response_mode": "refine"}, 1),
    ],
)
def test_requests_in_flight(make, model, shape, texts, arguments, peak):
    querying = engine(*texts, llm=make(max_new_tokens=16, ignore_eos=True), **arguments)
    with gate() as held, tiny.meanwhile(lambda: tiny.eventually(lambda: held.submitted >= peak), held.opened.set):
        shape(querying)
    assert pagedllm.stats(model).peak_running == peak
