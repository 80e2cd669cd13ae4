"""Random choices that depend only on a request's seed and on how far it has got."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pagedllm.runner.transfer import to_device

Integers = TypeVar("Integers", np.ndarray, Tensor)

_GROUP = 256
# SplitMix64's constants, as the signed numbers that have their bits.
_GAP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def gumbel_choice(weights: Tensor, seeds: np.ndarray, numbers: np.ndarray) -> Tensor:
    """A column for each row of `weights`, `[rows, vocab]`, in proportion. `numbers` count each seed's draws.

    With Gumbel noise, a rounding error in the weights rarely changes the choice; with a cumulative sum it
    often would. Choosing a group, then a token in it, needs far less noise than one value a token.
    """
    rows, vocab = weights.shape
    groups = torch.nn.functional.pad(weights, (0, -vocab % _GROUP)).view(rows, -1, _GROUP)
    place = weights.device if weights.is_cuda else torch.device("cpu")  # other devices may lack float64
    streams = to_device(_mix(_mix(seeds) + numbers.astype(np.int64) * _GAP), place)
    bits = _mix(streams[:, None] + torch.arange(1, _GROUP + groups.shape[1] + 1, device=place) * _GAP)
    waits = _shifted(bits, 12).double().add_(0.5).div_(2**52).log_().neg_().to(weights.device, torch.float32)
    group = (groups.sum(-1) / waits[:, _GROUP:]).argmax(-1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * _GROUP + (members / waits[:, :_GROUP]).argmax(-1)


def _mix(values: Integers) -> Integers:
    for shift, factor in _ROUNDS:
        values = (values ^ _shifted(values, shift)) * factor
    return values


def _shifted(values: Integers, bits: int) -> Integers:
    """To the right, as if they had no sign."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)
