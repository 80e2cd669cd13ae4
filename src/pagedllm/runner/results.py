"""Sorting a pass's tokens and logits into a step's result."""

import numpy as np
from torch import Tensor

from pagedllm.runner.logprobs import token_logprobs
from pagedllm.step import NO_TOKEN, Chunk, StepResult


def read_result(
    chunks: dict[int, Chunk], logits: Tensor, tokens: list[int], alternatives: np.ndarray, result: StepResult
) -> None:
    """`logits` is in the order that `pack` gives. `alternatives` is, for each draw, negative unless it is scored."""
    row = len(tokens) - sum(len(chunk.draws) for chunk in chunks.values())
    result.decoded += tokens[:row]
    asking = {}
    for index, chunk in chunks.items():
        if chunk.draws:
            result.tokens[index] = tokens[row : row + len(chunk.draws)]
            if alternatives[row] >= 0 and tokens[row] != NO_TOKEN:
                asking[index] = row
            row += len(chunk.draws)
    if rows := list(asking.values()):
        found = token_logprobs(logits[rows], [tokens[n] for n in rows], alternatives[rows].tolist())
        result.logprobs.update(zip(asking, found, strict=True))

    for index, chunk in chunks.items():
        if chunk.scoring is not None:
            targets, count = chunk.scoring.targets, len(chunk.scoring.targets)
            wanted = [chunk.scoring.alternatives] * count
            result.prompt_logprobs[index] = token_logprobs(logits[row : row + count], targets, wanted)
            row += count
        if chunk.keep:
            result.logits[index] = logits[row : row + chunk.keep]
            row += chunk.keep
