"""transformers' continuous batching."""

import dataclasses
import math
import time
from typing import Any

import transformers

from pagedllm.bench.runs import Run, TooSlowError
from pagedllm.bench.workloads import Workload
from pagedllm_kernels.openmp import make_way

_CPU_PAGE, _CPU_STEP_TOKENS = 32, 256


def run(model: Any, workload: Workload, limit: float) -> Run:
    generation = transformers.GenerationConfig(
        do_sample=False, eos_token_id=-1, max_new_tokens=max(workload.answer_lengths)
    )
    config = _for_a_cpu(workload) if model.device.type == "cpu" else None
    if config is not None:
        make_way()  # it too steps on a thread of its own, and is to be at its best
    with model.continuous_batching_context_manager(generation, timeout=30, continuous_batching_config=config) as engine:
        _serve(engine, workload.warm_up, limit)
        return _serve(engine, workload, limit)


def _for_a_cpu(workload: Workload) -> Any:
    """By default it takes most of the machine's memory, and its steps attend over a mask of 8,192 rows."""
    lengths = zip(workload.prompts, workload.answer_lengths, strict=True)
    pages = sum(math.ceil((len(prompt) + answer) / _CPU_PAGE) + 1 for prompt, answer in lengths)
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    return transformers.ContinuousBatchingConfig(
        num_blocks=2 * pages + 16,  # it stops admitting requests well before its cache is full
        max_batch_tokens=_CPU_STEP_TOKENS,
        **{"page_size" if "page_size" in fields else "block_size": _CPU_PAGE},
    )


def _serve(engine: Any, workload: Workload, limit: float) -> Run:
    names: list[str] = []
    results: dict[str, Any] = {}
    start = time.perf_counter()
    for wave in workload.waves:
        for index in wave:
            if workload.arrivals is not None:
                time.sleep(max(0, start + workload.arrivals[index] - time.perf_counter()))
            prompt, length = workload.prompts[index], workload.answer_lengths[index]
            names.append(engine.add_request(prompt, max_new_tokens=length, record_timestamps=True))
        while len(results) < len(names):
            if time.perf_counter() - start > limit:
                for name in names:
                    engine.cancel_request(name)
                raise TooSlowError(limit)
            result = engine.get_result(timeout=1)
            if result is not None and result.error is None:
                results[result.request_id] = result
            elif result is not None or not engine.is_running():
                raise RuntimeError("its thread ended" if result is None else result.error)
    seconds = time.perf_counter() - start
    times = [[stamp - start for stamp in results[name].timestamps] for name in names]
    return Run(seconds, [results[name].generated_tokens for name in names], times if workload.arrivals else None)
