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
    expected = [logits(model, [row], "transformers")[0] for row in range(len(_ROWS))]
    if not (expected[0][0] - expected[2][0]).clamp(-1e4, 1e4).nan_to_num().abs().max() > 0.005:
        raise ValueError("its logits hardly depend on the picture")
    return pagedllm.enable(model, **_OPTIONS), expected


def calls():
    """The numbers of each call's rows: all in one batch, and then each on the cached pages."""
    return [list(range(len(_ROWS))), *([row] for row in range(len(_ROWS)))]


def logits(model, rows, backend):
    inputs = pictures.batch(model, [_ROWS[row] for row in rows])
    # Stock would take a mark in an answer for the place of an image.
    output = model.generate(**inputs, **_SETTINGS, suppress_tokens=pictures.MARKS, backend=backend)
    return torch.stack(output.logits, 1).log_softmax(-1)
