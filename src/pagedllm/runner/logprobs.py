"""Log-probabilities of chosen tokens and their likeliest rivals."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.runner.transfer import to_host
from pagedllm.step import TokenLogprobs

# On a CPU, more at once would leave the cache, and take fresh memory from the system at each step.
_CACHED_LOGITS = 2**20


def start_logprobs(logits: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> Callable[[], list[TokenLogprobs]]:
    """For each row of `logits`, `[rows, vocab]`, its token and that many of the likeliest. The function waits."""
    rows = len(logits) if is_gpu(logits.device) else max(1, _CACHED_LOGITS // logits.shape[1])
    parts = [_measure(*part, max(alternatives)) for part in zip(logits.split(rows), tokens.split(rows), strict=True)]
    arrived = to_host(tokens, *(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def read() -> list[TokenLogprobs]:
        found = []
        for count, token, logprob, rank, ids, values in zip(alternatives, *arrived(), strict=True):
            entry = {token: (logprob, rank)}
            entry.update({ids[place]: (values[place], place + 1) for place in range(min(count, len(ids)))})
            found.append(entry)
        return found

    return read


def _measure(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, ...]:
    """Each token's logprob and rank, and the ids and logprobs of the likeliest."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])  # a row that drew nothing has failed anyway
    best = logprobs.topk(min(alternatives, logits.shape[1]))
    return own[:, 0], logprobs.gt_(own).sum(-1).long() + 1, best.indices, best.values
