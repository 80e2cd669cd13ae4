"""What PagedLLM and ChatPagedLLM must both do, on a tiny model, against stock transformers."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pagedllm
import tiny
from gate import gate
from pagedllm import EngineError, InvalidRequestError, UnsupportedError

pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import set_llm_cache
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnableParallel, RunnablePassthrough

from langchain_pagedllm import ChatPagedLLM, PagedLLM

TOKENIZER = tiny.tokenizer()
QUESTIONS = [f"Question {number}?" for number in range(64)]
TOO_LONG = "x" * 2000


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture(params=[PagedLLM, ChatPagedLLM])
def make(request, model):
    return lambda **arguments: request.param(**{"model": model, "tokenizer": TOKENIZER, "max_tokens": 8, **arguments})


def text(result):
    return getattr(result, "content", result)


def stock(model, prompt, max_tokens=8):
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ids = TOKENIZER.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    # A character that the limit cuts in half is dropped.
    return TOKENIZER.decode(tiny.solo(model, ids, max_tokens), skip_special_tokens=True).rstrip("\ufffd")


def whole(result):
    return text(result).rstrip("\ufffd")


def for_generate(llm, prompts):
    return prompts if isinstance(llm, PagedLLM) else [[HumanMessage(prompt)] for prompt in prompts]


async def collect(stream):
    return [chunk async for chunk in stream]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


class Events(BaseCallbackHandler):
    def __init__(self):
        self.seen, self.tokens, self.result = [], [], None

    def on_llm_start(self, serialized, prompts, *, tags, **kwargs):
        self.seen.append(("start", *tags))

    def on_llm_new_token(self, token, **kwargs):
        self.tokens.append(token)

    def on_llm_end(self, response, **kwargs):
        self.seen.append("end")
        self.result = response.generations[0][0]

    def on_llm_error(self, error, **kwargs):
        self.seen.append(type(error))


def test_every_call_gives_stocks_reply_without_the_prompt(make, model):
    llm, question = make(), "什么是 {page}? 🙂"
    replies = [
        llm.invoke(question),
        asyncio.run(llm.ainvoke(question)),
        "".join(map(text, llm.stream(question))),
        "".join(map(text, asyncio.run(collect(llm.astream(question))))),
    ]
    assert list(map(whole, replies)) == [stock(model, question)] * 4


def test_a_chat_prompt_keeps_its_roles(make, model):
    chain = ChatPromptTemplate([("system", "Be brief."), ("human", "{q}")]) | make() | StrOutputParser()
    expected = stock(model, [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}])
    replies = [chain.invoke({"q": "Why?"}), "".join(chain.stream({"q": "Why?"})), *chain.batch([{"q": "Why?"}] * 2)]
    assert list(map(whole, replies)) == [expected] * 4


def test_text_stays_raw_when_asked_or_already_templated(model):
    llm = PagedLLM(model, tokenizer=TOKENIZER, max_tokens=8)
    raw = TOKENIZER.decode(tiny.solo(model, TOKENIZER("Once")["input_ids"], 8), skip_special_tokens=True)
    assert whole(llm.invoke("Once", apply_chat_template=False)) == whole(raw) != stock(model, "Once")
    assert whole(PagedLLM(model, tokenizer=TOKENIZER, max_tokens=8, apply_chat_template=False).invoke("Once")) == whole(
        raw
    )
    assert whole(llm.invoke("<s>user: Once</s>assistant:")) == stock(model, "Once")


SHAPES = {
    "batch": lambda llm: llm.batch(QUESTIONS),
    "batch with exceptions": lambda llm: llm.batch(QUESTIONS, return_exceptions=True),
    "abatch": lambda llm: asyncio.run(llm.abatch(QUESTIONS)),
    "abatch with exceptions": lambda llm: asyncio.run(llm.abatch(QUESTIONS, return_exceptions=True)),
    "generate": lambda llm: [g.text for (g,) in llm.generate(for_generate(llm, QUESTIONS)).generations],
    "agenerate": lambda llm: [g.text for (g,) in asyncio.run(llm.agenerate(for_generate(llm, QUESTIONS))).generations],
    "bind": lambda llm: llm.bind(max_new_tokens=8).batch(QUESTIONS),
    "chain": lambda llm: (ChatPromptTemplate(["{q}"]) | llm | StrOutputParser()).batch([{"q": q} for q in QUESTIONS]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_enters_the_engine_at_once(make, model, shape):
    with gate() as held:
        held.opened.set()
        replies = SHAPES[shape](make())
    assert (held.submitted, pagedllm.stats(model).peak_running) == (1, 64)
    assert [whole(replies[i]) for i in (0, 37, 63)] == [stock(model, QUESTIONS[i]) for i in (0, 37, 63)]


CAPPED = {
    "assign": lambda llm, inputs, config: RunnablePassthrough.assign(a=(lambda x: x["q"]) | llm).batch(inputs, config),
    "parallel": lambda llm, inputs, config: RunnableParallel(a=(lambda x: x["q"]) | llm).batch(inputs, config),
    "lambda": lambda llm, inputs, config: RunnableLambda(lambda x: llm.invoke(x["q"])).batch(inputs, config),
    "as completed": lambda llm, inputs, config: list(llm.batch_as_completed([x["q"] for x in inputs], config)),
}


@pytest.mark.parametrize("shape", CAPPED)
def test_max_concurrency_lifts_langchains_own_cap(make, model, shape):
    inputs = [{"q": question} for question in QUESTIONS[:40]]  # its thread pools have at most 32
    with gate() as held, ThreadPoolExecutor(1) as thread:
        call = thread.submit(CAPPED[shape], make(), inputs, {"max_concurrency": 40})
        tiny.eventually(lambda: held.submitted == 40)
        held.opened.set()
        call.result()
    assert pagedllm.stats(model).peak_running == 40


def test_max_concurrency_is_a_limit(make, model):
    make().batch(QUESTIONS[:9], {"max_concurrency": 3})
    assert pagedllm.stats(model).peak_running <= 3


def test_async_calls_share_steps_and_leave_the_loop_ticking(make, model):
    llm = make()
    assigned = RunnablePassthrough.assign(a=RunnableLambda(lambda x: x["q"]) | llm)

    async def main(held):
        threads = threading.active_count()
        calls = asyncio.gather(
            *(llm.ainvoke(question) for question in QUESTIONS[:40]),
            *(collect(llm.astream(question)) for question in QUESTIONS[:40]),
            assigned.abatch([{"q": question} for question in QUESTIONS[:40]]),
        )
        await until(lambda: held.submitted == 120)
        assert threading.active_count() - threads < 40
        held.opened.set()
        await calls

    with gate() as held:
        asyncio.run(main(held))
    assert pagedllm.stats(model).peak_running == 120


@pytest.mark.parametrize("asynchronous", [False, True])
def test_each_input_has_its_own_error_and_callbacks(make, model, asynchronous):
    llm, handlers = make(), [Events() for _ in range(4)]
    configs = [{"callbacks": [handler], "tags": [str(i)]} for i, handler in enumerate(handlers)]
    inputs = ["One", TOO_LONG, 3, "Four"]
    if asynchronous:
        one, long, wrong, four = asyncio.run(llm.abatch(inputs, configs, return_exceptions=True))
    else:
        one, long, wrong, four = llm.batch(inputs, configs, return_exceptions=True)
    assert [whole(one), whole(four)] == [stock(model, "One"), stock(model, "Four")]
    assert "max_model_len is 1,024" in str(long)
    assert isinstance(wrong, ValueError)
    assert [h.seen for h in handlers] == [
        [("start", "0"), "end"],
        [("start", "1"), type(long)],
        [],
        [("start", "3"), "end"],
    ]
    assert handlers[3].result.text == text(four)


def test_an_error_is_raised_and_ends_every_run(make):
    llm, events = make(), Events()
    with pytest.raises(InvalidRequestError, match="prompt 1 has"):
        llm.batch(["One", TOO_LONG], {"callbacks": [events]})
    with pytest.raises(InvalidRequestError, match="prompt 1 has"):
        asyncio.run(llm.abatch(["One", TOO_LONG], {"callbacks": [events]}))
    assert sum(isinstance(event, type) for event in events.seen) == events.seen.count(("start",)) == 4
    with gate() as held:
        held.failure = RuntimeError("the device fell off the bus")
        held.opened.set()
        assert list(map(type, llm.batch(["One", "Two"], return_exceptions=True))) == [EngineError] * 2


def test_generate_reports_runs_usage_and_several_answers(make):
    llm, run_id = make(n=2, temperature=1.0), uuid.uuid4()
    result = llm.generate(for_generate(llm, ["One", "Two"]), run_id=run_id)
    assert [len({each.text for each in answers}) for answers in result.generations] == [2, 2]
    assert [run.run_id == run_id for run in result.run] == [True, False]
    prompt = len(TOKENIZER("user: One</s>assistant:")["input_ids"])
    counts = result.llm_output["token_usage"]
    assert (counts["prompt_tokens"], counts["completion_tokens"]) == (2 * prompt, 32)
    assert result.generations[0][0].generation_info["finish_reason"] == "length"
    with pytest.raises(UnsupportedError, match="n is 2"):
        list(llm.stream("One"))


def test_set_seed_reproduces_a_sampled_batch(make):
    llm, runs = make(temperature=1.0), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(list(map(text, llm.batch(["Same"] * 12))))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) > 6


def test_streams_hold_no_part_of_a_stop_string_or_character(make):
    script = pagedllm.StructuredOutputsParams(choice=["茶馆🙂开门。完了"])
    llm, events = make(max_tokens=60, structured_outputs=script, stop="。完"), Events()
    chunks = list(map(text, llm.stream("Hi", {"callbacks": [events]})))
    assert [chunk for chunk in chunks if chunk] == list("茶馆🙂开门")
    assert events.tokens == chunks
    assert events.result.generation_info["finish_reason"] == "stop"
    assert "".join(map(text, llm.stream("Hi", stop=[]))) == "茶馆🙂开门。完了"  # and no end token's text


def test_every_end_token_of_the_generation_config_is_honoured(make, model):
    ids = TOKENIZER.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    expected = stock(model, "Hi", 4)
    model.generation_config.eos_token_id = [tiny.EOS, tiny.solo(model, ids, 5)[-1]]
    llm = make(max_tokens=30)
    replies = [llm.invoke("Hi"), asyncio.run(llm.ainvoke("Hi")), "".join(map(text, llm.stream("Hi")))]
    assert list(map(text, replies)) == [expected] * 3
    assert pagedllm.stats(model).generated_tokens == 3 * 5


@pytest.mark.parametrize("act", ["raise", "stall", "call"])
def test_a_callback_harms_only_its_caller(make, model, act):
    llm, reached, resumed = make(), threading.Event(), threading.Event()

    class Handler(BaseCallbackHandler):
        raise_error = True

        def on_llm_new_token(self, token, **others):
            reached.set()
            if act == "raise":
                raise KeyError("mine")
            assert resumed.wait(60) if act == "stall" else text(llm.invoke("Ho")) == other

    other = stock(model, "Ho")
    with ThreadPoolExecutor(1) as thread:
        streamed = thread.submit(lambda: "".join(map(text, llm.stream("Hi", {"callbacks": [Handler()]}))))
        assert reached.wait(60)
        try:
            assert text(llm.invoke("Ho")) == other
            tiny.eventually(lambda: pagedllm.stats(model).pages_in_use == 0)
        finally:
            resumed.set()
    assert isinstance(streamed.exception(), KeyError) if act == "raise" else streamed.result() == stock(model, "Hi")


def test_per_call_settings_win_only_where_given(make):
    llm = make(max_tokens=30, structured_outputs=pagedllm.StructuredOutputsParams(choice=["abcdef"]), stop=["e"])
    assert text(llm.invoke("Hi", stop=None, max_tokens=None)) == "abcd"
    assert text(llm.invoke("Hi", stop=["c"])) == "ab"
    assert text(llm.invoke("Hi", pipeline_kwargs={"max_new_tokens": 3})) == "abc"
    with pytest.raises(InvalidRequestError, match="temprature"):
        llm.invoke("Hi", temprature=0)


def test_logprobs_are_stocks(make, model):
    llm, events = make(logprobs=True, top_logprobs=2), Events()
    prompt = TOKENIZER("user: Hi</s>assistant:")["input_ids"]
    expected = tiny.stock_logprobs(model, prompt + tiny.solo(model, prompt, 8))[len(prompt) - 1 : -1].topk(2).values
    for call in (llm.invoke, lambda *arguments: list(llm.stream(*arguments))):
        call("Hi", {"callbacks": [events]})
        content = events.result.generation_info["logprobs"]["content"]
        actual = torch.tensor([[each["logprob"] for each in token["top_logprobs"]] for token in content])
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    llm.invoke("Hi", {"callbacks": [events]}, logprobs=False)
    assert "logprobs" not in events.result.generation_info


def test_counts_and_window_are_the_models(make):
    assert make().get_num_tokens("茶馆") == 6
    assert make().context_window == 1024


@pytest.mark.parametrize("how", ["close", "aclose", "ainvoke", "abatch"])
def test_closing_or_cancelling_cancels_the_request(make, model, how):
    llm = make(max_tokens=900)
    llm.invoke("Warm", max_tokens=1)

    async def main(held):
        if how.endswith("close"):
            held.opened.set()
        if how == "close":
            next(stream := llm.stream("Hi"))
            stream.close()
        elif how == "aclose":
            await anext(stream := llm.astream("Hi"))
            await stream.aclose()
        else:
            task = asyncio.create_task(llm.ainvoke("Hi") if how == "ainvoke" else llm.abatch(["Hi", "Ho"]))
            await until(held.reached.is_set)
            task.cancel()
            await asyncio.sleep(0)
            held.opened.set()
            with pytest.raises(asyncio.CancelledError):
                await task
        await until(lambda: pagedllm.stats(model).pages_in_use == 0)

    with gate() as held:
        asyncio.run(main(held))
    assert pagedllm.stats(model).generated_tokens < 900


def generated(model, call):
    before = pagedllm.stats(model).generated_tokens
    call()
    return pagedllm.stats(model).generated_tokens - before


def test_the_cache_answers_hits_and_the_engine_the_rest(make, model):
    llm = make(cache=InMemoryCache())
    first = llm.invoke("Question 1?")
    assert generated(model, lambda: llm.batch(QUESTIONS[:4])) == 3 * 8
    assert generated(model, lambda: asyncio.run(llm.abatch(QUESTIONS[:6], return_exceptions=True))) == 2 * 8
    assert generated(model, lambda: llm.generate(for_generate(llm, QUESTIONS[:6]))) == 0
    assert text(llm.batch(QUESTIONS[:2])[1]) == text(first)


def test_the_cache_tells_apart_all_that_changes_an_answer(make, model):
    set_llm_cache(InMemoryCache())
    try:
        llm = make()
        llm.invoke("Human: Hi")
        assert generated(model, lambda: make().invoke("Human: Hi")) == 0
        assert generated(model, lambda: llm.bind(max_tokens=3).invoke("Human: Hi")) == 3
        assert generated(model, lambda: make(max_tokens=4).invoke("Human: Hi")) == 4
        assert generated(model, lambda: llm.invoke([("human", "Hi")])) == 8
        other = tiny.model(seed=1)
        assert whole(make(model=other).invoke("Human: Hi")) == stock(other, "Human: Hi")
        model.load_state_dict(tiny.model(seed=2).state_dict())
        assert whole(llm.invoke("Human: Hi")) == stock(model, "Human: Hi")
    finally:
        set_llm_cache(None)


def test_configurable_fields_keep_the_loaded_model(make, model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    llm = make(model=tmp_path / "model", tokenizer=None).configurable_fields(max_tokens=ConfigurableField("length"))
    assert whole(llm.invoke("Hi", {"configurable": {"length": 5}})) == stock(model, "Hi", 5)
    (tmp_path / "model").rename(tmp_path / "gone")
    assert whole(llm.invoke("Hi", {"configurable": {"length": 12}})) == stock(model, "Hi", 12)
