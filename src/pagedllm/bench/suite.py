"""The benchmark from start to end."""

import importlib.util
import platform
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from pagedllm.bench import calls, contest, entries, floor, fp8, frameworks, overheads, shapes, text_workloads, workloads
from pagedllm.bench.report import Report
from pagedllm.bench.settings import Settings
from pagedllm.bench.timing import tidy
from pagedllm.bench.workloads import Workload
from pagedllm.devices import default_device, is_gpu
from pagedllm.models.loading import find_tokenizer, load_model

SMALL_MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

# A loss of a few percent shows only over several rounds.
_UNMATCHED_ROUNDS = 6
_KINDS_TARGET = 2  # times as fast as stock
_NEED_TEXT = ("rag", "quotes", "unmatched", "chat", "calls", "frameworks")


class Suite:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._report = settings, Report(settings.output)
        self._device = default_device()
        self._hardware = floor.measure(self._device)

    def run(self) -> None:
        settings = self._settings
        self._describe_machine()
        overheads.occupancy(self._report)
        if settings.runs("host"):
            overheads.host(max(3, settings.repeats), self._report)
        if any(map(settings.runs, (*entries.BATCHES, "arrivals", "startup", *_NEED_TEXT))):
            if settings.model is None and is_gpu(self._device):
                self._on_shapes()
            else:
                self._on_checkpoint(self._load(settings.model or SMALL_MODEL))
        if settings.runs("moe"):
            self._on_a_kind("moe", "Qwen3-MoE", shapes.small_moe())
        if settings.runs("hybrid"):
            self._on_a_kind("hybrid", "Qwen3.5", shapes.small_hybrid())
        if settings.runs("fp8"):
            fp8.compare(settings.model or SMALL_MODEL, self._report)
        if settings.runs("draft"):
            self._with_a_draft()
        if settings.runs("ranks"):
            from pagedllm.bench import ranks  # it brings in DTensor

            ranks.compare(settings.model or SMALL_MODEL, self._report)

    def _describe_machine(self) -> None:
        hardware, threads = self._hardware, torch.get_num_threads()
        gpu = is_gpu(self._device)
        chip = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {threads} threads"
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        self._report.put(("machine",), {"chip": chip, **vars(hardware), **versions})
        self._report.say(f"{chip}: {hardware.bytes_per_second / 1e9:,.1f} GB/s, {hardware.flops / 1e9:,.0f} GFLOP/s")
        self._report.say(", ".join(map(" ".join, versions.items())) + f"; best of {self._settings.repeats}")

    def _load(self, name: str) -> Any:
        return load_model(name, shapes.dtype_for(self._device))

    def _on_shapes(self) -> None:
        tidy()
        room, _ = torch.cuda.mem_get_info(self._device)
        (name, large), small = shapes.largest_llama(room), shapes.qwen3_0_6b()
        for title, config, jobs, starts in (
            (f"{name} shape", large, workloads.gpu_large_model(large.vocab_size), False),
            (
                "Qwen3-0.6B shape",
                small,
                workloads.gpu_small_model(small.vocab_size, shapes.pool_tokens(small, room)),
                True,
            ),
        ):
            model = shapes.build(config, self._device)
            self._on_token_ids(title, model, jobs)
            if starts:
                self._startup(title, model)
            del model
            tidy()
        self._skip(_NEED_TEXT, "random weights have no tokenizer; pass --model")

    def _on_checkpoint(self, model: Any) -> None:
        settings, title = self._settings, model.name_or_path
        self._on_token_ids(title, model, workloads.standard(model.config.get_text_config().vocab_size))
        tokenizer = find_tokenizer(None, model, False, None)
        if tokenizer.chat_template is None:
            self._skip(tuple(name for name in _NEED_TEXT if name != "calls"), "the tokenizer has no chat template")
        else:
            texts = text_workloads.TextWorkloads(model, tokenizer)
            for name in self._chosen(("rag", "quotes", "unmatched", "chat")):
                self._compare(title, model, *texts.build(name))
            if settings.runs("frameworks"):
                self._report.say(f"\nframeworks: {_with_dtype(title, model)}")
                frameworks.compare(model, tokenizer, settings.repeats, self._report)
        if settings.runs("calls"):
            self._report.say(f"\ncalls: {_with_dtype(title, model)}")
            calls.compare(model, tokenizer, settings.repeats, self._report)
        self._startup(title, model)

    def _on_token_ids(self, title: str, model: Any, jobs: list[Workload]) -> None:
        for job in jobs:
            if self._settings.runs(job.name):
                self._compare(title, model, job)

    def _on_a_kind(self, name: str, family: str, config: Any) -> None:
        """It has no floor, since `floor` takes every token to use every weight, and every layer to read its past."""
        model, report = shapes.build(config, self._device), self._report
        title = f"{family} with {model.num_parameters() / 1e6:.0f}M random weights"
        self._compare(title, model, workloads.mixed_as(name, config.vocab_size))
        report.put(("workloads", name, "target"), _KINDS_TARGET)
        ratio = report.results["workloads"][name]["contenders"].get(entries.STOCK, {}).get("ratio")
        verdict = "not measured" if ratio is None else "met" if ratio >= _KINDS_TARGET else "missed"
        report.say(f"  {'target':<34}{_KINDS_TARGET}x as fast as stock: {verdict}")

    def _with_a_draft(self) -> None:
        model, draft = self._load(LARGER_MODEL), self._load(SMALL_MODEL)
        texts = text_workloads.TextWorkloads(model, find_tokenizer(None, model, False, None))
        title = f"{SMALL_MODEL} drafting for {LARGER_MODEL}"
        self._compare(title, model, *texts.build("draft"), speculative_config={"model": draft})

    def _startup(self, title: str, model: Any) -> None:
        if self._settings.runs("startup"):
            self._report.say(f"\nstartup: {_with_dtype(title, model)}, in a new process")
            overheads.startup(model, self._settings.repeats, self._report)

    def _compare(self, title: str, model: Any, job: Workload, copied: float | None = None, **options: Any) -> None:
        report, tokens_in, tokens_out = self._report, sum(map(len, job.prompts)), sum(job.answer_lengths)
        title = _with_dtype(title, model)
        facts = {"model": title, "requests": len(job.prompts), "tokens_in": tokens_in, "tokens_out": tokens_out}
        heading = f"\n{job.name}: {title}, requests {len(job.prompts)}, tokens in {tokens_in:,}, out {tokens_out:,}"
        report.say(heading if copied is None else f"{heading}, {copied:.0%} of them copied")
        if copied is not None:
            facts["copied"] = copied
        if job.name in entries.BATCHES:  # the others wait for arrivals, or take several tokens a step
            facts["floor"] = least = floor.floor_seconds(model, job, self._hardware)
            report.say(f"  {'floor':<34}{least:8.2f} s{tokens_out / least:10,.1f} tokens/s")
        report.put(("workloads", job.name), facts)
        rounds = max(self._settings.repeats, _UNMATCHED_ROUNDS if job.name == "unmatched" else 1)
        contest.hold(job, entries.line_up(model, job, self._settings, **options), rounds, report)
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
    return f"{title}, {str(model.dtype).removeprefix('torch.')}"
