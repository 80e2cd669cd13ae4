"""The cache that stock's own decoding loop is given, so that its forward passes run on the engine.

The loop, and with it all of the user's code, stays on the caller's thread. Each pass sends every row as a new
request that starts from the pages of that row's last one. So reordering and cropping only change what the
next pass starts from.
"""

import hashlib
from array import array
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from pagedllm.backend import arguments, rows
from pagedllm.backend.history import History, counted_positions
from pagedllm.devices import is_gpu
from pagedllm.engine.call import Call
from pagedllm.engine.engine import Engine
from pagedllm.engine.request import Extension, Request
from pagedllm.errors import InvalidRequestError
from pagedllm.runner.capture_lock import only_waiting


class LockstepCache(DynamicCache):
    def __init__(self, engine: Engine, salt: bytes) -> None:
        super().__init__()
        self.history: History | None = None
        self._engine = engine
        self._salt = salt
        self._rows: list[Request] = []  # the last request of each row; equal rows have the same one
        self._held: set[Request] = set()
        self._digests: list[bytes] = []  # of each row's embeddings
        self._right_padded = np.zeros(0, bool)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self.history is None else self.history.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        assert self.history is not None
        order = beam_idx.tolist()
        self.history, self._rows = self.history.reordered(order), [self._rows[row] for row in order]

    def crop(self, tokens_to_remove: int) -> None:
        assert self.history is not None
        self.history = self.history.cropped(self.history.columns - abs(int(tokens_to_remove)))

    def prepare(
        self, ids: np.ndarray, embeddings: Tensor | None, mask: Tensor | None, positions: Tensor | None, max_tokens: int
    ) -> History:
        """The history after these new columns, once it is sure that the engine can run it."""
        past = self.get_seq_length()
        kept = rows.host_mask(mask, (len(ids), past + ids.shape[1]))
        if self.history is None:
            rows.check(self._engine, ids, kept, max_tokens)
            self._right_padded = ~kept[:, -1]
            self._digests = [
                b"" if embeddings is None else _digest(embeddings[row], kept[row]) for row in range(len(ids))
            ]
        elif embeddings is not None or not kept[:, past:].all():
            raise arguments.refuse(
                "this model's prepare_inputs_for_generation", "it adds embeddings or padding to an answer"
            )
        elif not np.array_equal(kept[:, :past], self.history.mask):
            # The engine would compute the other columns again, where stock keeps their keys.
            raise arguments.refuse("this model's prepare_inputs_for_generation", "it changes the mask of past tokens")

        given = past + np.arange(ids.shape[1]) if positions is None else positions.cpu().numpy()
        if given.shape not in ((ids.shape[1],), (1, ids.shape[1]), ids.shape):
            raise arguments.refuse("position_ids", f"their shape is {list(given.shape)}, not {list(ids.shape)}")
        # Stock would go on from the position of the padding.
        given = np.where(self._right_padded[:, None], counted_positions(kept)[:, past:], given)
        if self.history is None:
            return History(ids, kept, given, embeddings)
        self._engine.limits.check_tokens("The answer", ids.ravel().tolist())
        return self.history.extended(ids, kept, given)

    def extend(self, history: History, keep: int) -> Tensor:
        """Compute what `history` adds. Returns the logits of each row's last `keep` tokens, `[batch, keep, vocab]`."""
        if error := next((request.error for request in self._rows if request.error), None):
            raise error
        inherited = history.mask[:, : self.get_seq_length()].sum(1).tolist()
        keep = min(keep, int(history.mask[:, self.get_seq_length() :].sum(1).min()))
        distinct: dict[tuple[bytes, bytes], Request] = {}
        requests = []
        for row in range(len(history.ids)):
            request = self._request(
                history, row, Extension(keep, self._rows[row] if self._rows else None, inherited[row])
            )
            requests.append(distinct.setdefault((request.tokens.tobytes(), request.salt), request))

        heirs = Counter(_extension(request).parent for request in distinct.values())
        for parent in self._held:
            _extension(parent).heirs = heirs[parent]
        if childless := [parent for parent in self._held if not heirs[parent]]:
            self._engine.release(childless)
        self._held.update(distinct.values())
        # The user's code runs between this pass and the next, which starts from its pages.
        only_waiting(lambda: Call(self._engine, list(distinct.values())).wait(blocking=False))
        self.history, self._rows, self._held = history, requests, set(distinct.values())

        parts = [part for request in requests for part in _extension(request).logits]
        if is_gpu(parts[0].device):
            for part in parts:
                part.record_stream(torch.cuda.current_stream(part.device))
        return torch.cat(parts).view(len(requests), keep, -1)

    def close(self) -> None:
        """Free the pages, and return when that is done."""
        if self._held:
            self._engine.release(list(self._held), wait=True)
            self._held, self._rows = set(), []

    def _request(self, history: History, row: int, extension: Extension) -> Request:
        kept = history.mask[row]
        positions = history.positions[row, kept]
        self._check_room(positions)
        # Pages are shared only where the positions jump at the same places by the same amounts.
        jumps = np.diff(positions, prepend=-1) - 1
        places = np.flatnonzero(jumps)
        embeddings = None if extension.parent is None else extension.parent.embeddings
        if extension.parent is None and history.embeddings is not None:
            embeddings = history.embeddings[row, torch.from_numpy(kept)]
        return Request(
            _integers(history.ids[row, kept]),
            max_tokens=0,
            salt=self._salt + self._digests[row] + np.stack((places, jumps[places])).tobytes(),
            extension=extension,
            positions=_integers(positions) if len(places) else None,
            embeddings=embeddings,
            first_pass=int(positions.max()) + 1 if extension.parent is None else extension.parent.first_pass,
        )

    def _check_room(self, positions: np.ndarray) -> None:
        """The loop is not ours, and a step that failed would fail other callers too."""
        model, limits = self._engine.model, self._engine.limits
        if len(positions) > limits.pool_tokens:
            limits.check_fits("A row", len(positions), 1)
        if not model.extrapolates and not 0 <= positions.min() <= positions.max() < (model.max_positions or 2**31):
            raise InvalidRequestError(
                f"position_ids run from {positions.min()} to {positions.max()}, "
                f"but the model has {model.max_positions} positions."
            )


def _extension(request: Any) -> Extension:
    extension: Extension = request.extension
    return extension


def _integers(values: np.ndarray) -> "array[int]":
    return array("i", values.astype(np.int32).tobytes())


def _digest(embeddings: Tensor, kept: np.ndarray) -> bytes:
    return hashlib.sha256(embeddings.cpu()[torch.from_numpy(kept)].view(torch.uint8).numpy().tobytes()).digest()
