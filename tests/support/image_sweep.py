"""Holds a tiny random model of every image-text type to stock, on prompts with pictures."""

import torch

import pagedllm
import pictures
from pictures import Picture, words

_NEW_TOKENS = 6
_OPTIONS = {"max_num_batched_tokens": 19, "max_num_seqs": 8}
_BEFORE, _AFTER = words(19), words(21, seed=1)
# One picture; the same with another question; another picture in its place; two; none.
_ROWS = [
    [*_BEFORE, Picture(1), *_AFTER],
    [*_BEFORE, Picture(1), *_AFTER[:-3], 9],
    [*_BEFORE, Picture(2), *_AFTER],
    [5, Picture(3, wide=True), *words(23, seed=2), Picture(1), 6],
    words(9, seed=3),
]
_SETTINGS = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def prepare(name):
    """The model, and stock's logits for each row alone."""
    model = pictures.build(name)
    banned = {"suppress_tokens": pictures.MARKS}  # stock would take one for a place of an image
    outputs = [model.generate(**pictures.batch(model, [row]), **_SETTINGS, **banned) for row in _ROWS]
    expected = [torch.cat(output.logits).log_softmax(-1) for output in outputs]
    if not (expected[0][0] - expected[2][0]).clamp(-1e4, 1e4).nan_to_num().abs().max() > 0.005:
        raise ValueError("its logits hardly depend on the picture")
    return model, expected


def answers(model):
    """Yields what ran, the row's number and its logits: all rows in one batch, and then each on the cached pages."""
    pagedllm.enable(model, **_OPTIONS)
    for stage, numbers in [("a batch", range(len(_ROWS))), *(("a repeat", [n]) for n in range(len(_ROWS)))]:
        inputs = pictures.batch(model, [_ROWS[n] for n in numbers])
        output = model.generate(**inputs, **_SETTINGS, suppress_tokens=pictures.MARKS, backend="paged")
        for number, logits in zip(numbers, torch.stack(output.logits, 1), strict=True):
            yield stage, number, logits.log_softmax(-1)
