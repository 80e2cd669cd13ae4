"""Running a workload on pagedllm, greedily and from cold caches."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import torch

from pagedllm.backend.control import disable
from pagedllm.bench.runs import Answers, Run
from pagedllm.bench.timing import timed
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu
from pagedllm.engine.lifecycle import registry
from pagedllm.insides import loaded_model
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

_COUNTS = ("steps", "cached_tokens", "draft_tokens", "accepted_tokens", "checking_seconds")


def run(model: Any, workload: Workload, **options: Any) -> Run:
    if not workload.speculative:
        options = {"speculative_config": None, **options}
    disable(model)
    try:
        with LLM(model, **options) as llm:
            # On a GPU this grows the pool, which the peers allocate before they are timed.
            _in_waves(llm, workload.disguised if is_gpu(model.device) else workload.warm_up)
            before = _counts(llm)
            found = _in_waves(llm, workload) if workload.arrivals is None else asyncio.run(_arriving(llm, workload))
            return replace(found, counts={name: count - before[name] for name, count in _counts(llm).items()})
    finally:
        disable(model)


def _counts(llm: LLM) -> dict[str, float]:
    counters = registry.attachment(loaded_model(llm)).counters
    return {name: getattr(counters, name) for name in _COUNTS}


def streaming(model: Any, workload: Workload) -> Run:
    """One request through `generate` with a streamer, which takes stock's own loop."""

    def answer(job: Workload) -> Answers:
        prompt, (length,) = torch.tensor(job.prompts, device=model.device), job.answer_lengths
        settings = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None, "max_new_tokens": length}
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), streamer=_Listener(), backend="paged", **settings
        )
        return [output[0, prompt.shape[1] :].tolist()]

    disable(model)
    try:
        answer(workload.warm_up)
        return Run(*timed(lambda: answer(workload)))
    finally:
        disable(model)


class _Listener:
    def put(self, tokens: torch.Tensor) -> None:
        pass

    def end(self) -> None:
        pass


def _params(length: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)


def _in_waves(llm: LLM, workload: Workload) -> Run:
    def answer(wave: range) -> Answers:
        prompts = [{"prompt_token_ids": workload.prompts[index]} for index in wave]
        outputs = llm.generate(prompts, [_params(workload.answer_lengths[index]) for index in wave], use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    return Run(*timed(lambda: [tokens for wave in workload.waves for tokens in answer(wave)]))


async def _arriving(llm: LLM, workload: Workload) -> Run:
    answers: Answers = [[] for _ in workload.prompts]
    times: list[list[float]] = [[] for _ in workload.prompts]

    async def ask(index: int, due: float) -> None:
        await asyncio.sleep(start + due - time.perf_counter())
        prompt = {"prompt_token_ids": workload.prompts[index]}
        async for delta in llm.astream(prompt, _params(workload.answer_lengths[index])):
            tokens = delta.outputs[0].token_ids
            answers[index] += tokens
            times[index] += [time.perf_counter() - start] * len(tokens)

    start = time.perf_counter()
    await asyncio.gather(*(ask(index, due) for index, due in enumerate(workload.arrivals or ())))
    return Run(time.perf_counter() - start, answers, times)
