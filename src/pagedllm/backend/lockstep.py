"""The cache that stock's own decoding loop is given, so that its forward passes run on the engine.

The loop, and with it all of the user's code, stays on the caller's thread. Each pass sends every row as a new
request that starts from the pages of that row's last one. So reordering and cropping only change what the
next pass starts from.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from pagedllm.backend import arguments, rows
from pagedllm.backend.completion import Gathered, complete, hidden_states
from pagedllm.backend.history import History
from pagedllm.devices import is_gpu
from pagedllm.engine.call import Call
from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.request import Extension, Request
from pagedllm.engine.requests.spec import Spec, Wants
from pagedllm.runner.capture_lock import only_waiting


class LockstepCache(DynamicCache):
    def __init__(self, engine: Engine, carried: int = 0) -> None:
        """It stands in for a cache of the user's that holds so many `carried` tokens."""
        super().__init__()
        self.history: History | None = None
        self.wants = Wants()
        self._engine = engine
        self._carried = carried
        self._rows: list[Request] = []  # the last request of each row; equal rows have the same one
        self._held: set[Request] = set()
        self._right_padded = np.zeros(0, bool)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._carried if self.history is None else self.history.width

    def reorder_cache(self, beam_idx: Tensor) -> None:
        assert self.history is not None
        order = beam_idx.tolist()
        self.history, self._rows = self.history.reordered(order), [self._rows[row] for row in order]

    def crop(self, tokens_to_remove: int) -> None:
        assert self.history is not None
        self.history = self.history.cropped(self.history.width - abs(int(tokens_to_remove)))

    def continued(self, ids: np.ndarray | None, mask: Tensor | None, positions: Tensor | None) -> History:
        """The history after these new tokens, once it is sure that the engine can run it."""
        assert self.history is not None
        past = self.history.width
        kept = None if ids is None else rows.host_mask(mask, (len(ids), past + ids.shape[1]))
        if ids is None or kept is None or not kept[:, past:].all():
            raise arguments.refuse(
                "this model's prepare_inputs_for_generation", "it adds embeddings or padding to an answer"
            )
        if not np.array_equal(kept[:, :past], self.history.mask):
            # The engine would compute the other tokens again, where stock keeps their keys.
            raise arguments.refuse("this model's prepare_inputs_for_generation", "it changes the mask of past tokens")
        self._engine.limits.check_tokens("The answer", ids.ravel().tolist())
        given = past + np.arange(ids.shape[1]) if positions is None else rows.host_positions(positions, ids.shape)
        # Stock would go on from the position of the padding.
        counted = self.history.extended(ids).positions[:, past:] if self._right_padded.any() else 0
        return self.history.extended(ids, np.where(self._right_padded[:, None], counted, given))

    def extend(self, history: History, keep: int) -> tuple[Tensor, Any]:
        """Compute what `history` adds. Returns the last logits, `[batch, keep, vocab]`, and any hidden states."""
        if error := next((request.error for request in self._rows if request.error), None):
            raise error
        if self.history is None:
            self._right_padded = ~history.mask[:, -1]
        new = history.mask[:, self.get_seq_length() :]
        inherited, keep = history.mask[:, : self.get_seq_length()].sum(1).tolist(), min(keep, int(new.sum(1).min()))
        distinct: dict[object, Request] = {}
        requests = []
        for row in range(len(history.ids)):
            request = self._request(history, row, inherited[row], keep)
            requests.append(distinct.setdefault(_likeness(request), request))

        heirs = Counter(_extension(request).parent for request in distinct.values())
        for parent in self._held:
            _extension(parent).heirs = heirs[parent]
        if childless := [parent for parent in self._held if not heirs[parent]]:
            self._engine.release(childless)
        self._held.update(distinct.values())
        # The user's code runs between this pass and the next, which starts from its pages.
        only_waiting(lambda: Call(self._engine, list(distinct.values())).wait(blocking=False))
        self.history, self._rows, self._held = history, requests, set(distinct.values())

        parts = [part for request in requests for part in request.found.logits]
        if is_gpu(parts[0].device):
            for part in parts:
                part.record_stream(torch.cuda.current_stream(part.device))
        hidden = hidden_states([Gathered().add(request) for request in requests], new) if self.wants.hidden else None
        return torch.cat(parts).view(len(requests), keep, -1), hidden

    def finish(self) -> list[Gathered]:
        """Close it, and return each row's past if that is wanted."""
        assert self.history is not None
        requests = self._rows
        self.close(export=self.wants.past)
        found = [Gathered().add(request) for request in requests]
        complete(self._engine, self.history, found, self.wants, [0] * len(found))
        return found

    def close(self, export: bool = False) -> None:
        """Free the pages, and return when that is done."""
        if self._held:
            # In the rows' order, which is the same on every rank.
            self._engine.release(list(dict.fromkeys([*self._rows, *self._held])), wait=True, export=export)
            self._held, self._rows = set(), []

    def _request(self, history: History, row: int, inherited: int, keep: int) -> Request:
        positions, parent = history.positions[row, history.mask[row]], self._rows[row] if self._rows else None
        if len(positions) > self._engine.limits.pool_tokens:
            self._engine.limits.check_fits("A row", len(positions), 1)
        rows.check_positions(self._engine, positions.min(), positions.max())
        source = history.source(row) if parent is None else replace(history.source(row), first_pass=parent.first_pass)
        spec = Spec(0, source=source, wants=replace(self.wants, last_logits=keep, hidden_from=inherited))
        return Request(history.tokens(row), spec, Extension(parent, inherited))


def _extension(request: Any) -> Extension:
    extension: Extension = request.extension
    return extension


def _likeness(request: Request) -> object:
    source, columns = request.spec.source, request.spec.source.columns
    return request.tokens.tobytes(), source.adapter, source.carried, *columns.jumps.items(), *columns.stamps.items()
