"""What chains, agents and their helpers expect of a model."""

import asyncio
import pickle

import pytest

import tiny
from pagedllm import InvalidRequestError, StructuredOutputsParams
from pagedllm.text import batch

pytest.importorskip("langchain_core")

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage, trim_messages
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import PromptTemplate
from langchain_core.runnables import RunnableGenerator, RunnableParallel, RunnablePassthrough
from pydantic import BaseModel

from langchain_pagedllm import ChatPagedLLM, PagedLLM

# It has a system prompt of its own, and rejects all but a user's question after alternating turns.
STRICT = (
    "{% if messages[0].role != 'system' %}You are a helpful assistant.{% endif %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% else %}{{ raise_exception('No question') }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
)


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(params=[PagedLLM, ChatPagedLLM])
def make(request, model):
    return lambda **arguments: request.param(model, tokenizer=tiny.tokenizer(), ignore_eos=True, **arguments)


@pytest.fixture
def chat(model):
    return ChatPagedLLM(model, tokenizer=tiny.tokenizer())


async def collect(stream):
    return [chunk async for chunk in stream]


def test_the_profile_is_the_models_and_loads_nothing_early(chat):
    assert (chat.profile["max_input_tokens"], chat.profile["image_inputs"]) == (1023, False)
    assert pickle.loads(pickle.dumps(ChatPagedLLM("./not loaded"))).model_name == "./not loaded"
    assert ChatPagedLLM("./not loaded", profile={"max_input_tokens": 7}).profile == {"max_input_tokens": 7}
    middleware = pytest.importorskip("langchain.agents.middleware")
    middleware.SummarizationMiddleware(chat, trigger=("fraction", 0.8))  # which refuses a model without one


def test_overflow_is_langchains_error(make):
    llm, long = make(max_tokens=2), "x" * 2000
    for call in (
        lambda: llm.invoke(long),
        lambda: llm.invoke(long * 100),
        lambda: llm.batch(["Hi", long]),
        lambda: list(llm.stream(long)),
        lambda: asyncio.run(llm.abatch(["Hi", long])),
        lambda: asyncio.run(collect(llm.astream(long))),
    ):
        with pytest.raises(ContextOverflowError):
            call()
    assert isinstance(llm.batch(["Hi", long], return_exceptions=True)[1], ContextOverflowError)
    with pytest.raises(InvalidRequestError) as other:
        llm.invoke("Hi", stop_token_ids=[9999])
    assert not isinstance(other.value, ContextOverflowError)


@pytest.mark.parametrize("template", [tiny.tokenizer().chat_template, STRICT], ids=["plain", "strict"])
def test_trim_messages_keeps_all_that_fits(chat, template):
    chat.chat_template_kwargs = {"chat_template": template}
    system, turns = SystemMessage("Hush."), [HumanMessage("A"), AIMessage("B"), HumanMessage("C"), AIMessage("D")]
    turns.append(HumanMessage("Why?"))
    for kept in ([system, *turns[4:]], [system, *turns[2:]]):
        room = chat.invoke(kept, max_tokens=1).usage_metadata["input_tokens"]
        settings = {"token_counter": chat, "include_system": True, "start_on": "human"}
        assert trim_messages([system, *turns], max_tokens=room, **settings) == kept
        assert len(trim_messages([system, *turns], max_tokens=room - 1, **settings)) < len(kept)
    call = AIMessage("", tool_calls=[{"name": "go", "args": {"to": "x" * 50}, "id": "1"}])
    assert chat.get_num_tokens_from_messages([ToolMessage("y" * 50, tool_call_id="1"), call, turns[0]]) > 100


class Note(BaseModel):
    text: str


def test_a_structured_stream_grows(chat):
    script = StructuredOutputsParams(choice=['{"text": "abc"}'])
    parser = chat.with_structured_output(Note).last
    notes = list((chat.bind(structured_outputs=script) | parser).stream("Hi"))
    assert notes == [Note(text=text) for text in ("", "a", "ab", "abc")]

    schema = {"type": "object", "properties": {"text": {"const": "abc"}}, "required": ["text"]}
    as_dict = chat.with_structured_output(schema | {"additionalProperties": False})
    assert asyncio.run(collect(as_dict.astream("Hi"))) == [note.model_dump() for note in notes]
    assert list((as_dict | (lambda found: found["text"])).stream("Hi")) == ["abc"]
    with pytest.raises(OutputParserException, match="Raise max_tokens"):
        list((chat.bind(structured_outputs=script, max_tokens=12) | parser).stream("Hi"))


def shouted(chunks):
    for chunk in chunks:
        yield chunk.upper()


@pytest.mark.parametrize("more_steps", [None, RunnableGenerator(shouted), RunnablePassthrough()])
def test_closing_a_chains_stream_stops_the_model(make, more_steps):
    class Events(BaseCallbackHandler):
        tokens = ends = 0

        def on_llm_new_token(self, *arguments, **named):
            self.tokens += 1

        def on_llm_end(self, *arguments, **named):
            self.ends += 1

    llm, events = make(max_tokens=900), Events()
    chain = PromptTemplate.from_template("{q}") | llm.bind(top_k=5) | StrOutputParser()
    stream = (chain | more_steps if more_steps else chain).stream({"q": "Hi"}, {"callbacks": [events]})
    next(stream), next(stream)
    stream.close()
    assert (events.tokens, events.ends) == (2, 0)
    tiny.eventually(lambda: llm.stats().running == 0)


def test_a_stream_that_a_closing_chains_listener_begins_is_whole(make):
    llm, titles = make(max_tokens=10), []
    chain = llm | StrOutputParser()
    chunks = chain.with_listeners(on_end=lambda _: titles.append("".join(chain.stream("Title")))).stream("Hi")
    next(chunks)
    chunks.close()
    assert titles == [chain.invoke("Title")]


def test_a_branch_that_stops_early_cuts_no_other(make):
    def first(chunks):
        inner = StrOutputParser().transform(chunks)
        yield next(inner)
        inner.close()

    llm = make(max_tokens=30)
    chunks = (llm | RunnableParallel(first=RunnableGenerator(first), all=StrOutputParser())).stream("Hi")
    assert "".join(chunk.get("all", "") for chunk in chunks) == (llm | StrOutputParser()).invoke("Hi")


@pytest.mark.parametrize("more", [{}, {"timeout": 60}])
def test_a_batch_shows_progress_when_asked(make, capsys, monkeypatch, more):
    monkeypatch.setattr(batch, "_PROGRESS_AFTER_SECONDS", 0)
    monkeypatch.setattr("pagedllm.frameworks.running._PROGRESS_AFTER_SECONDS", 0)
    make(max_tokens=2, **more).batch(["a", "b", "c"])
    assert "3/3" not in capsys.readouterr().err
    make(max_tokens=2, show_progress=True, **more).batch(["a", "b", "c"])
    assert "3/3" in capsys.readouterr().err
