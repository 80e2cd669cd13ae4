"""`cache_salt` keeps tenants apart, and is shown to nobody."""

import asyncio

import pytest

import pagedllm
from pagedllm import InvalidRequestError

pytest.importorskip("llama_index.core")

from llama_index.core.callbacks import CallbackManager, LlamaDebugHandler
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.llms import ChatMessage

from llama_index.llms.pagedllm import PagedLLM

PROMPT = "x" * 40


async def drain(started):
    return [response async for response in await started]


def ways(make, salt, **more):
    """Each asks with `salt`."""
    plain, messages = make(**more), [ChatMessage(PROMPT)]
    return [
        lambda: make(cache_salt=salt, **more).complete(PROMPT),
        lambda: make(generate_kwargs={"cache_salt": salt}, **more).chat(messages),
        lambda: make(cache_salt="weaker", **more).complete(PROMPT, cache_salt=salt),
        lambda: list(plain.stream_chat(messages, cache_salt=salt)),
        lambda: asyncio.run(plain.achat(messages, cache_salt=salt)),
        lambda: asyncio.run(drain(plain.astream_complete(PROMPT, cache_salt=salt))),
        lambda: plain.chat_with_tools([], PROMPT, cache_salt=salt),
    ]


def test_every_way_of_giving_it_shares_pages_with_the_same_salt_alone(make, model):
    def hits(call):
        before = pagedllm.stats(model).cached_tokens
        call()
        return pagedllm.stats(model).cached_tokens > before

    make().complete(PROMPT)
    make(cache_salt="weaker").complete(PROMPT)
    for index in range(len(ways(make, "any"))):
        calls = ways(make, f"tenant {index}")
        assert (hits(calls[index]), hits(calls[0])) == (False, True), index


def test_it_reaches_no_span_event_or_callback(make, monkeypatch):
    spans, events = [], []

    class Spans(NullSpanHandler):
        def span_enter(self, id_, bound_args, instance=None, **others):
            spans.append(repr((bound_args, instance)))

    class Events(BaseEventHandler):
        def handle(self, event, **others):
            events.append(repr(event))

    monkeypatch.setattr(get_dispatcher(), "span_handlers", [Spans()])
    monkeypatch.setattr(get_dispatcher(), "event_handlers", [Events()])
    handler = LlamaDebugHandler(print_trace_on_end=False)
    for call in ways(make, "hush", callback_manager=CallbackManager([handler])):
        call()
    for seen in (spans, events, handler.sequential_events):
        assert "cache_salt" in repr(seen)
        assert "hush" not in repr(seen)


def test_a_serialised_form_has_a_mask_that_cannot_pass_for_it():
    llm = PagedLLM("not/loaded", generate_kwargs={"cache_salt": "hush"}, set_global_tokenizer=False)
    assert "hush" not in repr((llm, str(llm), llm.to_dict(), llm.to_json()))
    with pytest.raises(InvalidRequestError, match="Give it again"):
        PagedLLM.from_json(llm.to_json())
    assert PagedLLM.from_json(llm.to_json(), cache_salt="hush").cache_salt == llm.cache_salt
