"""Ordinary calls of `generate`, as existing code makes them, each timed on both backends."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer, pipeline

from pagedllm.backend.control import disable, enable
from pagedllm.bench.report import Report
from pagedllm.bench.timing import Timed, best_in_turns, timed

_PROMPT, _ANSWER = 32, 32


class SilentStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        pass


def _discourage_last_token(input_ids: Tensor, scores: Tensor) -> Tensor:
    return scores.scatter_add(1, input_ids[:, -1:], torch.full_like(scores[:, :1], -2.0))


def shapes(model: Any, tokenizer: Any) -> Iterator[tuple[str, Callable[[bool], Any]]]:
    """Each call's name, and a function that makes it, told whether the model is enabled."""
    rng = random.Random(0)
    prompts = torch.tensor([rng.choices(range(len(tokenizer)), k=_PROMPT) for _ in range(16)], device=model.device)
    fixed = {"max_new_tokens": _ANSWER, "min_new_tokens": _ANSWER, "do_sample": False}

    def generate(prompt: Tensor, **more: Any) -> Any:
        return model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **fixed, **more).tolist()

    def threads(enabled: bool) -> Any:
        if not enabled:
            return list(map(generate, prompts))  # on the main thread, where torch's CPU kernels are fastest
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(generate, prompts))

    texts = [tokenizer.decode(rng.choices(range(len(tokenizer)), k=rng.randint(8, 48))) for _ in range(32)]
    unchanged = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)

    once = {"max_new_tokens": 1, "do_sample": False}
    yield (
        "one token, 16 times",
        lambda _: [
            model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **once).tolist()
            for prompt in prompts
        ],
    )
    yield "4 beams", lambda _: generate(prompts[0], num_beams=4)
    yield "a streamer", lambda _: generate(prompts[0], streamer=SilentStreamer(tokenizer))
    yield "a custom processor", lambda _: generate(prompts[0], logits_processor=[_discourage_last_token])
    yield "16 threads, or 16 in a row", threads
    yield "a pipeline, 32 prompts", lambda _: unchanged(texts, **fixed)


def time_call(model: Any, make: Callable[[bool], Any], enabled: bool) -> Timed[Any]:
    disable(model)
    if enabled:
        enable(model)
    model.generate(torch.tensor([[1, 2, 3] * 6], device=model.device), max_new_tokens=2)
    try:
        return timed(lambda: make(enabled))
    finally:
        disable(model)


def compare(model: Any, tokenizer: Any, repeats: int, report: Report) -> None:
    for label, make in shapes(model, tokenizer):
        ours, theirs = best_in_turns([partial(time_call, model, make, enabled) for enabled in (True, False)], repeats)
        equal = ours.result == theirs.result
        agreement = f"; results {'equal' if equal else 'DIFFER'}" if model.dtype == torch.float32 else ""
        report.put(("calls", label), {"pagedllm": ours.seconds, "stock": theirs.seconds, "equal": equal})
        report.say(
            f"  {label:<28}pagedllm {ours.seconds:6.2f} s, stock {theirs.seconds:6.2f} s: "
            f"{theirs.seconds / ours.seconds:.2f}x as fast{agreement}"
        )
