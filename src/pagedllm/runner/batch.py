"""Turning a plan into the tensors of one packed row."""

from collections.abc import Sequence

import numpy as np
import torch

from pagedllm.models.attention import PackedRow
from pagedllm.runner.transfer import to_device
from pagedllm.step import Chunk
from pagedllm_kernels import AttentionBatch


def pack(chunks: Sequence[Chunk], page_size: int, device: torch.device) -> PackedRow:
    """The row's logits are those of each draw, then each chunk's scored or kept ones.

    Either all chunks have embeddings, or none.
    """
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    starts = np.array([chunk.start for chunk in chunks])
    widths = np.array([len(chunk.pages) for chunk in chunks])
    row_starts = np.concatenate(([0], counts.cumsum()))

    table = np.zeros((len(chunks), widths.max()), np.int32)
    table[np.arange(table.shape[1]) < widths[:, None]] = np.frombuffer(b"".join([c.pages for c in chunks]), np.int32)
    tokens = np.frombuffer(b"".join([chunk.tokens for chunk in chunks]), np.int32)
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(len(tokens)) + (starts - row_starts[:-1])[owners]
    slots = table[owners, positions // page_size] * page_size + positions % page_size

    logit_rows = [row_starts[1:][[chunk.draw is not None for chunk in chunks]] - 1]
    for index, chunk in enumerate(chunks):
        if chunk.scoring is not None:
            logit_rows.append(row_starts[index] + np.arange(len(chunk.scoring.targets)))
        if chunk.keep:
            logit_rows.append(row_starts[index + 1] + np.arange(-chunk.keep, 0))
        if chunk.positions is not None:
            positions[row_starts[index] : row_starts[index + 1]] = chunk.positions

    # One buffer, so one copy to the device.
    parts = [tokens, positions, np.concatenate(logit_rows), slots, row_starts, starts + counts, table.ravel()]
    sent = to_device(np.concatenate(parts, dtype=np.int32), device).split([len(part) for part in parts])
    return PackedRow(
        tokens=sent[0].long(),
        positions=sent[1].long(),
        logit_rows=sent[2].long(),
        slots=sent[3],
        attention=AttentionBatch(sent[4], sent[5], sent[6].view(table.shape), int(counts.max())),
        embeddings=None if chunks[0].embeddings is None else torch.cat([chunk.embeddings for chunk in chunks]),
    )
