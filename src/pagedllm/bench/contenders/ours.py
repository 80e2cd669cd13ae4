"""Running a workload on pagedllm, greedily and from cold caches."""

import asyncio
import time
from dataclasses import asdict, replace
from typing import Any

from pagedllm.backend.control import disable
from pagedllm.bench.runs import Answers, Run
from pagedllm.bench.timing import timed
from pagedllm.bench.workloads import Workload
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

_COUNTS = ("steps", "cached_tokens", "draft_tokens", "accepted_tokens")


def run(model: Any, workload: Workload, **options: Any) -> Run:
    if not workload.speculative:
        options = {"speculative_config": None, **options}
    disable(model)
    try:
        with LLM(model, **options) as llm:
            # Graphs are captured on first use, and the peers capture theirs before they are timed.
            _in_waves(llm, workload.disguised if model.device.type == "cuda" else workload.warm_up)
            before = asdict(llm.stats())
            found = _in_waves(llm, workload) if workload.arrivals is None else asyncio.run(_arriving(llm, workload))
            after = asdict(llm.stats())
            return replace(found, counts={name: after[name] - before[name] for name in _COUNTS})
    finally:
        disable(model)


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
