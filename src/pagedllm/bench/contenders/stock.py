"""Stock `generate`: padded batches of prompts of like length, each run to its longest answer."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from pagedllm.bench.runs import Answers, Run, TooSlowError
from pagedllm.bench.timing import tidy, timed
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu
from pagedllm.models.private_names import CACHE_ARGUMENT, experts_implementation

_GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
_LOOKUP_TOKENS = 7


def run(model: Any, workload: Workload, limit: float) -> Run:
    """With the implementation of experts that is expected to be fastest, if the model has any."""
    if not any(name.endswith(".experts") for name, _ in model.named_modules()):
        return _run_at_best_size(model, workload, limit)
    default = experts_implementation(model.config)

    def least_seconds(name: str | None) -> float:
        model.set_experts_implementation(name)
        return min(_expected_by_size(model, workload).values(), default=math.inf)

    try:
        # batched_mm copies an expert for each token of a prompt. The default turns to it where that pays.
        best = min(dict.fromkeys((default, "grouped_mm", "eager")), key=least_seconds)
        model.set_experts_implementation(best)
        found = _run_at_best_size(model, workload, limit)
        return replace(found, setting=f"{best}, {found.setting}")
    finally:
        model.set_experts_implementation(default)


def _run_at_best_size(model: Any, workload: Workload, limit: float) -> Run:
    """At the size that is expected to be fastest, of those that fit in memory."""
    for size in ranked_sizes(model, workload):
        with suppress(torch.OutOfMemoryError):
            return run_at(model, workload, size, limit)
        tidy()
    raise torch.OutOfMemoryError("it ran out of memory at every batch size")


def run_at(model: Any, workload: Workload, size: int, limit: float) -> Run:
    looks_up = workload.speculative and size == 1  # it cannot in a batch
    settings = {**_GREEDY, "prompt_lookup_num_tokens": _LOOKUP_TOKENS} if looks_up else _GREEDY
    answers: Answers = [[] for _ in workload.prompts]
    padded_batch(model, [[1, 2, 3]], max_new_tokens=2, **_GREEDY)
    start = time.perf_counter()
    for batch in _batches(workload, size):
        prompts, longest = [workload.prompts[i] for i in batch], max(workload.answer_lengths[i] for i in batch)
        left = start + limit - time.perf_counter()
        rows = padded_batch(model, prompts, max_new_tokens=longest, max_time=left, **settings)
        if time.perf_counter() - start > limit:
            raise TooSlowError(limit)
        for index, row in zip(batch, rows, strict=True):
            answers[index] = row[: workload.answer_lengths[index]]
    return Run(time.perf_counter() - start, answers, setting="prompt lookup" if looks_up else f"batches of {size}")


def padded_batch(model: Any, prompts: list[list[int]], **arguments: Any) -> Answers:
    """What stock `generate` adds to `prompts`, as one left-padded batch."""
    inputs = left_padded(prompts, model.device)
    output = model.generate(**inputs, backend="transformers", **arguments)
    answers: Answers = output[:, inputs["input_ids"].shape[1] :].tolist()
    return answers


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def ranked_sizes(model: Any, workload: Workload) -> list[int]:
    """All the requests, half of them and so on down to one, with the size that should be fastest first."""
    if len(workload.waves[0]) == 1:
        return [1]
    expected = _expected_by_size(model, workload)
    return sorted(expected, key=expected.__getitem__)


def _expected_by_size(model: Any, workload: Workload) -> dict[int, float]:
    most = len(workload.waves[0])
    sizes = [most >> shift for shift in range(most.bit_length())]
    token_seconds = _prompt_token_seconds(model)
    expected: dict[int, float] = {}

    def try_out(size: int) -> None:
        with suppress(torch.OutOfMemoryError):
            seconds = expected_seconds(model, workload, size, token_seconds)
            expected[size] = min(seconds, expected.get(size, seconds))
        tidy()

    for size in sizes:
        try_out(size)
    # The leaders get a second try, in case the machine was slow during the first.
    for size in sorted(expected, key=expected.__getitem__)[:3]:
        try_out(size)
    return expected


def expected_seconds(model: Any, workload: Workload, size: int, token_seconds: float) -> float:
    """The padded prompt tokens and the steps are counted, and a few steps at their mean context are timed."""
    tokens = steps = contexts = 0
    for batch in _batches(workload, size):
        width, longest = max(len(workload.prompts[i]) for i in batch), max(workload.answer_lengths[i] for i in batch)
        tokens += width * len(batch)
        steps += longest
        contexts += longest * (width + longest // 2)
    return tokens * token_seconds + steps * _step_seconds(model, size, contexts // steps)


def _batches(workload: Workload, size: int) -> list[list[int]]:
    orders = [sorted(wave, key=lambda index: len(workload.prompts[index])) for wave in workload.waves]
    return [order[first : first + size] for order in orders for first in range(0, len(order), size)]


def _prompt_token_seconds(model: Any) -> float:
    prompts = [[1] * 128] * (64 if is_gpu(model.device) else 3)  # enough to be limited by arithmetic
    seconds = min(timed(lambda: padded_batch(model, prompts, max_new_tokens=1, **_GREEDY)).seconds for _ in range(2))
    return seconds / (128 * len(prompts))


@torch.no_grad()
def _step_seconds(model: Any, rows: int, context: int) -> float:
    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.long, device=model.device)

    # One row's cache is copied to the others, since computing them all is most of what a real run costs.
    cache = model.base_model(ones(1, context), use_cache=True)[CACHE_ARGUMENT]
    cache.reorder_cache(0 * ones(rows))

    def step(length: int) -> float:
        mask = ones(rows, length)
        mask[1:, 0] = 0  # padding puts attention on a slower path
        return timed(lambda: model(ones(rows, 1), attention_mask=mask, **{CACHE_ARGUMENT: cache})).seconds

    return min(step(context + count) for count in range(1, 5))
