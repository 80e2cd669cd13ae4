"""The workloads of real text.

The model answers each once, untimed. So every contender gets the same prompts, and each answer ends where the
model would end it: what follows an end token is mostly loops, which would flatter speculation.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pagedllm.backend.control import disable
from pagedllm.bench import texts
from pagedllm.bench.workloads import Workload
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

_COPIED_RUN = 4


class Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]
    text: str

    @property
    def copied(self) -> int:
        """How many of the answer's tokens lie in a run of `_COPIED_RUN` that has come before."""
        tokens, seen, places = self.prompt + self.answer, set(), set[int]()
        for first in range(len(tokens) - _COPIED_RUN + 1):
            run = tuple(tokens[first : first + _COPIED_RUN])
            if run in seen and first >= len(self.prompt):
                places.update(range(first, first + _COPIED_RUN))
            seen.add(run)
        return len(places)


class TextWorkloads:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def build(self, name: str) -> tuple[Workload, float]:
        """The workload, and the share of its answers' tokens that are copied."""
        match name:
            case "rag":
                found = self._on_the_handbook[::2]
            case "quotes":
                found = sorted(self._on_the_handbook, key=_copied_share)[-5:]
            case "unmatched":
                found = sorted(self._open_ended, key=_copied_share)[:2]
            case "draft":
                found = self._open_ended[:3]
            case _:
                found = self._conversations()
        prompts, lengths = [one.prompt for one in found], [len(one.answer) for one in found]
        shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))))
        at_once = len(texts.CONVERSATIONS) if name == "chat" else 1
        workload = Workload(name, prompts, lengths, shared, at_once, speculative=True)
        return workload, sum(one.copied for one in found) / sum(lengths)

    @cached_property
    def _on_the_handbook(self) -> list[Exchange]:
        asks = [texts.ASK.format(context_str=texts.HANDBOOK, query_str=question) for question in texts.QUESTIONS]
        return self._answer([[{"role": "user", "content": ask}] for ask in asks], 64)

    @cached_property
    def _open_ended(self) -> list[Exchange]:
        return self._answer([[{"role": "user", "content": ask}] for ask in texts.OPEN_REQUESTS], 40)

    def _conversations(self) -> list[Exchange]:
        histories = [[{"role": "system", "content": texts.SYSTEM}] for _ in texts.CONVERSATIONS]
        found: list[Exchange] = []
        for turn in zip(*texts.CONVERSATIONS, strict=True):
            for history, said in zip(histories, turn, strict=True):
                history.append({"role": "user", "content": said})
            replies = self._answer(histories, 40)
            for history, reply in zip(histories, replies, strict=True):
                history.append({"role": "assistant", "content": reply.text})
            found += replies
        return found

    def _answer(self, chats: Sequence[list[dict[str, str]]], most: int) -> list[Exchange]:
        disable(self._model)
        with LLM(self._model, self._tokenizer) as llm:
            outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=most), use_tqdm=False)
        return [Exchange(one.prompt_token_ids, one.outputs[0].token_ids, one.outputs[0].text) for one in outputs]


def _copied_share(exchange: Exchange) -> float:
    return exchange.copied / len(exchange.answer)
