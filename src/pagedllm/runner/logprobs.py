"""Log-probabilities of chosen tokens and their likeliest rivals."""

from collections.abc import Callable, Sequence

from torch import Tensor

from pagedllm.runner.transfer import to_host
from pagedllm.step import TokenLogprobs


def start_logprobs(logits: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> Callable[[], list[TokenLogprobs]]:
    """For each row of `logits`, `[rows, vocab]`, its token and that many of the likeliest. The function waits."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])  # a row that drew nothing has failed anyway
    best = logprobs.topk(min(max(alternatives), logits.shape[1]))
    arrived = to_host(tokens, own[:, 0], (logprobs > own).sum(-1) + 1, best.indices, best.values)

    def read() -> list[TokenLogprobs]:
        found = []
        for count, token, logprob, rank, ids, values in zip(alternatives, *arrived(), strict=True):
            entry = {token: (logprob, rank)}
            entry.update({ids[place]: (values[place], place + 1) for place in range(min(count, len(ids)))})
            found.append(entry)
        return found

    return read
