"""Log-probabilities in the two shapes that OpenAI has for them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pagedllm.outputs import Logprob

Found = dict[int, Logprob]

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell


def for_chat(tokens: Sequence[int], steps: Sequence[Found], alternatives: int) -> dict[str, Any]:
    content = [
        _entry(found[token]) | {"top_logprobs": list(map(_entry, _likeliest(found)[:alternatives]))}
        for token, found in zip(tokens, steps, strict=True)
    ]
    return {"content": content, "refusal": None}


def for_text(tokens: Sequence[int], steps: Sequence[Found], offset: int) -> dict[str, list[Any]]:
    """The first token's text begins at `offset`."""
    own = [found[token] for token, found in zip(tokens, steps, strict=True)]
    texts = [each.decoded_token or "" for each in own]
    return {
        "tokens": texts,
        "token_logprobs": [max(each.logprob, _LEAST) for each in own],
        "top_logprobs": list(map(_by_text, steps)),
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }


def _likeliest(found: Found) -> list[Logprob]:
    return sorted(found.values(), key=lambda each: each.rank)


def _by_text(found: Found) -> dict[str, float]:
    """Parts of characters all have one text, which stands for the likeliest of them."""
    texts: dict[str, float] = {}
    for each in _likeliest(found):
        texts.setdefault(each.decoded_token or "", max(each.logprob, _LEAST))
    return texts


def _entry(found: Logprob) -> dict[str, Any]:
    text = found.decoded_token or ""
    spelled = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": max(found.logprob, _LEAST), "bytes": spelled}
