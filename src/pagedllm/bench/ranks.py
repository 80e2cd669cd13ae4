"""What a split model sends between its ranks, and how busy its stages are."""

from typing import Any, NamedTuple

from pagedllm.bench import workloads
from pagedllm.bench.report import Report
from pagedllm.bench.timing import timed
from pagedllm.bench.workloads import Workload
from pagedllm.distributed import layout
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.lifecycle.parallel import WorkerAttachment
from pagedllm.insides import loaded_model
from pagedllm.llm import LLM
from pagedllm.models.loading import load_outline
from pagedllm.sampling_params import SamplingParams


class Split(NamedTuple):
    """Traffic is that of the first rank, for each step."""

    seconds: float
    tokens_a_step: float
    collectives: float
    sends: float
    bytes: float
    occupancy: float  # the share of the time in which a rank was not waiting for a plan or another stage


def compare(name: str, dtype: str, report: Report) -> None:
    """The mixed workload, on the smallest split of each kind."""
    outline = load_outline(name, "auto", False, {})
    _, job, *_ = workloads.standard(outline.config.vocab_size)
    report.say(f"\nranks: {name}, {dtype}, the mixed workload")
    for shards, stages in [(size, 1) for size in layout.fitting_sizes(outline)[1:2]] + [(1, 2)]:
        split = measure(name, dtype, job, shards, stages)
        label = f"tensor {shards}, pipeline {stages}"
        report.put(("ranks", label), split._asdict())
        report.say(
            f"  {label:<24}{split.seconds:7.2f} s; a step has {split.tokens_a_step:.1f} tokens, "
            f"{split.collectives:.0f} collectives, {split.sends:.0f} sends and {split.bytes / 1e6:.2f} MB; "
            f"occupancy {split.occupancy:.0%}"
        )


def measure(name: str, dtype: str, job: Workload, shards: int, stages: int) -> Split:
    # A graph's collectives would be counted only once.
    options: dict[str, Any] = {"enforce_eager": True, "speculative_config": None}
    with LLM(
        name, None, dtype, False, None, tensor_parallel_size=shards, pipeline_parallel_size=stages, **options
    ) as llm:
        held = registry.attachment(loaded_model(llm))
        assert isinstance(held, WorkerAttachment)
        assert held.workers is not None
        prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
        params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in job.answer_lengths]
        before = held.workers.ask("report")
        seconds, _ = timed(lambda: llm.generate(prompts, params, use_tqdm=False))
        after, stats = held.workers.ask("report"), llm.stats()
    traffic = [
        (new - old) / stats.steps
        for new, old in zip(vars(after[0].traffic).values(), vars(before[0].traffic).values(), strict=True)
    ]
    busy = sum(new.busy_seconds - old.busy_seconds for new, old in zip(after, before, strict=True))
    computed = stats.prompt_tokens - stats.cached_tokens + stats.generated_tokens - len(prompts)
    collectives, sends, size = traffic
    return Split(seconds, computed / stats.steps, collectives, sends, size, busy / len(after) / seconds)
