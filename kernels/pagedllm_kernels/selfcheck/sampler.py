"""The trial of the sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.draws import BIAS_SHIFT, BIASES, DRAW, DRAW_WIDTH, IN_PROMPT, STOPS, streams
from pagedllm_kernels.gpu.tiles import tiles_in
from pagedllm_kernels.selfcheck.needs import Logits
from pagedllm_kernels.selfcheck.trial import SAMPLER, Inputs, Judge, Trial, is_interpreted

_GREEDY = {"top_p": 1.0, "log_min_p": -math.inf, "allowed": -1, "repetition": 1.0}
_PENALTIES = {"marked": 1, "repetition": 1.5, "frequency": 2.0, "presence": 1.0}
_SETTINGS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "allowed": 1, "counts": 1, "biased": 1, **_PENALTIES},
    {"seat": -1},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 20.0, "top_p": 0.5},  # so flat that the best few tokens fall short
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 2.0, "top_p": 0.7, "log_min_p": -1.0, "min_p_first": 1},
    {"temperature": 1.0, "typical_p": 0.4},
    {"temperature": 2.0, "top_k": 30, "typical_p": 0.6},
    {"marked": 1, "biased": 1},
    {"allowed": 0},
    {"marked": 1, "bans": 1},
    {"counts": 1, **_PENALTIES},
    {"guessed": 1, "guess": 0, **_PENALTIES},
)
# Rounding may tip a near tie, in one row. A fault shows in each copy of the settings that it touches.
_COPIES, _MOST_TIES = 3, 1


@dataclass(frozen=True)
class SamplerTrial(Trial):
    logits: Logits
    KERNELS = (SAMPLER,)

    def run(self, judge: Judge) -> None:
        inputs, (_, dtype, vocab) = Inputs(self.device), self.logits
        settings = _SETTINGS[:3] if is_interpreted() else _SETTINGS * _COPIES
        rows = len(settings)
        logits = inputs.normal(rows, vocab, dtype=dtype, spread=3)
        flags = inputs.int32([0, 0, 0, 1, 2, IN_PROMPT, STOPS, STOPS])
        marks = flags[inputs.integers(rows, vocab, high=len(flags))]
        marks += (inputs.integers(rows, vocab, high=BIASES) << BIAS_SHIFT).int()
        biases = inputs.normal(rows, BIASES, dtype=torch.float32, spread=3)
        biases[:, ::4] = -math.inf
        marks = torch.cat((marks, biases.view(torch.int32)), 1)
        allowed = inputs.integers(2, tiles_in(vocab, 8), high=256).to(torch.uint8)
        draws = torch.from_numpy(_draws(settings).view(np.int32).reshape(rows, DRAW_WIDTH)).to(self.device)

        def drawn(sample: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
            counted = marks.clone()
            return sample(logits, draws, counted, allowed), counted

        def compare(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> str:
            wrong = int(((actual[0] != expected[0]) | (actual[1] != expected[1]).any(1)).sum())
            ties = _MOST_TIES if rows > len(_SETTINGS) else 0
            return f"{wrong} of its {rows} draws were not the reference's" if wrong > ties else ""

        judge.hold(SAMPLER, lambda: drawn(gpu.sample), lambda: drawn(reference.sample), compare)


def _draws(settings: tuple[dict[str, Any], ...]) -> np.ndarray:
    draws, numbers = np.zeros(len(settings), DRAW), np.arange(len(settings))
    draws["stream"], draws["seat"] = streams(numbers, numbers), numbers
    for row, own in enumerate(settings):
        for name, value in (_GREEDY | own).items():
            draws[name][row] = value
    return draws
