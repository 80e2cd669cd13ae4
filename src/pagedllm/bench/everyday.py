"""Everyday scripts, each timed beside the same work done another way, and held to a target."""

import random
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache

from pagedllm.bench import targets
from pagedllm.bench.calls import SilentStreamer, time_call
from pagedllm.bench.report import Report
from pagedllm.bench.timing import in_turns
from pagedllm.devices import default_device
from pagedllm.llm import LLM
from pagedllm.models.private_names import CACHE_ARGUMENT

IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ANSWER = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
_ABOUT = ("the colours", "the top", "the bottom", "the middle", "the left side", "the right side", "the mood", "it all")
_SCORED_AT_ONCE = 16


class Pair(NamedTuple):
    model: Any
    title: str
    ours: Callable[[], Any]
    other: Callable[[], Any]
    other_name: str
    other_is_paged: bool = True


def image(dtype: torch.dtype, name: str = IMAGE_MODEL) -> Pair:
    from PIL import Image

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(default_device())
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 1024}, padding_side="left")
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((800, 800))
    parts = [[{"type": "image"}, {"type": "text", "text": f"Describe {about}."}] for about in _ABOUT]
    texts = processor.apply_chat_template([[{"role": "user", "content": x}] for x in parts], add_generation_prompt=True)
    inputs = processor(text=texts, images=[[picture]] * len(texts), padding=True, return_tensors="pt")

    def ask() -> Any:
        return model.generate(**inputs.to(model.device, dtype), **_ANSWER).tolist()

    title = f"{len(texts)} questions about one image, of {inputs['input_ids'].shape[1]} tokens each"
    return Pair(model, title, ask, ask, "stock", other_is_paged=False)


def carried(model: Any, tokenizer: Any) -> Pair:
    questions = _tokens(model, tokenizer, 6, 32)

    def chat(carries: bool) -> Any:
        text, more = questions[:1, :0], {CACHE_ARGUMENT: DynamicCache(config=model.config)} if carries else {}
        for question in questions:
            text = _generate(model, torch.cat((text, question[None]), 1), **more)
        return text.tolist()

    return Pair(model, "a 6-turn chat that carries its cache", partial(chat, True), partial(chat, False), "without")


def streamers(model: Any, tokenizer: Any) -> Pair:
    prompts = _tokens(model, tokenizer, 8, 32)

    def threads(streams: bool) -> Any:
        def ask(prompt: Tensor) -> Any:
            return _generate(model, prompt[None], streamer=SilentStreamer(tokenizer) if streams else None).tolist()

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts))

    return Pair(model, "8 threads with streamers", partial(threads, True), partial(threads, False), "without")


def scoring(model: Any, tokenizer: Any) -> Pair:
    """The result of each is the likeliest choice for each question."""
    shared, questions, choices = (_tokens(model, tokenizer, *size) for size in ((1, 400), (16, 24), (64, 4)))
    contexts = torch.cat((shared.expand(16, -1), questions), 1).repeat_interleave(4, 0)

    def ours() -> Any:
        given = ([{"prompt_token_ids": row} for row in rows.tolist()] for rows in (contexts, choices))
        found = LLM(model, tokenizer).loglikelihood(*given, use_tqdm=False)
        return torch.tensor([each.logprob for each in found]).view(16, 4).argmax(1).tolist()

    @torch.no_grad()
    def stock() -> Any:
        batches = torch.cat((contexts, choices[:, :-1]), 1).split(_SCORED_AT_ONCE)
        logits = torch.cat([model(batch, logits_to_keep=4, use_cache=False).logits for batch in batches])
        return logits.float().log_softmax(-1).gather(2, choices[..., None]).view(16, 4, 4).sum(2).argmax(1).tolist()

    return Pair(model, "16 questions with 4 choices, after 400 shared tokens", ours, stock, "stock", False)


ON_TEXT: Mapping[str, Callable[[Any, Any], Pair]] = {"carried": carried, "streamers": streamers, "scoring": scoring}


def compare(name: str, pair: Pair, repeats: int, report: Report) -> None:
    sides = (lambda _: pair.ours(), True), (lambda _: pair.other(), pair.other_is_paged)
    ours, others = in_turns([partial(time_call, pair.model, *side) for side in sides], repeats)
    target = targets.EVERYDAY[name]
    shares = statistics.median(own.seconds / other.seconds for own, other in zip(ours, others, strict=True))
    ratio, equal = shares if target.at_most else 1 / shares, ours[0].result == others[0].result
    seconds = [[run.seconds for run in runs] for runs in (ours, others)]
    found = {"ratio": ratio, "target": target.ratio, "verdict": target.verdict(ratio), "equal": equal}
    report.put(("everyday", name), {"title": pair.title, "pagedllm": seconds[0], "other": seconds[1], **found})
    agreement = f"; results {'equal' if equal else 'DIFFER'}" if pair.model.dtype == torch.float32 else ""
    report.say(
        f"\n{name}: {pair.title}\n  pagedllm {min(seconds[0]):.2f} s, {pair.other_name} {min(seconds[1]):.2f} s: "
        f"{ratio:.2f}x {'the time' if target.at_most else 'as fast'}, target {target.ratio:g}x: {found['verdict']}"
        f"{agreement}"
    )


def _tokens(model: Any, tokenizer: Any, rows: int, length: int) -> Tensor:
    rng = random.Random(f"{rows} of {length}")
    return torch.tensor([rng.choices(range(len(tokenizer)), k=length) for _ in range(rows)], device=model.device)


def _generate(model: Any, ids: Tensor, **more: Any) -> Tensor:
    output: Tensor = model.generate(ids, attention_mask=torch.ones_like(ids), **_ANSWER, **more)
    return output
