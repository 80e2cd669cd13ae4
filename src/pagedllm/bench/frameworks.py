"""Questions on one context through LangChain and LlamaIndex, beside their own Hugging Face wrappers.

The frameworks are imported where they are used, since they are extras.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers import pipeline

from pagedllm.backend.control import disable
from pagedllm.bench.report import Report
from pagedllm.bench.texts import ASK, HANDBOOK, QUESTIONS
from pagedllm.bench.timing import Timed, best_in_turns, timed
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

Ask = Callable[[Sequence[str], str], list[str]]  # from questions and their context to answers


class Shape(NamedTuple):
    label: str
    ours: Ask
    theirs: Ask


def direct(model: Any, tokenizer: Any, length: int) -> Ask:
    def ask(questions: Sequence[str], context: str) -> list[str]:
        chats = [[{"role": "user", "content": ASK.format(context_str=context, query_str=q)}] for q in questions]
        params = SamplingParams(temperature=0, max_tokens=length, min_tokens=length)
        return [output.outputs[0].text for output in llm.chat(chats, params, use_tqdm=False)]

    llm = LLM(model, tokenizer)
    return ask


def langchain(model: Any, tokenizer: Any, length: int) -> Iterator[Shape]:
    from langchain_core.prompts import PromptTemplate
    from langchain_huggingface import HuggingFacePipeline

    from langchain_pagedllm import PagedLLM

    def through(template: str, llm: Any) -> Ask:
        chain = PromptTemplate.from_template(template) | llm
        return lambda questions, context: chain.batch([{"context_str": context, "query_str": q} for q in questions])

    # At its best: one padded batch, and the chat template written out by hand.
    padding = copy.deepcopy(tokenizer)
    padding.padding_side, padding.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    settings = {"batch_size": 64, "return_full_text": False, "add_special_tokens": False, **_decoding(length)}
    theirs = pipeline("text-generation", model=model, tokenizer=padding, device=model.device, **settings)
    turn = [{"role": "user", "content": ASK}]
    templated = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    yield Shape(
        "LangChain, chain.batch",
        through(ASK, PagedLLM(model=model, tokenizer=tokenizer, **_decoding(length))),
        through(templated, HuggingFacePipeline(pipeline=theirs, batch_size=64)),
    )


def llama_index(model: Any, tokenizer: Any, length: int) -> Iterator[Shape]:
    from llama_index.core import PromptTemplate, SummaryIndex
    from llama_index.core.schema import TextNode
    from llama_index.llms.huggingface import HuggingFaceLLM

    from llama_index.llms.pagedllm import PagedLLM

    def through(llm: Any, gathered: bool) -> Ask:
        def ask(questions: Sequence[str], context: str) -> list[str]:
            index = SummaryIndex([TextNode(text=context)])
            engine = index.as_query_engine(llm=llm, text_qa_template=PromptTemplate(ASK))

            async def gather() -> list[Any]:
                return await asyncio.gather(*map(engine.aquery, questions))

            return list(map(str, asyncio.run(gather()) if gathered else map(engine.query, questions)))

        return ask

    settings = {"max_new_tokens": length, "generate_kwargs": {"min_new_tokens": length, "do_sample": False}}
    ours, theirs = (
        kind(model=model, tokenizer=tokenizer, is_chat_model=True, **settings) for kind in (PagedLLM, HuggingFaceLLM)
    )
    yield Shape("LlamaIndex, gathered aquery", through(ours, True), through(theirs, True))
    yield Shape("LlamaIndex, a loop of query", through(ours, False), through(theirs, False))


def time_answers(model: Any, ask: Ask, questions: Sequence[str]) -> Timed[list[str]]:
    disable(model)
    ask(["Why?"], "No.")
    return timed(lambda: [answer.strip() for answer in ask(questions, HANDBOOK)])


def compare(model: Any, tokenizer: Any, repeats: int, report: Report) -> None:
    def best(asks: list[Ask], times: int) -> list[Timed[list[str]]]:
        return best_in_turns([partial(time_answers, model, ask, QUESTIONS) for ask in asks], times)

    bare = direct(model, tokenizer, 32)
    for framework in (langchain, llama_index):
        try:
            found = list(framework(model, tokenizer, 32))
        except ImportError as error:
            report.put(("frameworks", framework.__name__), {"absent": str(error)})
            report.say(f"  skipped: {error}")
            continue
        for shape in found:
            (plain, ours), (theirs,) = best([bare, shape.ours], repeats), best([shape.theirs], 1)
            same = sum(a == b for a, b in zip(ours.result, theirs.result, strict=True))
            figures = {"pagedllm": ours.seconds, "LLM": plain.seconds, "wrapper": theirs.seconds, "equal_answers": same}
            report.put(("frameworks", shape.label), figures)
            report.say(
                f"  {shape.label:<28}pagedllm {ours.seconds:6.2f} s, {ours.seconds / plain.seconds:.2f}x LLM's time; "
                f"Hugging Face wrapper {theirs.seconds:6.2f} s: {theirs.seconds / ours.seconds:.2f}x as fast; "
                f"{same} of {len(ours.result)} answers equal"
            )


def _decoding(length: int) -> dict[str, Any]:
    return {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
