"""Random choices that depend only on a request's seed and on how far it has got."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pagedllm.runner.transfer import to_device

_GROUP = 256
_GAP = np.uint64(0x9E3779B97F4A7C15)


def gumbel_choice(weights: Tensor, keys: Sequence[tuple[int, int]]) -> Tensor:
    """A column for each row of `weights`, `[rows, vocab]`, in proportion. `keys` are (seed, draw number).

    With Gumbel noise, a rounding error in the weights rarely changes the choice; with a cumulative sum it
    often would. Choosing a group, then a token in it, needs far less noise than one value a token.
    """
    rows, vocab = weights.shape
    groups = torch.nn.functional.pad(weights, (0, -vocab % _GROUP)).view(rows, -1, _GROUP)
    waits = to_device(_exponentials(keys, _GROUP + groups.shape[1]), weights.device)
    group = (groups.sum(-1) / waits[:, _GROUP:]).argmax(-1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * _GROUP + (members / waits[:, :_GROUP]).argmax(-1)


def _exponentials(keys: Sequence[tuple[int, int]], count: int) -> np.ndarray:
    seeds, numbers = np.array([(seed % 2**64, number) for seed, number in keys], np.uint64).T
    streams = _mix(_mix(seeds) + numbers * _GAP)
    bits = _mix(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GAP)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return (-np.log(uniform)).astype(np.float32)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
