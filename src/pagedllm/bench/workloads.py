"""What the benchmark asks for, and the workloads of random token ids. Every answer runs to a set length."""

import itertools
import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    answer_lengths: list[int]
    shared_tokens: int = 0  # all prompts start with the same so many
    at_once: int | None = None  # so many are sent together, when those before them have ended; by default, all
    arrivals: list[float] | None = None  # or each is sent so many seconds after the start
    speculative: bool = False  # whether to guess tokens; random prompts give answers that loop, which flatters that

    @property
    def waves(self) -> list[range]:
        """The indices of the requests that are sent together."""
        count = len(self.prompts)
        size = self.at_once or count
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    @property
    def disguised(self) -> "Workload":
        """The same shapes with other tokens, so that running it caches nothing of use."""
        return replace(self, prompts=[[abs(token - 1) for token in prompt] for prompt in self.prompts], arrivals=None)

    @property
    def warm_up(self) -> "Workload":
        """Enough to reach the kernels that the workload needs."""
        prompts = self.disguised.prompts[:2]
        return replace(self, prompts=prompts, answer_lengths=[4] * len(prompts), arrivals=None)


def _build(name: str, vocab: int, prompt_lengths: list[int], answer_lengths: list[int], shared: int = 0) -> Workload:
    rng = random.Random(name)
    context = rng.choices(range(vocab), k=shared)
    return Workload(name, [context + rng.choices(range(vocab), k=n) for n in prompt_lengths], answer_lengths, shared)


def _long_tailed(rng: random.Random, count: int, median: int, most: int) -> list[int]:
    return [max(4, min(most, round(median * rng.lognormvariate(0, 0.9)))) for _ in range(count)]


def _uniform(rng: random.Random, count: int, least: int, most: int) -> list[int]:
    return [rng.randint(least, most) for _ in range(count)]


def _arriving(workload: Workload, per_second: float) -> Workload:
    rng = random.Random(0)
    gaps = [rng.expovariate(per_second) for _ in workload.prompts[1:]]
    return replace(workload, arrivals=list(itertools.accumulate(gaps, initial=0.0)))


def standard(vocab: int) -> list[Workload]:
    """The workloads for any model on any device."""
    rng = random.Random(0)
    return [
        _build("single", vocab, [32], [96]),
        _build("mixed", vocab, _long_tailed(rng, 32, 60, 512), _long_tailed(rng, 32, 28, 192)),
        _build("shared", vocab, _uniform(rng, 16, 8, 24), _uniform(rng, 16, 16, 48), shared=512),
        _arriving(_build("arrivals", vocab, _long_tailed(rng, 20, 60, 256), _long_tailed(rng, 20, 20, 64)), 1),
    ]


def mixed_as(name: str, vocab: int) -> Workload:
    return next(replace(workload, name=name) for workload in standard(vocab) if workload.name == "mixed")


def grpo(vocab: int) -> Workload:
    return _build("grpo", vocab, _uniform(random.Random(0), 8, 64, 128), [64] * 8)


def gpu_large_model(vocab: int) -> list[Workload]:
    rng = random.Random(0)
    return [
        _build("single", vocab, [32], [256]),
        _build("shared", vocab, _uniform(rng, 64, 16, 48), _uniform(rng, 64, 64, 128), shared=4096),
    ]


def gpu_small_model(vocab: int, pool_tokens: int) -> list[Workload]:
    """`mixed` has 256 requests, or half of that and so on, so that all can run at once in `pool_tokens`."""
    rng = random.Random(0)
    prompts, answers, count = _uniform(rng, 256, 100, 1024), _uniform(rng, 256, 100, 1024), 256
    while count > 1 and sum(prompts[:count]) + sum(answers[:count]) > pool_tokens:
        count //= 2
    return [
        _build("mixed", vocab, prompts[:count], answers[:count]),
        _arriving(_build("arrivals", vocab, _uniform(rng, 128, 100, 1024), _uniform(rng, 128, 32, 128)), 25),
    ]
