"""Sorting a pass's tokens and logits into a step's result."""

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from pagedllm.runner.logprobs import start_logprobs
from pagedllm.runner.transfer import to_device, to_host
from pagedllm.step import NO_TOKEN, Chunk, Decodes, StepResult


def start_result(
    decodes: Decodes, chunks: dict[int, Chunk], logits: Tensor, tokens: Tensor, settings: np.ndarray
) -> Callable[[StepResult], None]:
    """Queue all that reads the two tensors, which the next step may overwrite. The function waits, and fills in.

    They are in the order that `pack` gives. `settings` has those of each draw's seat.
    """
    alternatives, seats = settings["logprobs"], settings["draw"]["seat"]
    asking = np.flatnonzero(alternatives >= 0)
    drawn_logprobs: Callable[[], list] = list
    if len(asking):
        rows = to_device(asking, logits.device)
        drawn_logprobs = start_logprobs(logits[rows], tokens[rows], alternatives[asking].tolist())

    drawn_logits = {}
    if len(keeping := np.flatnonzero(settings["keeps_logits"])):
        runs = {seat: len(list(run)) for seat, run in itertools.groupby(seats[keeping].tolist())}
        drawn_logits = dict(zip(runs, logits[to_device(keeping, logits.device)].split([*runs.values()]), strict=True))

    row, scored, kept = len(tokens), {}, {}
    for index, chunk in chunks.items():
        if chunk.scoring is not None:
            targets = to_device(np.array(chunk.scoring.targets), logits.device)
            wanted = [chunk.scoring.alternatives] * len(targets)
            scored[index] = start_logprobs(logits[row : row + len(targets)], targets, wanted)
            row += len(targets)
        if chunk.keep:
            kept[index] = logits[row : row + chunk.keep].clone()
            row += chunk.keep
    arrived = to_host(tokens)

    def read(result: StepResult) -> None:
        (drawn,), row = arrived(), len(decodes.seats)
        found = {n: each for n, each in zip(asking.tolist(), drawn_logprobs(), strict=True) if drawn[n] != NO_TOKEN}
        result.decoded += drawn[:row]
        result.decoded_logprobs.update({decodes.seats[n]: each for n, each in found.items() if n < row})
        for index, chunk in chunks.items():
            if chunk.draws:
                result.tokens[index] = drawn[row : row + chunk.draws]
                if row in found:
                    result.logprobs[index] = found[row]
                row += chunk.draws
        result.prompt_logprobs.update({index: wait() for index, wait in scored.items()})
        result.logits.update(kept)
        result.drawn_logits.update(drawn_logits)

    return read
