"""Sampling groups of answers from a LoRA model between optimiser steps, as GRPO does."""

import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagedllm.backend.control import disable
from pagedllm.bench import layer_kinds, shapes, targets, workloads
from pagedllm.bench.contenders.stock import left_padded
from pagedllm.bench.report import Report
from pagedllm.bench.runs import AbsentError, TooSlowError, excuse
from pagedllm.bench.settings import PeerName, Settings
from pagedllm.bench.timing import in_turns, timed
from pagedllm.bench.workloads import Workload

SAMPLES = 8
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": SAMPLES}
_PLAIN = {"repetition_penalty": 1.0, "eos_token_id": None}
_LEARNING_RATE = 1e-3  # large, so that an engine which kept old weights would give other answers
_CHECKED_TOKENS = 8


class Policy:
    """A LoRA model that learns from its latest samples before it draws the next."""

    def __init__(self, model: Any, job: Workload, limit: float) -> None:
        self.model, self._job, self._limit = layer_kinds.with_lora(model, trained=False), job, limit
        self._inputs = left_padded(job.prompts, model.device)
        self._optimiser = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], _LEARNING_RATE)
        # These warm both backends up. The engine then lives on, as it does in training.
        self.model.generate(**left_padded([[1, 2, 3]], model.device), max_new_tokens=2, backend="transformers")
        self._samples = self._generate("paged", job.answer_lengths[0], **_SAMPLING)

    def seconds_after_a_step(self, backend: str) -> float:
        self._learn()
        limit = {"max_time": self._limit} if backend == "transformers" else {}
        length = self._job.answer_lengths[0]
        seconds, samples = timed(lambda: self._generate(backend, length, **_SAMPLING, **limit))
        if samples.shape[1] < length:
            raise TooSlowError(self._limit)
        self._samples = samples
        return seconds

    def equal_answers(self) -> int:
        """Samples cannot be compared, so this counts the greedy answers that equal stock's after one more step."""
        self._learn()
        ours, theirs = (self._generate(name, _CHECKED_TOKENS, do_sample=False) for name in ("paged", "transformers"))
        return int((ours == theirs).all(1).sum())

    def _generate(self, backend: str, length: int, **settings: Any) -> Tensor:
        output: Tensor = self.model.generate(
            **self._inputs, max_new_tokens=length, backend=backend, **_PLAIN, **settings
        )
        return output[:, self._inputs["input_ids"].shape[1] :]

    def _learn(self) -> None:
        """A policy gradient that prefers the first sample to the second. Every weight of the adapter moves."""
        answers = self._samples[:2]
        prompts = answers.new_tensor(self._job.prompts[0]).expand(2, -1)
        logits = self.model.train()(torch.cat([prompts, answers], 1), use_cache=False).logits
        logprobs = logits[:, prompts.shape[1] - 1 : -1].float().log_softmax(-1).gather(2, answers[..., None])
        (logprobs[1].mean() - logprobs[0].mean()).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.model.eval()


def compare(model: Any, settings: Settings, report: Report) -> None:
    job = workloads.grpo(model.config.get_text_config().vocab_size)
    title = f"{model.name_or_path} with LoRA of rank {layer_kinds.LORA_RANK}, {shapes.dtype_name(model.dtype)}"
    tokens_in, tokens_out = sum(map(len, job.prompts)), SAMPLES * sum(job.answer_lengths)
    report.say(
        f"\ngrpo: {title}, {SAMPLES} samples for each of {len(job.prompts)} prompts, "
        f"tokens in {tokens_in:,}, out {tokens_out:,}"
    )
    try:
        entry = _measure(Policy(model, job, settings.limit_on(model.device)), settings)
    except (AbsentError, TooSlowError) as error:
        entry = excuse(error)
    report.put(("grpo",), {"model": title, "tokens_in": tokens_in, "tokens_out": tokens_out, **entry})
    report.say(f"  {_describe(entry, len(job.prompts))}")


def _measure(policy: Policy, settings: Settings) -> dict[str, Any]:
    backends = ("paged", "transformers") if settings.compares(PeerName.STOCK) else ("paged",)
    try:
        ours, *peers = in_turns([partial(policy.seconds_after_a_step, name) for name in backends], settings.repeats)
        entry: dict[str, Any] = {"status": "ran", "pagedllm": ours}
        for theirs in peers:
            ratio, target = statistics.median(map(float.__truediv__, theirs, ours)), targets.OVER_STOCK["grpo"]
            entry |= {"stock": theirs, "ratio": ratio, "target": target.ratio, "verdict": target.verdict(ratio)}
            entry["equal_answers"] = policy.equal_answers()
        return entry
    finally:
        disable(policy.model)


def _describe(entry: dict[str, Any], prompts: int) -> str:
    if entry["status"] != "ran":
        return f"{entry['status']}: {entry['reason']}"
    if "stock" not in entry:
        return f"pagedllm {min(entry['pagedllm']):.2f} s"
    return (
        f"pagedllm {min(entry['pagedllm']):.2f} s, stock {min(entry['stock']):.2f} s: {entry['ratio']:.2f}x as fast, "
        f"target {entry['target']:g}x: {entry['verdict']}; {entry['equal_answers']} of {prompts} greedy answers equal"
    )
