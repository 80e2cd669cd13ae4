"""Log-probabilities of chosen tokens and their likeliest rivals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagedllm.step import TokenLogprobs


def token_logprobs(logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[TokenLogprobs]:
    """For each row of `logits`, `[rows, vocab]`, its token and that many of the likeliest."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(list(tokens), device=logits.device)[:, None])
    ranks = (logprobs > own).sum(-1) + 1
    best = logprobs.topk(min(max(alternatives), logits.shape[1]))
    rows = zip(
        tokens,
        alternatives,
        own[:, 0].tolist(),
        ranks.tolist(),
        best.indices.tolist(),
        best.values.tolist(),
        strict=True,
    )
    found = []
    for token, count, logprob, rank, ids, values in rows:
        entry = {token: (logprob, rank)}
        entry.update({ids[place]: (values[place], place + 1) for place in range(min(count, len(ids)))})
        found.append(entry)
    return found
