"""`timeout`, `max_retries`, `token`, `revision`, `stats` and `close`, on all three classes."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError, InvalidRequestError
from pagedllm.engine.lifecycle import registry

pytest.importorskip("langchain_core")
pytest.importorskip("llama_index.core")

from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelTimeoutError

from langchain_pagedllm import ChatPagedLLM, PagedLLM
from llama_index.llms.pagedllm import PagedLLM as IndexLLM

SECRET = "hf_" + "madeup" * 5


@pytest.fixture(params=[PagedLLM, ChatPagedLLM, IndexLLM], ids=["text", "chat", "index"])
def make(request):
    own = {"set_global_tokenizer": False} if request.param is IndexLLM else {}
    return lambda model, **arguments: request.param(model, max_tokens=6, **own, **arguments)


@pytest.fixture(scope="module")
def engine():
    return LLM(tiny.model(), tiny.tokenizer())


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The hub's cache, with two revisions of one model."""
    cache = tmp_path_factory.mktemp("hub")
    (refs := cache / "models--made--up" / "refs").mkdir(parents=True)
    for seed, name in enumerate(("main", "old")):
        (refs / name).write_text(commit := str(seed) * 40)
        tiny.model(seed=seed).save_pretrained(refs.parent / "snapshots" / commit)
        tiny.tokenizer().save_pretrained(refs.parent / "snapshots" / commit)
    return {"cache_dir": str(cache), "local_files_only": True}


def ask(llm, **call):
    return llm.complete("Hi", **call).text if isinstance(llm, IndexLLM) else str_of(llm.invoke("Hi", **call))


def streamed(llm, **call):
    if isinstance(llm, IndexLLM):
        return "".join(each.delta for each in llm.stream_complete("Hi", **call))
    return "".join(map(str_of, llm.stream("Hi", **call)))


def str_of(result):
    return getattr(result, "content", result)


def awaited(llm, **call):
    return asyncio.run(llm.acomplete("Hi", **call) if isinstance(llm, IndexLLM) else llm.ainvoke("Hi", **call))


def test_a_timeout_cancels_the_request_and_is_tried_again(make, engine):
    llm = make(engine, timeout=0.03)

    async def in_a_notebook():
        return ask(llm, timeout=60), streamed(llm, timeout=60)

    assert asyncio.run(in_a_notebook()) == (ask(make(engine)),) * 2
    with gate():
        for call in (ask, streamed, awaited, lambda llm: ask(llm, num_beams=2, max_retries=1)):
            with pytest.raises(TimeoutError, match=r"timeout of 0\.03") as caught:
                call(llm)
            assert isinstance(caught.value, ModelTimeoutError) or isinstance(llm, IndexLLM)
    tiny.eventually(lambda: not (llm.stats().running or llm.stats().waiting or llm.stats().pages_in_use))


def test_max_retries_outlasts_a_failure_of_the_engine(make, engine):
    llm, expected = make(engine), ask(make(engine))
    with gate() as held:
        held.opened.set()
        for call in (ask, streamed):
            held.failure = RuntimeError("the device fell off the bus")
            assert call(llm, max_retries=1) == expected
            assert held.failure is None
        held.failure = RuntimeError("again")
        with pytest.raises(EngineError):
            ask(llm)


def test_a_batch_with_a_timeout_shares_steps_and_keeps_its_errors_apart():
    llm = ChatPagedLLM(tiny.model(), tokenizer=tiny.tokenizer(), max_tokens=4, timeout=60)
    with gate() as held, tiny.meanwhile(lambda: tiny.eventually(lambda: held.submitted == 9), held.opened.set):
        *good, bad = llm.batch([*"abcdefghi", "x" * 2000], return_exceptions=True)
    assert [each.content for each in good] == [each.content for each in llm.batch([*"abcdefghi"])]
    assert llm.stats().peak_running == 9
    assert "prompt 9 has" in str(bad)


def test_token_and_revision_reach_the_loader_and_the_token_shows_nowhere(make, hub, monkeypatch):
    tokens, load, seen = [], AutoModelForCausalLM.from_pretrained, []

    def recording(*arguments, **named):
        tokens.append(named.get("token"))
        return load(*arguments, **named)

    class Trace(BaseCallbackHandler):
        def on_llm_start(self, *arguments, **named):
            seen.append((arguments, named))

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", recording)
    llm = make("made/up", token=SECRET, revision="old", model_kwargs=hub)
    if not isinstance(llm, IndexLLM):
        llm.cache, llm.callbacks = InMemoryCache(), [Trace()]

    assert ask(llm) == ask(make(tiny.model(seed=1), tokenizer=tiny.tokenizer()))
    assert tokens == [SECRET]
    for each in (llm, make("made/up", model_kwargs={"token": SECRET})):
        keys = getattr(getattr(each, "cache", None), "_cache", None)
        assert SECRET not in repr((each, str(each), each.to_json(), each.model_dump(), vars(each), seen, keys))
    with pytest.raises(InvalidRequestError, match="token is for loading"):
        make(tiny.model(), token=SECRET)


def test_close_frees_a_named_model(hub):
    llm = PagedLLM.from_model_id("made/up", model_kwargs=hub, max_tokens=1, dtype="float32")
    others = set(registry._attachments)
    llm.invoke("Hi")
    (model,) = map(weakref.ref, set(registry._attachments) - others)
    llm.close()
    gc.collect()
    assert model() is None


def test_close_fails_calls_and_a_later_call_starts_afresh(make, hub):
    llm = make("made/up", model_kwargs=hub, max_retries=2)
    assert llm.stats() == pagedllm.Stats()
    expected = ask(llm)
    assert llm.stats().generated_tokens > 0

    with gate() as held, ThreadPoolExecutor(1) as thread:
        call = thread.submit(ask, llm)
        assert held.reached.wait(60)
        llm.close()
        held.opened.set()
        assert "closed" in str(call.exception())
    assert ask(llm) == expected


def test_close_leaves_a_callers_llm_open(make, engine):
    make(engine).close()
    assert engine.generate("Hi", tiny.greedy(1))
