"""Running the contenders on each workload, and printing each result as it comes."""

import gc
import math
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers

from pagedllm.bench import calls, contenders, floor, frameworks, shapes, simulation, texts, workloads
from pagedllm.bench.contenders import Answers
from pagedllm.bench.timing import Timed
from pagedllm.bench.workloads import Workload
from pagedllm.models.loading import find_tokenizer, load_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# On a GPU, where the whole run should take minutes, no further batch size is tried after this long.
_GPU_SEARCH_SECONDS = 30


def run(name: str | None, only: Sequence[str], repeats: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = floor.measure(device)
    chip = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    _say(f"{chip}: {hardware.bytes_per_second / 1e9:,.1f} GB/s, {hardware.flops / 1e9:,.0f} GFLOP/s")
    _say(f"torch {torch.__version__}, transformers {transformers.__version__}; best of {repeats}")
    _without_a_model()

    for title, model, jobs in _subjects(name, device):
        # On a CPU the checkpoint's own precision is shown beside fp32, in which the answers must be stock's.
        half = load_model(title, "bfloat16") if device.type == "cpu" else None
        for job in jobs:
            if not only or job.name in only:
                _say(
                    f"\n{job.name}: {title}, {str(model.dtype).removeprefix('torch.')}, requests {len(job.prompts)}, "
                    f"tokens in {sum(map(len, job.prompts)):,}, out {sum(job.answer_lengths):,}"
                )
                _compare(model, half, job, hardware, repeats)
        # Models with random weights have no tokenizer.
        tokenizer = find_tokenizer(None, model, False, None)
        if (not only or "frameworks" in only) and tokenizer is not None and tokenizer.chat_template is not None:
            _say(f"\nframeworks: {title}, {str(model.dtype).removeprefix('torch.')}")
            _compare_frameworks(model, tokenizer, repeats)
        if (not only or "calls" in only) and tokenizer is not None:
            _say(f"\ncalls: {title}, {str(model.dtype).removeprefix('torch.')}")
            _compare_calls(model, tokenizer, repeats)
        del model


def _subjects(name: str | None, device: torch.device) -> Iterator[tuple[str, Any, list[Workload]]]:
    if name is not None or device.type == "cpu":
        model = load_model(name or SMALL_MODEL, "float32" if device.type == "cpu" else "bfloat16")
        yield name or SMALL_MODEL, model, workloads.standard(model.config.get_text_config().vocab_size)
        return
    for title, config, jobs in (
        ("Llama-3-8B shape", shapes.llama_3_8b(), workloads.gpu_large_model),
        ("Qwen3-0.6B shape", shapes.qwen3_0_6b(), workloads.gpu_small_model),
    ):
        yield title, shapes.build(config, device), jobs(config.vocab_size)


def _without_a_model() -> None:
    full = simulation.occupancy()
    _say(
        f"KV slots that hold a token, at lengths of {simulation.SHORTEST} to {simulation.LONGEST:,}: "
        f"paged {full.paged:.1%}, contiguous {full.contiguous:.1%} "
        f"({full.contiguous_exact:.1%} if each final length were known)"
    )
    _say(
        f"Host time for a step of 256 decoding requests: {simulation.host_step_seconds().prepare * 1e6:,.0f} microseconds"
    )


def _compare(model: Any, half: Any, job: Workload, hardware: floor.Hardware, repeats: int) -> None:
    def show(label: str, seconds: float, remark: str = "") -> None:
        _say(f"  {label:<26}{seconds:8.2f} s{sum(job.answer_lengths) / seconds:10,.1f} tokens/s  {remark}".rstrip())

    least = floor.floor_seconds(model, job, hardware)
    show("floor", least)
    ours = _best(lambda: contenders.paged(model, job), repeats)
    show("pagedllm", ours.seconds, f"{ours.seconds / least:.2f}x the floor")
    if half is not None:
        seconds = _best(lambda: contenders.paged(half, job), repeats).seconds
        show("pagedllm, bfloat16", seconds, f"{ours.seconds / seconds:.2f}x as fast as float32")

    def versus(theirs: Timed[Answers]) -> str:
        same = sum(a == b for a, b in zip(ours.result, theirs.result, strict=True))
        agreement = f"; {same} of {len(ours.result)} answers equal" if model.dtype == torch.float32 else ""
        return f"pagedllm is {theirs.seconds / ours.seconds:.2f}x as fast{agreement}"

    size, theirs = _best_stock(model, job, repeats)
    show(f"stock, batches of {size}", theirs.seconds, versus(theirs))
    if model.device.type == "cuda":
        try:
            theirs = _best(lambda: contenders.continuous_batching(model, job), repeats)
        except Exception as error:  # a peer's failure is a result too
            _say(f"  transformers' batching failed: {type(error).__name__}: {error}")
        else:
            show("transformers' batching", theirs.seconds, versus(theirs))


def _compare_calls(model: Any, tokenizer: Any, repeats: int) -> None:
    for label, make in calls.shapes(model, tokenizer):
        ours, theirs = (_best(partial(calls.time_call, model, make, enabled), repeats) for enabled in (True, False))
        agreement = f"; results {'equal' if ours.result == theirs.result else 'DIFFER'}" * (
            model.dtype == torch.float32
        )
        _say(
            f"  {label:<28}pagedllm {ours.seconds:6.2f} s, stock {theirs.seconds:6.2f} s: "
            f"{theirs.seconds / ours.seconds:.2f}x as fast{agreement}"
        )


def _compare_frameworks(model: Any, tokenizer: Any, repeats: int) -> None:
    def best(ask: frameworks.Ask, times: int) -> Timed[list[str]]:
        return _best(partial(frameworks.time_answers, model, ask, texts.QUESTIONS), times)

    direct = frameworks.direct(model, tokenizer, 32)
    for framework in (frameworks.langchain, frameworks.llama_index):
        try:
            found = list(framework(model, tokenizer, 32))
        except ImportError as error:
            _say(f"  skipped: {error}")
            continue
        for shape in found:
            plain, ours, theirs = best(direct, repeats), best(shape.ours, repeats), best(shape.theirs, 1)
            same = sum(a == b for a, b in zip(ours.result, theirs.result, strict=True))
            _say(
                f"  {shape.label:<28}pagedllm {ours.seconds:6.2f} s, {ours.seconds / plain.seconds:.2f}x LLM's time; "
                f"Hugging Face wrapper {theirs.seconds:6.2f} s: {theirs.seconds / ours.seconds:.2f}x as fast; "
                f"{same} of {len(ours.result)} answers equal"
            )


def _best_stock(model: Any, job: Workload, repeats: int) -> tuple[int, Timed[Answers]]:
    """Try the whole workload as one batch, then half of it, and so on down to single requests."""
    runs: list[tuple[int, Timed[Answers]]] = []
    fastest = math.inf
    deadline = time.perf_counter() + (_GPU_SEARCH_SECONDS if model.device.type == "cuda" else math.inf)
    sizes: Iterable[int] = (len(job.prompts) >> shift for shift in range(len(job.prompts).bit_length()))
    for size in sizes:
        _tidy()
        if (result := contenders.stock(model, job, size, fastest)) is not None:
            runs.append((size, result))
            fastest = result.seconds
        if runs and time.perf_counter() > deadline:
            break
    if not runs:
        raise torch.OutOfMemoryError("Stock generate ran out of memory at every batch size.")
    size, best = runs[-1]
    for _ in range(repeats - 1):
        best = contenders.stock(model, job, size, best.seconds) or best
    return size, best


def _best(work: Callable[[], Timed[Any]], repeats: int) -> Timed[Any]:
    results = []
    for _ in range(repeats):
        _tidy()
        results.append(work())
    return min(results, key=lambda result: result.seconds)


def _tidy() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _say(line: str) -> None:
    print(line, flush=True)
