"""What the soak's callers do: each way of asking for an answer, of giving up on one, and of asking wrongly."""

import asyncio
import contextlib
import copy
import random
import string
from dataclasses import dataclass

import pytest
import torch
from transformers import pipeline

import pictures
import tiny
from pagedllm import InvalidRequestError, LoRARequest
from soak_clients import Clients

MOST_TOKENS = 24
_UNWANTED_TOKENS = 150  # asked for by a caller that will give up
_OTHER_TOKENS = 6  # of an answer with an adapter, a carried cache or a picture
_BEAMS = {"num_beams": 3, "max_new_tokens": 6}


@dataclass
class Question:
    text: str
    ids: list[int]
    answer: list[int]  # stock's
    beams: list[int]
    # Each of these has the same first tokens as `ids`, but other keys and values, and comes with stock's answer.
    adapted: list[tuple[LoRARequest, list[int]]]
    carried: tuple[object, list[int]]
    pictured: list[tuple[dict, list[int]]]

    @property
    def chat(self):
        return [{"role": "user", "content": self.text}]

    @property
    def prompt(self):
        return {"prompt_token_ids": self.ids}


def takes_pictures(model):
    return hasattr(model.config, "vision_config")


def questions(model, tokenizer, adapters, count, seed):
    """Many begin alike. None has a near tie in its answer, which rounding could break either way.

    `adapters` has PEFT's own model for each `LoRARequest`.
    """
    rng = random.Random(seed)

    def words(length):
        return "".join(rng.choices(string.ascii_letters, k=length))

    def answer(model, inputs, tokens=_OTHER_TOKENS):
        output = model.generate(**inputs, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
        best = torch.cat(output.logits).topk(2).values
        gaps.append((best[:, 0] - best[:, 1]).min())
        return output.sequences[0, -tokens:].tolist()

    openings, found = ["", *(words(rng.randint(10, 45)) for _ in range(5))], []
    while len(found) < count:
        text = rng.choice(openings) + words(rng.randint(1, 30))
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids
        gaps, inputs = [], tiny.padded([ids])
        with torch.no_grad():
            cache = model(torch.tensor([ids[:0:-1]])[:, :-2], use_cache=True)[tiny.CACHE]
        shown = [[*ids[:17], pictures.Picture(n), *ids] for n in (1, 2) if takes_pictures(model)]
        question = Question(
            text,
            ids,
            answer(model, inputs, MOST_TOKENS),
            tiny.solo(model, ids, **_BEAMS),
            [(request, answer(adapted, inputs)) for request, adapted in adapters],
            (cache, answer(model, {**inputs, tiny.CACHE: copy.deepcopy(cache)})),
            [(each := pictures.batch(model, [row]), answer(model, each)) for row in shown],
        )
        if min(gaps) > 1e-3:
            found.append(question)
    return found


class Calls(Clients):
    """Each public method takes a question and a length, and raises if it gets what stock would not give."""

    def __init__(self, model, llm):
        from llama_index.core.llms import ChatMessage

        from langchain_pagedllm import ChatPagedLLM, PagedLLM
        from llama_index.llms.pagedllm import PagedLLM as IndexLLM

        self._model, self._llm, self._tokenizer = model, llm, llm.get_tokenizer()
        self._pipeline = pipeline("text-generation", model=model, tokenizer=self._tokenizer, device="cpu")
        self._text_chain, self._chat_chain = PagedLLM(llm, ignore_eos=True), ChatPagedLLM(llm, ignore_eos=True)
        self._index = IndexLLM(llm, ignore_eos=True, set_global_tokenizer=False)
        self._message = ChatMessage

    def generate(self, question, length):
        assert self._generate(question.ids, max_new_tokens=length) == question.answer[:length]

    def generate_beams(self, question, length):
        assert self._generate(question.ids, **_BEAMS) == question.beams

    def generate_streamer(self, question, length):
        self._generate(question.ids, max_new_tokens=length, streamer=(streamer := tiny.Recorder()))
        assert streamer.calls == [[question.ids], *([token] for token in question.answer[:length]), "end"]

    def generate_carried(self, question, length):
        cache, answer = copy.deepcopy(question.carried)
        # Without positions, stock's Qwen-VL shifts them as for the last image that any thread has shown the model.
        given = {tiny.CACHE: cache, "position_ids": torch.arange(len(question.ids))[None]}
        assert self._generate(question.ids, max_new_tokens=len(answer), **given) == answer
        assert cache.get_seq_length() == len(question.ids) + len(answer) - 1

    def generate_pictures(self, question, length):
        for inputs, answer in question.pictured:
            output = self._model.generate(**inputs, max_new_tokens=len(answer), backend="paged")
            assert output[0, -len(answer) :].tolist() == answer

    def pipeline(self, question, length):
        settings = {"max_new_tokens": length, "do_sample": False, "return_tensors": True, "backend": "paged"}
        for (output,) in self._pipeline([question.chat] * 2, eos_token_id=[tiny.VOCAB], **settings):
            assert output["generated_token_ids"] == question.ids + question.answer[:length]

    def llm_generate(self, question, length):
        self._same(question, length, self._llm.generate(question.prompt, tiny.greedy(length)))

    def llm_next_turn(self, question, length):
        self.llm_generate(question, length)
        prompt = {"prompt_token_ids": question.ids + question.answer[: length - 1]}
        (output,) = self._llm.generate(prompt, tiny.greedy(MOST_TOKENS - length + 1))
        assert output.outputs[0].token_ids == question.answer[length - 1 :]

    def llm_adapters(self, question, length):
        requests, answers = zip(*question.adapted, strict=True)
        prompts, params = [question.prompt] * len(requests), tiny.greedy(_OTHER_TOKENS)
        outputs = self._llm.generate(prompts, params, lora_request=list(requests), use_tqdm=False)
        assert tuple(output.outputs[0].token_ids for output in outputs) == answers

    def llm_chat(self, question, length):
        self._same(question, length, self._llm.chat(question.chat, tiny.greedy(length)))

    def llm_stream(self, question, length):
        self._same(question, length, self._llm.stream(question.chat, tiny.greedy(length)))

    async def llm_agenerate(self, question, length):
        self._same(question, length, await self._llm.agenerate(question.prompt, tiny.greedy(length)))

    async def llm_achat(self, question, length):
        self._same(question, length, await self._llm.achat(question.chat, tiny.greedy(length)))

    async def llm_astream(self, question, length):
        self._same(question, length, [each async for each in self._llm.astream(question.chat, tiny.greedy(length))])

    def langchain_invoke(self, question, length):
        self._same_text(question, length, self._text_chain.invoke(question.text, max_tokens=length))

    def langchain_batch(self, question, length):
        for message in self._chat_chain.batch([question.text] * 2, max_tokens=length):
            self._same_text(question, length, message.content)

    async def langchain_astream(self, question, length):
        chunks = [chunk.content async for chunk in self._chat_chain.astream(question.text, max_tokens=length)]
        self._same_text(question, length, "".join(chunks))

    def llamaindex_stream(self, question, length):
        deltas = [each.delta for each in self._index.stream_complete(question.text, max_tokens=length)]
        self._same_text(question, length, "".join(deltas))

    async def llamaindex_achat(self, question, length):
        response = await self._index.achat([self._message(question.text)], max_tokens=length)
        self._same_text(question, length, response.message.content or "")

    def close_stream(self, question, length):
        with contextlib.closing(self._llm.stream(question.chat, tiny.greedy(_UNWANTED_TOKENS))) as stream:
            self._same(question, 1, [next(stream)], whole=False)

    def drop_stream(self, question, length):
        cycle = [self._chat_chain.stream(question.text, max_tokens=_UNWANTED_TOKENS)]
        cycle.append(cycle)  # so that the collector closes it, on any thread at any moment
        next(cycle[0])

    async def drop_astream(self, question, length):
        await anext(self._llm.astream(question.chat, tiny.greedy(_UNWANTED_TOKENS)))

    async def cancel_task(self, question, length):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._llm.agenerate(question.prompt, tiny.greedy(_UNWANTED_TOKENS)), length / 100)

    def raise_in_callback(self, question, length):
        def interrupt(input_ids, scores):
            if input_ids.shape[1] == len(question.ids) + length // 4:
                raise KeyboardInterrupt
            return scores

        with pytest.raises(KeyboardInterrupt):
            self._generate(question.ids, max_new_tokens=MOST_TOKENS, logits_processor=[interrupt])

    def bad_generate(self, question, length):
        with pytest.raises(InvalidRequestError, match="outside the model's vocabulary"):
            self._generate([*question.ids, 10**6], max_new_tokens=length)

    async def bad_prompt_in_batch(self, question, length):
        prompts = ["x" * 5000, question.prompt]
        bad, good = await self._llm.agenerate(prompts, tiny.greedy(length), return_exceptions=True, use_tqdm=False)
        assert isinstance(bad, InvalidRequestError)
        if isinstance(good, Exception):
            raise good
        self._same(question, length, [good])

    def _generate(self, ids, **arguments):
        inputs = torch.tensor([ids])
        output = self._model.generate(inputs, attention_mask=torch.ones_like(inputs), backend="paged", **arguments)
        return output[0, len(ids) :].tolist()

    def _same(self, question, length, outputs, whole=True):
        tokens = [token for output in outputs for token in output.outputs[0].token_ids]
        assert (tokens if whole else tokens[:length]) == question.answer[:length]

    def _same_text(self, question, length, text):
        # A character that the length cuts in half is dropped.
        expected = self._tokenizer.decode(question.answer[:length], skip_special_tokens=True)
        assert text.rstrip("\ufffd") == expected.rstrip("\ufffd")
