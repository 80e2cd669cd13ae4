"""Beam search with vLLM's scoring. Each step's requests start from the parked pages of the step before."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from pagedllm.devices import is_gpu
from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.request import Extension, Request
from pagedllm.engine.requests.spec import Spec, Wants
from pagedllm.errors import EngineError
from pagedllm.interrupts import then_surely
from pagedllm.outputs import BeamSearchOutput, BeamSearchSequence
from pagedllm.runner.capture_lock import only_waiting
from pagedllm.sampling_params import BeamSearchParams, SamplingParams
from pagedllm.step import TokenLogprobs
from pagedllm.text.job import Setting
from pagedllm.text.prompts import Encoded


class _Beam(NamedTuple):
    answer: tuple[int, ...] = ()
    logprob: float = 0.0
    candidates: tuple[TokenLogprobs, ...] = ()  # for each place of the answer


class Search:
    """The beams of one prompt."""

    def __init__(
        self, setting: Setting, name: str, prompt: Encoded, params: SamplingParams, beams: BeamSearchParams
    ) -> None:
        """`params` hold only the prompt's salt. Raises `InvalidRequestError` for what could never run."""
        limits, length = setting.limits, len(prompt.tokens)
        limits.check_prompt(name, prompt.tokens)
        self._steps = min(beams.max_tokens, limits.max_model_len - length)
        limits.check_fits(name, length, self._steps)
        self._setting, self._params, self._prompt = setting, beams, array("i", prompt.tokens)
        own_end = getattr(setting.tokenizer, "eos_token_id", None)
        self._ends = setting.end_tokens if own_end is None else {own_end}
        source = replace(setting.source(prompt, params), first_pass=length)
        self._spec = Spec(0, source=source, wants=Wants(last_logits=1))
        self._beams, self._ended = [_Beam()], list[_Beam]()
        self.requests = [Request(self._prompt[:], self._spec, Extension())]  # one for each beam, until it is done

    def advance(self, found: Sequence[TokenLogprobs]) -> None:
        """`found` holds the likeliest next tokens for each of `requests`."""
        width, going = self._params.beam_width, []
        for beam, parent, candidates in zip(self._beams, self.requests, found, strict=True):
            history = (*beam.candidates, candidates)
            for token, (logprob, _) in candidates.items():
                longer = _Beam((*beam.answer, token), beam.logprob + logprob, history)
                if self._stops(longer):
                    self._ended.append(longer)
                else:
                    going.append((longer, parent))
        going = sorted(going, key=lambda pair: self._score(pair[0]), reverse=True)[:width]
        self._beams, self._ended = [beam for beam, _ in going], self._best(self._ended)
        self._steps -= 1
        self.requests = [
            Request(parent.tokens + array("i", beam.answer[-1:]), self._spec, Extension(parent, len(parent.tokens)))
            for beam, parent in (going if self._steps else ())
        ]

    def output(self) -> BeamSearchOutput:
        return BeamSearchOutput(list(map(self._sequence, self._best(self._ended + self._beams))))

    def _stops(self, beam: _Beam) -> bool:
        return beam.answer[-1] in self._ends and not self._params.ignore_eos

    def _score(self, beam: _Beam) -> float:
        length = len(self._prompt) + len(beam.answer) - (beam.answer[-1] in self._ends)
        return float(beam.logprob / length**self._params.length_penalty)

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=self._score, reverse=True)[: self._params.beam_width]

    def _sequence(self, beam: _Beam) -> BeamSearchSequence:
        setting, tokens, skips = self._setting, [*self._prompt, *beam.answer], self._params.skip_special_tokens
        text = None if setting.tokenizer is None else setting.tokenizer.decode(tokens, skip_special_tokens=skips)
        logprobs, reason = list(map(setting.describe, beam.candidates)), "stop" if self._stops(beam) else "length"
        return BeamSearchSequence(tokens, logprobs, beam.logprob, text, reason, lora_request=setting.lora)


def run_searches(engine: Engine, searches: Sequence[Search], width: int, run: Callable[[list[Request]], None]) -> None:
    """Take them to their end together. `run` submits one step's requests, and waits for them."""
    parked: list[Request] = []

    def steps() -> None:
        while requests := [request for search in searches for request in search.requests]:
            _hand_down(engine, parked, requests)
            parked.extend(requests)
            only_waiting(lambda: run(requests))
            del parked[: -len(requests)]
            found = iter(_likeliest(requests, 2 * width))  # so that end tokens cannot crowd out all that go on
            for search in searches:
                if search.requests:
                    search.advance([next(found) for _ in search.requests])

    then_surely(steps, lambda: engine.release(parked, wait=True))


def _hand_down(engine: Engine, parents: Sequence[Request], requests: Sequence[Request]) -> None:
    """The last heir of a parent frees its pages. Those of a parent with none are freed now."""
    heirs = Counter(request.extension.parent for request in requests if request.extension)
    for parent in parents:
        if parent.error is not None:
            raise parent.error
        assert parent.extension is not None
        parent.extension.heirs = heirs[parent]
    if childless := [parent for parent in parents if not heirs[parent]]:
        engine.release(childless)


def _likeliest(requests: Sequence[Request], count: int) -> list[TokenLogprobs]:
    rows = [request.found.logits.pop() for request in requests]
    if is_gpu(rows[0].device):
        for row in rows:
            row.record_stream(torch.cuda.current_stream(row.device))
    logprobs = torch.cat(rows).float().log_softmax(-1)
    if logprobs.isnan().any():
        raise EngineError("The model's logits are NaN or infinite. If it is in float16, try bfloat16 or float32.")
    best = logprobs.topk(min(count, logprobs.shape[1]))
    return [
        {token: (logprob, rank) for rank, (token, logprob) in enumerate(zip(tokens, values, strict=True), 1)}
        for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
