"""One request on each kind of layer, as a multiple of our own time on Llama."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from pagedllm.bench import layer_kinds, shapes, targets, workloads
from pagedllm.bench.contenders import ours, stock
from pagedllm.bench.layer_kinds import BUILDERS, VOCAB, Size
from pagedllm.bench.report import Report
from pagedllm.bench.runs import Run, excuse
from pagedllm.bench.settings import PeerName, Settings
from pagedllm.bench.targets import Target
from pagedllm.bench.timing import in_turns, tidy
from pagedllm.bench.workloads import Workload

JOB = workloads.standard(VOCAB)[0]
_LEAST_ROUNDS = 2  # on a CPU, whose speed drifts: one in each direction


def on_a_cpu(size: Size, settings: Settings, report: Report, names: Iterable[str] = targets.LAYERS) -> None:
    title = f"{size.layers} layers of width {size.width}, a vocabulary of {VOCAB:,}"
    kinds = {name: (partial(BUILDERS[name], size), targets.LAYERS[name]) for name in names}
    _compare(title, layer_kinds.llama(size), JOB, kinds, max(settings.repeats, _LEAST_ROUNDS), settings, report)


def on_a_gpu(device: torch.device, dtype: torch.dtype, settings: Settings, report: Report) -> None:
    """The model and the request of `single`, with an adapter and with 4-bit weights."""
    name, config = shapes.largest_llama(shapes.free_bytes(device), dtype)
    llama, job = shapes.build(config, device, dtype), workloads.gpu_large_model(config.vocab_size)[0]
    changes: dict[str, Callable[[Any], Any]] = {"LoRA": layer_kinds.with_lora, "NF4": layer_kinds.with_nf4}
    kinds = {kind: (partial(changes[kind], llama), target) for kind, target in targets.GPU_LAYERS.items()}
    _compare(f"{name} shape", llama, job, kinds, settings.repeats, settings, report)


def _compare(
    title: str,
    llama: Any,
    job: Workload,
    kinds: Mapping[str, tuple[Callable[[], Any], Target]],
    rounds: int,
    settings: Settings,
    report: Report,
) -> None:
    def beside_stock(model: Any, run: Run) -> dict[str, Any]:
        return {"stock": _on_stock(model, job, run, settings)} if settings.compares(PeerName.STOCK) else {}

    def measure(model: Any, target: Target) -> dict[str, Any]:
        bases, runs = in_turns([partial(ours.run, each, job) for each in (llama, model)], rounds)
        ratio = statistics.median(run.seconds / base.seconds for run, base in zip(runs, bases, strict=True))
        found = {"ratio": ratio, "target": target.ratio, "verdict": target.verdict(ratio)}
        found |= {"all_llama_seconds": [base.seconds for base in bases], **_times(runs)}
        # Stock comes last, since bitsandbytes may repack the weights in its first forward pass.
        return found | beside_stock(model, runs[0])

    def put(name: str, entry: dict[str, Any]) -> None:
        report.put(("layers", "kinds", name), entry)
        report.say(f"  {name:<12}{_describe(entry)}")

    title = f"{title}, random weights, {shapes.dtype_name(llama.dtype)}"
    tokens_in, (tokens_out,) = len(job.prompts[0]), job.answer_lengths
    report.put(("layers",), {"model": title, "tokens_in": tokens_in, "tokens_out": tokens_out})
    report.say(f"\nlayers: {title}, requests 1, tokens in {tokens_in}, out {tokens_out}")
    first = ours.run(llama, job)
    put("Llama", _times([first]) | beside_stock(llama, first))
    for name, (build, target) in kinds.items():
        try:
            put(name, measure(build(), target))
        except Exception as error:  # the other kinds can still be measured
            put(name, excuse(error))
        tidy()


def _times(runs: list[Run]) -> dict[str, Any]:
    seconds = [run.seconds for run in runs]
    return {"status": "ran", "seconds": min(seconds), "all_seconds": seconds}


def _on_stock(model: Any, job: Workload, found: Run, settings: Settings) -> dict[str, Any]:
    try:
        run = stock.run(model, job, settings.limit_on(model.device))
    except Exception as error:  # a peer's failure is a result too
        return excuse(error)
    pairs = zip(found.answers[0], run.answers[0], strict=True)
    equal = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return {**_times([run]), "equal": found.answers == run.answers, "equal_tokens": equal}


def _describe(entry: dict[str, Any]) -> str:
    if entry["status"] != "ran":
        return f"{entry['status']}: {entry['reason']}"
    remarks = []
    if "ratio" in entry:
        remarks.append(f"{entry['ratio']:.2f}x Llama's time, target {entry['target']:g}x: {entry['verdict']}")
    if (peer := entry.get("stock")) and peer["status"] == "ran":
        answer = "answer equal" if peer["equal"] else f"answer DIFFERS after {peer['equal_tokens']} tokens"
        remarks.append(f"stock {peer['seconds']:.2f} s, {answer}")
    elif peer:
        remarks.append(f"stock {_describe(peer)}")
    return f"{entry['seconds']:7.2f} s  {'; '.join(remarks)}".rstrip()
