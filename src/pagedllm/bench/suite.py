"""The benchmark from start to end."""

import importlib.util
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from pagedllm.bench import (
    adapters,
    calls,
    contest,
    cpu,
    entries,
    everyday,
    floor,
    fp8,
    frameworks,
    grpo,
    http,
    layer_kinds,
    layers,
    overheads,
    shapes,
    targets,
    text_workloads,
    workloads,
)
from pagedllm.bench.report import Report
from pagedllm.bench.settings import PeerName, Settings
from pagedllm.bench.targets import Target
from pagedllm.bench.timing import tidy
from pagedllm.bench.workloads import Workload
from pagedllm.devices import default_device, is_gpu
from pagedllm.models.loading import find_tokenizer, load_model

SMALL_MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

# A loss of a few percent shows only over several rounds.
_UNMATCHED_ROUNDS = 6
_NEED_TEMPLATE = ("rag", "quotes", "unmatched", "chat", "frameworks", "http")
_NEED_TEXT = (*_NEED_TEMPLATE, "calls", *everyday.ON_TEXT)


class Suite:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._report = settings, Report(settings.output)
        self._device = default_device()
        self._gpu = is_gpu(self._device)
        default = [shapes.dtype_for(self._device)] if self._gpu else [torch.float32, torch.bfloat16]
        # The batches run in each, and the other workloads in the first.
        self._dtypes = [getattr(torch, name) for name in dict.fromkeys(settings.dtypes)] or default
        self._dtype = self._dtypes[0]
        self._hardware = cache(partial(floor.measure, self._device))

    def run(self) -> None:
        settings, name = self._settings, self._settings.model or SMALL_MODEL
        self._describe_machine()
        overheads.occupancy(self._report)
        if settings.runs("host"):
            overheads.host(max(3, settings.repeats), self._report)
        if any(map(settings.runs, entries.BATCHES)):
            self._batches()
        if any(map(settings.runs, ("arrivals", "startup", *_NEED_TEXT))):
            if settings.model is None and self._gpu:
                self._on_a_shape()
            else:
                self._on_checkpoint(load_model(name, self._dtype))
        if settings.runs("layers") and self._gpu:
            layers.on_a_gpu(self._device, self._dtype, settings, self._report)
        elif settings.runs("layers"):
            layers.on_a_cpu(layer_kinds.Size(dtype=self._dtype), settings, self._report)
        if settings.runs("grpo"):
            grpo.compare(load_model(name, self._dtype), settings, self._report)
        if settings.runs("adapters"):
            adapters.compare(load_model(name, self._dtype), settings, self._report)
        if settings.runs("image"):
            everyday.compare("image", everyday.image(self._dtype), settings.repeats, self._report)
        if settings.runs("moe"):
            self._on_a_kind("moe", "Qwen3-MoE", shapes.small_moe())
        if settings.runs("hybrid"):
            self._on_a_kind("hybrid", "Qwen3.5", shapes.small_hybrid())
        if settings.runs("fp8"):
            fp8.compare(name, self._report)
        if settings.runs("draft"):
            self._with_a_draft()
        if settings.runs("ranks"):
            from pagedllm.bench import ranks  # it brings in DTensor

            ranks.compare(name, shapes.dtype_name(self._dtype), self._report)

    def _describe_machine(self) -> None:
        hardware = self._hardware(self._dtype)
        chip = torch.cuda.get_device_name() if self._gpu else f"{cpu.describe()}, {torch.get_num_threads()} threads"
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        self._report.put(("machine",), {"chip": chip, **vars(hardware), **versions})
        self._report.say(f"{chip}: {hardware.bytes_per_second / 1e9:,.1f} GB/s, {hardware.flops / 1e9:,.0f} GFLOP/s")
        self._report.say(", ".join(map(" ".join, versions.items())) + f"; best of {self._settings.repeats}")

    def _batches(self) -> None:
        named = self._settings.model
        if named is None and self._gpu:
            for dtype in self._dtypes:
                for title, config, jobs in self._shapes(dtype):
                    self._on_batches("shapes", title, shapes.build(config, self._device, dtype), jobs)
                    tidy()
            return
        for name in [named] if named else [SMALL_MODEL, LARGER_MODEL]:
            for dtype in self._dtypes:
                model = load_model(name, dtype)
                self._on_batches(Path(name).name, name, model, workloads.standard(_vocab(model)))

    def _on_batches(self, label: str, title: str, model: Any, jobs: list[Workload]) -> None:
        case = f"{label}-{shapes.dtype_name(model.dtype)}"
        for job in jobs:
            if job.name in entries.BATCHES and self._settings.runs(job.name):
                self._compare(title, model, job, group=("batches", case))
                if not self._gpu and self._settings.compares(PeerName.OPENVINO):
                    target = targets.over_openvino(job.name, model.dtype)
                    self._judge(("batches", case, job.name), entries.OPENVINO, target)

    def _shapes(self, dtype: torch.dtype) -> list[tuple[str, Any, list[Workload]]]:
        """The title, config and workloads of a GPU's large model, and of its small one."""
        room = shapes.free_bytes(self._device)
        (name, large), small = shapes.largest_llama(room, dtype), shapes.qwen3_0_6b()
        pool = shapes.pool_tokens(small, room, dtype)
        return [
            (f"{name} shape", large, workloads.gpu_large_model(large.vocab_size)),
            ("Qwen3-0.6B shape", small, workloads.gpu_small_model(small.vocab_size, pool)),
        ]

    def _on_a_shape(self) -> None:
        _, (title, config, jobs) = self._shapes(self._dtype)
        model = shapes.build(config, self._device, self._dtype)
        self._arrivals(title, model, jobs)
        self._startup(title, model)
        self._skip(_NEED_TEXT, "random weights have no tokenizer; pass --model")

    def _on_checkpoint(self, model: Any) -> None:
        settings, title = self._settings, model.name_or_path
        self._arrivals(title, model, workloads.standard(_vocab(model)))
        tokenizer = find_tokenizer(None, model, False, None)
        if tokenizer.chat_template is None:
            self._skip(_NEED_TEMPLATE, "the tokenizer has no chat template")
        else:
            texts = text_workloads.TextWorkloads(model, tokenizer)
            for name in self._chosen(("rag", "quotes", "unmatched", "chat")):
                self._compare(title, model, *texts.build(name))
            if settings.runs("frameworks"):
                self._report.say(f"\nframeworks: {_with_dtype(title, model)}")
                frameworks.compare(model, tokenizer, settings.repeats, self._report)
            if settings.runs("http"):
                self._report.say(f"\nhttp: {_with_dtype(title, model)}")
                http.compare(model, tokenizer, settings.repeats, self._report)
        if settings.runs("calls"):
            self._report.say(f"\ncalls: {_with_dtype(title, model)}")
            calls.compare(model, tokenizer, settings.repeats, self._report)
        for name in self._chosen(tuple(everyday.ON_TEXT)):
            everyday.compare(name, everyday.ON_TEXT[name](model, tokenizer), settings.repeats, self._report)
        self._startup(title, model)

    def _arrivals(self, title: str, model: Any, jobs: list[Workload]) -> None:
        for job in jobs:
            if job.name == "arrivals" and self._settings.runs(job.name):
                self._compare(title, model, job)

    def _on_a_kind(self, name: str, family: str, config: Any) -> None:
        """It has no floor, since `floor` takes every token to use every weight, and every layer to read its past."""
        model = shapes.build(config, self._device, self._dtype)
        title = f"{family} with {model.num_parameters() / 1e6:.0f}M random weights"
        self._compare(title, model, workloads.mixed_as(name, config.vocab_size))
        self._judge(("workloads", name), entries.STOCK, targets.OVER_STOCK[name])

    def _judge(self, place: tuple[str, ...], peer: str, target: Target) -> None:
        verdict = target.verdict(self._report.get(place)["contenders"].get(peer, {}).get("ratio"))
        self._report.put((*place, "target"), {"over": peer, "ratio": target.ratio, "verdict": verdict})
        self._report.say(f"  {'target':<34}{target.ratio:g}x as fast as {peer}: {verdict}")

    def _with_a_draft(self) -> None:
        model, draft = load_model(LARGER_MODEL, self._dtype), load_model(SMALL_MODEL, self._dtype)
        texts = text_workloads.TextWorkloads(model, find_tokenizer(None, model, False, None))
        title = f"{SMALL_MODEL} drafting for {LARGER_MODEL}"
        self._compare(title, model, *texts.build("draft"), speculative_config={"model": draft})

    def _startup(self, title: str, model: Any) -> None:
        if self._settings.runs("startup"):
            self._report.say(f"\nstartup: {_with_dtype(title, model)}, in a new process")
            overheads.startup(model, self._settings.repeats, self._report)

    def _compare(
        self,
        title: str,
        model: Any,
        job: Workload,
        copied: float | None = None,
        group: tuple[str, ...] = ("workloads",),
        **options: Any,
    ) -> None:
        report, tokens_in, tokens_out = self._report, sum(map(len, job.prompts)), sum(job.answer_lengths)
        title = _with_dtype(title, model)
        facts = {"model": title, "requests": len(job.prompts), "tokens_in": tokens_in, "tokens_out": tokens_out}
        heading = f"\n{job.name}: {title}, requests {len(job.prompts)}, tokens in {tokens_in:,}, out {tokens_out:,}"
        report.say(heading if copied is None else f"{heading}, {copied:.0%} of them copied")
        if copied is not None:
            facts["copied"] = copied
        if job.name in entries.BATCHES:  # the others wait for arrivals, or take several tokens a step
            facts["floor"] = least = floor.floor_seconds(model, job, self._hardware(model.dtype))
            report.say(f"  {'floor':<34}{least:8.2f} s{tokens_out / least:10,.1f} tokens/s")
        report.put(place := (*group, job.name), facts)
        rounds = max(self._settings.repeats, _UNMATCHED_ROUNDS if job.name == "unmatched" else 1)
        contest.hold(job, entries.line_up(model, job, self._settings, **options), rounds, report, place)
        self._plot()

    def _plot(self) -> None:
        if self._settings.output is None:
            return
        if importlib.util.find_spec("matplotlib") is not None:
            from pagedllm.bench import plots

            plots.draw(self._report.results, self._settings.output)
        elif "plots" not in self._report.results:
            self._report.put(("plots",), "none")
            self._report.say("\nNo plots: they need matplotlib, which the extra named bench brings.")

    def _chosen(self, names: tuple[str, ...]) -> Iterator[str]:
        return filter(self._settings.runs, names)

    def _skip(self, names: tuple[str, ...], reason: str) -> None:
        if skipped := list(self._chosen(names)):
            self._report.put(("skipped",), dict.fromkeys(skipped, reason))
            self._report.say(f"\nSkipped {', '.join(skipped)}: {reason}.")


def _with_dtype(title: str, model: Any) -> str:
    return f"{title}, {shapes.dtype_name(model.dtype)}"


def _vocab(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)
