"""What the sampler is told about each row, and where its noise comes from."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Integers = TypeVar("Integers", np.ndarray, Tensor)

# It travels as a row of int32.
DRAW = np.dtype(
    [
        ("stream", "<i8"),  # of noise, from `streams`
        ("seat", "<i4"),  # the request's row of the marks; negative for a row that draws nothing
        ("temperature", "<f4"),  # zero is greedy
        ("top_k", "<i4"),  # zero keeps all
        ("top_p", "<f4"),
        ("log_min_p", "<f4"),
        ("min_p_first", "<i4"),  # whether min_p comes before top_p
        ("typical_p", "<f4"),  # it comes last; zero keeps all
        ("allowed", "<i4"),  # its row of the allowed bits, or negative
        ("marked", "<i4"),  # whether the rest applies
        ("biased", "<i4"),  # whether the marks' biases are added, which comes first
        ("repetition", "<f4"),
        ("frequency", "<f4"),
        ("presence", "<f4"),
        ("bans", "<i4"),  # whether tokens that are marked `STOPS` are banned
        # A draw after a draft's tokens counts them as answered: the `guess` of this row and of those just before.
        ("guessed", "<i4"),
        ("guess", "<i4"),
        ("counts", "<i4"),  # whether the drawn token is added to the marks, which only a seat's one row may do
    ]
)
DRAW_WIDTH = DRAW.itemsize // 4
PLACES = {name: field[1] // 4 for name, field in dict(DRAW.fields or ()).items()}
NO_TOKEN = -1  # drawn from logits that hold NaN, or that allow nothing

# A token's mark: how often the answer holds it, two flags, and from bit `BIAS_SHIFT` on the number of its bias.
ANSWERED, IN_PROMPT, STOPS, BIAS_SHIFT = (1 << 19) - 1, 1 << 19, 1 << 20, 21
# A seat's marks end in so many biases, as the bits of fp32. A float for every token would double their memory.
BIASES = 1024

GROUP = 256  # a draw chooses a group of so many tokens, and then one of those
# SplitMix64's constants, as the signed numbers that have their bits.
GAP = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def streams(seeds: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """One for each draw, which depends only on its request's seed and on how many that has drawn."""
    return mix(mix(seeds) + numbers.astype(np.int64) * GAP)


def mix(values: Integers) -> Integers:
    for shift, factor in ROUNDS:
        values = (values ^ shifted(values, shift)) * factor
    return values


def shifted(values: Integers, bits: int) -> Integers:
    """To the right, as if they had no sign."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)
