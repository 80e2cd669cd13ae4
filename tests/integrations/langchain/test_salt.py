"""`cache_salt` keeps tenants apart, and is shown to nobody."""

import asyncio
import pickle

import pytest

import pagedllm
import tiny

pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.load import dumps
from langchain_core.runnables import ConfigurableField
from langchain_core.tracers.context import collect_runs
from pydantic import SecretStr

from langchain_pagedllm import ChatPagedLLM, PagedLLM

PROMPT = "x" * 40


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture(params=[PagedLLM, ChatPagedLLM])
def make(request, model):
    return lambda **arguments: request.param(model, tokenizer=tiny.tokenizer(), max_tokens=2, **arguments)


async def drain(stream):
    return [chunk async for chunk in stream]


def ways(make, salt, **more):
    """Each asks with `salt`."""
    plain = make(**more)
    configurable = plain.configurable_fields(cache_salt=ConfigurableField("salt"))
    return [
        lambda: make(cache_salt=salt, **more).invoke(PROMPT),
        lambda: make(pipeline_kwargs={"cache_salt": salt}, **more).invoke(PROMPT),
        lambda: make(cache_salt="weaker", **more).invoke(PROMPT, cache_salt=salt),
        lambda: plain.invoke(PROMPT, pipeline_kwargs={"cache_salt": salt}),
        lambda: plain.bind(cache_salt=salt).invoke(PROMPT),
        lambda: plain.batch([PROMPT, "Hi"], cache_salt=salt, return_exceptions=True),
        lambda: list(plain.stream(PROMPT, cache_salt=salt)),
        lambda: asyncio.run(plain.ainvoke(PROMPT, cache_salt=salt)),
        lambda: asyncio.run(drain(plain.astream(PROMPT, cache_salt=salt))),
        lambda: configurable.invoke(PROMPT, {"configurable": {"salt": SecretStr(salt)}}),
    ]


def test_every_way_of_giving_it_shares_pages_with_the_same_salt_alone(make, model):
    def hits(call):
        before = pagedllm.stats(model).cached_tokens
        call()
        return pagedllm.stats(model).cached_tokens > before

    make().invoke(PROMPT)
    make(cache_salt="weaker").invoke(PROMPT)
    for index in range(len(ways(make, "any"))):
        calls = ways(make, f"tenant {index}")
        assert (hits(calls[index]), hits(calls[0])) == (False, True), index


def test_it_reaches_no_repr_serialised_form_trace_or_cache(make):
    cache = InMemoryCache()
    with collect_runs() as tracer:
        for call in (*ways(make, "hush"), *ways(make, "hush", cache=cache)):
            call()
    objects = [make(cache_salt="hush"), make(pipeline_kwargs={"cache_salt": "hush"}), make().bind(cache_salt="hush")]
    assert len(tracer.traced_runs) > 10
    assert "hush" not in repr([(run.extra, run.serialized, run.inputs) for run in tracer.traced_runs])
    assert "hush" not in repr([(each, str(each), dumps(each), each.model_dump()) for each in objects])
    assert "hush" not in repr(vars(cache))


def test_langchains_cache_keeps_tenants_apart_too(make, model):
    cache = InMemoryCache()
    for salt in "abab":
        make(cache=cache, cache_salt=salt).invoke(PROMPT)
        make(cache=cache).invoke(PROMPT, cache_salt=salt.upper())
    assert pagedllm.stats(model).generated_tokens == 4 * 2


def test_a_pickled_copy_keeps_it():
    assert pickle.loads(pickle.dumps(PagedLLM("not/loaded", cache_salt="a"))).cache_salt == SecretStr("a")
