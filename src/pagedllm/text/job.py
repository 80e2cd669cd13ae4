"""One prompt of `LLM`: its `n` requests, and the outputs made from them."""

import itertools
from dataclasses import dataclass
from typing import Any

from pagedllm.engine.call import salted
from pagedllm.engine.limits import Limits
from pagedllm.engine.request import Request, Update
from pagedllm.errors import InvalidRequestError
from pagedllm.outputs import CompletionOutput, Logprob, RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.step import TokenLogprobs
from pagedllm.text.detokenizer import Detokenizer
from pagedllm.text.grammar import Grammars, reading, structure_grammar
from pagedllm.text.prompts import Encoded, require_tokenizer
from pagedllm.text.requests import check_settings, make_request
from pagedllm.text.tool_calls import CallReader, call_reader
from pagedllm.text.tool_grammar import call_grammar

_numbers = itertools.count()


@dataclass(frozen=True)
class Setting:
    """What the jobs of one call share."""

    tokenizer: Any
    limits: Limits
    end_tokens: frozenset[int]
    salt: bytes
    streams: bool
    grammars: Grammars


@dataclass(slots=True)
class _Answer:
    """How far a request has been read."""

    index: int
    reader: CallReader | None
    detokenizer: Detokenizer | None = None  # only while it is being read
    read: int = 0
    logprob: float = 0.0


class Job:
    def __init__(self, setting: Setting, name: str, prompt: Encoded, params: SamplingParams, seed: int) -> None:
        """`seed` serves where `params` has none. Raises `InvalidRequestError` for what could never run."""
        self._id = str(next(_numbers))
        self._setting = setting
        self._prompt = prompt
        self._params = params
        self._live = params.n
        limits, length = setting.limits, len(prompt.tokens)
        limits.check_prompt(name, prompt.tokens)
        check_settings(name, params, setting.tokenizer, limits)
        wanted = params.max_tokens or max(1, limits.pool_tokens + 1 - length)
        max_tokens = min(wanted, limits.max_model_len - length)
        limits.check_fits(name, length, max_tokens)

        self._stop_tokens = frozenset(params.stop_token_ids or ()) | (
            frozenset() if params.ignore_eos else setting.end_tokens
        )
        seed = seed if params.seed is None else int(params.seed)
        grammar = self._grammar(name)
        self._answers: dict[Request, _Answer] = {}
        for index in range(params.n):
            reader = None if prompt.offer is None else call_reader(setting.tokenizer, prompt.offer, prompt.text or "")
            request = self._request(index, max_tokens, seed, reader)
            request.constraint = None if grammar is None else setting.grammars.matcher(name, grammar)
            self._answers[request] = _Answer(index, reader)
        self.requests = list(self._answers)

    def output(self) -> RequestOutput:
        """The whole result, once every request has ended."""
        return self._wrap([self._read(Update(request, request.generated, True)) for request in self.requests], True)

    def delta(self, update: Update) -> RequestOutput:
        first = update.request is self.requests[0] and not self._answers[update.request].read
        return self._wrap([self._read(update)], first)

    def _grammar(self, name: str) -> str | None:
        offer, structure = self._prompt.offer, self._params.structured_outputs
        if structure is not None:
            if offer is not None:
                raise InvalidRequestError(
                    f"{name} has both tools and structured_outputs, which would forbid every call. "
                    'Drop one, or set tool_choice="none".'
                )
            require_tokenizer(self._setting.tokenizer, "structured_outputs")
            return structure_grammar(name, structure)
        if offer is None or not offer.forced:
            return None
        with reading(name):
            return call_grammar(self._setting.tokenizer, offer, self._prompt.form)

    def _request(self, index: int, max_tokens: int, seed: int, reader: CallReader | None) -> Request:
        params, setting = self._params, self._setting
        request = make_request(self._prompt.tokens, params, setting.tokenizer, max_tokens, self._stop_tokens)
        request.seed = seed + (index << 48)  # far from the seeds of neighbouring prompts
        request.prompt_alternatives = None if index else params.prompt_logprobs
        request.salt, request.streams = salted(setting.salt, params.cache_salt), setting.streams
        # The engine gets a detokenizer of its own, so that it stops at once and shares nothing with the reader.
        if params.stop and (watcher := self._detokenizer(reader)) is not None:
            request.stop_check = watcher.add
        return request

    def _detokenizer(self, reader: CallReader | None) -> Detokenizer | None:
        if self._setting.tokenizer is None:
            return None
        params, shown = self._params, None if reader is None else reader.special
        return Detokenizer(self._setting.tokenizer, self._prompt.tokens, params.stop or (), params.min_tokens, shown)

    def _read(self, update: Update) -> CompletionOutput:
        request = update.request
        if update.ended and request.error is not None:
            raise request.error
        answer = self._answers[request]
        new, answer.read = slice(answer.read, update.generated), update.generated
        tokens = request.tokens[request.prompt_length + new.start : request.prompt_length + new.stop].tolist()
        self._live -= update.ended
        stopped = update.ended and tokens[-1] in self._stop_tokens
        output = CompletionOutput(
            answer.index, "", tokens, request.finish_reason if update.ended else None, None, None, None
        )

        answer.detokenizer = answer.detokenizer or self._detokenizer(answer.reader)
        if answer.detokenizer is not None:
            for token in tokens[:-1] if stopped else tokens:
                answer.detokenizer.add(token)
            if update.ended:
                answer.detokenizer.finish()
            output.text, output.stop_reason = answer.detokenizer.take(), answer.detokenizer.stop_string
        if update.ended:
            answer.detokenizer = None
        output.content = output.text
        if answer.reader is not None:
            output.text = answer.reader.read(output.text)
            if update.ended:
                output.text += answer.reader.finish(truncated=not stopped)
                output.tool_calls = answer.reader.calls
                if output.tool_calls and output.finish_reason == "stop":
                    output.finish_reason = "tool_calls"
            output.content = output.text
        if stopped and tokens[-1] in (self._params.stop_token_ids or ()):
            output.stop_reason = tokens[-1]
        if self._params.logprobs is not None:
            output.logprobs = [self._describe(found) for found in request.logprobs[new]]
            for token, found in zip(tokens, output.logprobs, strict=True):
                answer.logprob += found[token].logprob
            output.cumulative_logprob = answer.logprob
        return output

    def _wrap(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        first = self.requests[0]
        scores: list[dict[int, Logprob] | None] | None = None
        if with_prompt_logprobs and self._params.prompt_logprobs is not None:
            scores = [None, *map(self._describe, first.prompt_logprobs)]
        return RequestOutput(
            self._id, self._prompt.text, self._prompt.tokens, scores, first.cached_tokens or 0, outputs, not self._live
        )

    def _describe(self, found: TokenLogprobs) -> dict[int, Logprob]:
        tokenizer = self._setting.tokenizer
        return {
            token: Logprob(logprob, rank, None if tokenizer is None else tokenizer.decode([token]))
            for token, (logprob, rank) in found.items()
        }
