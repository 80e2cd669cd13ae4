"""Many adapters on one model: in one batch with `lora_request`, and in turn with PEFT's `set_adapter`."""

import copy
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pagedllm.backend.control import disable
from pagedllm.bench import layer_kinds, shapes, workloads
from pagedllm.bench.contenders.stock import left_padded
from pagedllm.bench.report import Report
from pagedllm.bench.runs import AbsentError, Answers, excuse
from pagedllm.bench.settings import PeerName, Settings
from pagedllm.bench.targets import Target
from pagedllm.bench.timing import in_turns, timed
from pagedllm.bench.workloads import Workload
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.sampling_params import SamplingParams

ADAPTERS = 8
TARGETS = {"batch": Target(1.25, at_most=True), "switching": Target(1)}
_GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
_CHECKED, _CHECKED_TOKENS = 4, 8
_SWITCHES, _SWITCHED_TOKENS = 4, 16


def compare(model: Any, settings: Settings, report: Report) -> None:
    job = workloads.mixed_as("adapters", model.config.get_text_config().vocab_size)
    title = f"{model.name_or_path}, {shapes.dtype_name(model.dtype)}"
    report.say(f"\nadapters: {title}, with LoRA of rank {layer_kinds.LORA_RANK} on every linear")
    report.put(("adapters",), {"model": title, "status": "ran"})
    try:
        adapted = layer_kinds.with_lora(model)
    except AbsentError as error:
        report.put(("adapters",), {"model": title, **excuse(error)})
        return report.say(f"  absent: {error}")
    with tempfile.TemporaryDirectory() as folder:
        loras = [_new_adapter(adapted, number, folder) for number in range(ADAPTERS)]
        _batch(model, adapted, loras, job, settings, report)
    if settings.compares(PeerName.STOCK):
        adapted.set_adapter(loras[0].lora_name)
        for lora in loras[2:]:
            adapted.delete_adapter(lora.lora_name)
        _switching(adapted, [lora.lora_name for lora in loras[:2]], job, settings, report)


def _new_adapter(adapted: Any, number: int, folder: str) -> LoRARequest:
    """Its B is random, and large enough to change most answers."""
    name = f"adapter{number}" if number else adapted.active_adapter
    if number:
        adapted.add_adapter(name, copy.deepcopy(adapted.active_peft_config))
    for key, weight in adapted.named_parameters():
        if f"lora_B.{name}." in key:
            weight.data.normal_(std=0.3)
    adapted.eval().save_pretrained(
        os.path.join(folder, str(number)), selected_adapters=[name], save_embedding_layers=False
    )
    return LoRARequest(name, number + 1, os.path.join(folder, str(number), name if number else ""))


def _batch(
    model: Any, adapted: Any, loras: list[LoRARequest], job: Workload, settings: Settings, report: Report
) -> None:
    """Each side has an engine of its own, so the one without adapters has no room for any."""
    weights = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    twins = [copy.deepcopy(model, dict(weights)) for _ in range(2)]
    chosen = [loras[index % ADAPTERS] for index in range(len(job.prompts))]
    try:
        ours, plain = (LLM(twin, speculative_config=None, max_loras=ADAPTERS) for twin in twins)
        answers, unadapted = _generate(ours, job, chosen), _generate(plain, job, None)
        sides = partial(_generate, ours, job, chosen), partial(_generate, plain, job, None)
        entry = _ratio("batch", sides, settings.repeats)
    finally:
        for twin in twins:
            disable(twin)
    equal = 0
    for prompt, lora, answer in list(zip(job.prompts, chosen, answers, strict=True))[:_CHECKED]:
        expected = _answer(adapted, lora.lora_name, prompt, min(len(answer), _CHECKED_TOKENS), "transformers")
        equal += answer[: len(expected)] == expected
    changed = sum(own != other for own, other in zip(answers, unadapted, strict=True))
    report.put(("adapters", "batch"), entry | {"equal_answers": equal, "changed_answers": changed})
    report.say(
        f"  {len(chosen)} requests over {ADAPTERS} adapters: {min(entry['pagedllm']):.2f} s, with none "
        f"{min(entry['other']):.2f} s: {entry['ratio']:.2f}x the time, target {entry['target']:g}x: "
        f"{entry['verdict']}; {equal} of {_CHECKED} answers start as stock's, and the adapters changed {changed}"
    )


def _switching(adapted: Any, names: list[str], job: Workload, settings: Settings, report: Report) -> None:
    def calls(backend: str) -> Answers:
        turns = zip(itertools.cycle(names), job.prompts[:_SWITCHES])
        return [_answer(adapted, name, prompt, _SWITCHED_TOKENS, backend) for name, prompt in turns]

    try:
        equal = sum(map(list.__eq__, calls("paged"), calls("transformers")))
        entry = _ratio("switching", (partial(calls, "paged"), partial(calls, "transformers")), settings.repeats)
    finally:
        disable(adapted)
    report.put(("adapters", "switching"), entry | {"equal_answers": equal})
    report.say(
        f"  {_SWITCHES} calls that alternate two adapters: {min(entry['pagedllm']):.2f} s, stock "
        f"{min(entry['other']):.2f} s: {entry['ratio']:.2f}x as fast, target {entry['target']:g}x: {entry['verdict']}; "
        f"{equal} of {_SWITCHES} answers equal"
    )


def _ratio(name: str, sides: Sequence[Callable[[], Answers]], repeats: int) -> dict[str, Any]:
    ours, other = ([run.seconds for run in runs] for runs in in_turns([partial(timed, x) for x in sides], repeats))
    share, target = statistics.median(map(float.__truediv__, ours, other)), TARGETS[name]
    ratio = share if target.at_most else 1 / share
    return {"pagedllm": ours, "other": other, "ratio": ratio, "target": target.ratio, "verdict": target.verdict(ratio)}


def _generate(llm: LLM, job: Workload, loras: list[LoRARequest] | None) -> Answers:
    salt = os.urandom(8).hex()  # so that no run finds another's pages
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, cache_salt=salt) for n in job.answer_lengths]
    prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
    return [
        list(output.outputs[0].token_ids)
        for output in llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    ]


def _answer(adapted: Any, name: str, prompt: list[int], length: int, backend: str) -> list[int]:
    adapted.set_adapter(name)
    settings = _GREEDY | {"max_new_tokens": length, "backend": backend, "cache_salt": os.urandom(8).hex()}
    output: torch.Tensor = adapted.generate(**left_padded([prompt], adapted.device), **settings)
    return output[0, len(prompt) :].tolist()
