"""The ways of running a workload, greedily and from cold caches. Each gives every prompt's answer."""

import time
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from pagedllm.backend.control import disable
from pagedllm.bench.timing import Timed, timed
from pagedllm.bench.workloads import Workload
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

Answers = list[list[int]]

_WARM_UP = [[1, 2, 3]] * 2  # shorter than a page, so nothing of it is cached


def paged(model: Any, workload: Workload) -> Timed[Answers]:
    def run(prompts: list[list[int]], lengths: list[int]) -> Answers:
        params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    disable(model)
    with LLM(model) as llm:
        run(_WARM_UP, [2, 2])
        return timed(lambda: run(workload.prompts, workload.answer_lengths))


def padded_batch(model: Any, prompts: list[list[int]], **arguments: Any) -> Answers:
    """What stock `generate` adds to `prompts`, as one left-padded batch."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    answers: Answers = model.generate(ids, attention_mask=mask, backend="transformers", **arguments)[:, width:].tolist()
    return answers


def stock(model: Any, workload: Workload, batch_size: int, give_up_after: float) -> Timed[Answers] | None:
    """Batches of prompts of like length, each run to its longest answer. `None` if it is too slow or large."""
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
    order = sorted(range(len(workload.prompts)), key=lambda index: len(workload.prompts[index]))
    answers: Answers = [[] for _ in order]
    padded_batch(model, _WARM_UP, max_new_tokens=2, **greedy)
    start = time.perf_counter()
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        prompts, longest = ([workload.prompts[i] for i in batch], max(workload.answer_lengths[i] for i in batch))
        try:
            rows = padded_batch(model, prompts, max_new_tokens=longest, **greedy)
        except torch.OutOfMemoryError:
            return None
        for index, row in zip(batch, rows, strict=True):
            answers[index] = row[: workload.answer_lengths[index]]
        if time.perf_counter() - start > give_up_after:
            return None
    return Timed(time.perf_counter() - start, answers)


def continuous_batching(model: Any, workload: Workload) -> Timed[Answers]:
    """transformers' own engine, with its defaults."""

    def run(job: Workload) -> Answers:
        names = [
            manager.add_request(prompt, max_new_tokens=length)
            for prompt, length in zip(job.prompts, job.answer_lengths, strict=True)
        ]
        answers: dict[str, list[int]] = {}
        while len(answers) < len(names):
            result = manager.get_result(timeout=1)
            if result is not None and result.error is None:
                answers[result.request_id] = result.generated_tokens
            elif result is not None or not manager.is_running():
                raise RuntimeError("its thread ended" if result is None else result.error)
        return [answers[name] for name in names]

    config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=max(workload.answer_lengths))
    with model.continuous_batching_context_manager(generation_config=config, timeout=5) as manager:
        run(replace(workload, prompts=_WARM_UP, answer_lengths=[2, 2]))
        return timed(lambda: run(workload))
