"""What the benchmark asks for. Prompts are random token ids, and every answer runs to a set length."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    answer_lengths: list[int]
    shared_tokens: int = 0  # all prompts start with the same so many


def _build(name: str, vocab: int, prompt_lengths: list[int], answer_lengths: list[int], shared: int = 0) -> Workload:
    rng = random.Random(name)
    context = rng.choices(range(vocab), k=shared)
    return Workload(name, [context + rng.choices(range(vocab), k=n) for n in prompt_lengths], answer_lengths, shared)


def _long_tailed(rng: random.Random, count: int, median: int, most: int) -> list[int]:
    return [max(4, min(most, round(median * rng.lognormvariate(0, 0.9)))) for _ in range(count)]


def _uniform(rng: random.Random, count: int, least: int, most: int) -> list[int]:
    return [rng.randint(least, most) for _ in range(count)]


def standard(vocab: int) -> list[Workload]:
    """The workloads for any model on any device."""
    rng = random.Random(0)
    return [
        _build("single", vocab, [32], [96]),
        _build("mixed", vocab, _long_tailed(rng, 32, 60, 512), _long_tailed(rng, 32, 28, 192)),
        _build("shared", vocab, _uniform(rng, 16, 8, 24), _uniform(rng, 16, 16, 48), shared=512),
    ]


def gpu_large_model(vocab: int) -> list[Workload]:
    rng = random.Random(0)
    return [
        _build("single", vocab, [32], [256]),
        _build("shared", vocab, _uniform(rng, 64, 16, 48), _uniform(rng, 64, 64, 128), shared=4096),
    ]


def gpu_small_model(vocab: int) -> list[Workload]:
    rng = random.Random(0)
    return [_build("mixed", vocab, _uniform(rng, 256, 100, 1024), _uniform(rng, 256, 100, 1024))]
