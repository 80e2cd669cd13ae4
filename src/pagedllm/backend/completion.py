"""Computing what stock would have, and the engine has not: mostly the padding after a row's end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm.backend import carried
from pagedllm.backend.history import History
from pagedllm.engine.call import Call
from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Spec, Wants
from pagedllm.runner.capture_lock import only_waiting
from pagedllm.step import Parcel


@dataclass
class Gathered:
    """What has been found for one row, by one request or several."""

    logits: list[Any] = field(default_factory=list)
    hidden: list[tuple[Any, ...]] = field(default_factory=list)
    past: Parcel | None = None

    def add(self, request: Request) -> "Gathered":
        found = request.found
        self.logits += found.logits
        self.hidden += found.hidden
        if found.past is not None:
            found.past.wait()
            self.past = carried.joined(self.past, found.past)
        return self


def complete(engine: Engine, history: History, rows: Sequence[Gathered], wants: Wants, missing: Sequence[int]) -> None:
    """Bring `rows` up to all of `history`. Each is `missing` the logits and hidden states of so many last tokens."""
    lengths, missing = history.mask.sum(1).tolist(), list(missing)
    for row, length in zip(rows, lengths, strict=True):
        if row.past is not None and row.past.end > length and row.past.states:
            row.past = None  # a state cannot be taken back

    def request(index: int) -> Request | None:
        row, length, source = rows[index], lengths[index], history.source(index)
        lacks_past = wants.past and (row.past is None or row.past.end < length)
        if not (lacks_past or (missing[index] and (wants.drawn_logits or wants.hidden))):
            return None
        if row.past is not None:
            source = replace(source, carried=carried.joined(source.carried, row.past))
        logits, hidden = missing[index] * wants.drawn_logits, missing[index] > 0 and wants.hidden
        own = Wants(last_logits=logits, hidden=hidden, hidden_from=length - missing[index], past=wants.past)
        return Request(history.tokens(index), Spec(0, source=source, wants=own))

    # Once more, if a shortage of memory took a request's pages just as it ended.
    while requests := {index: made for index in range(len(rows)) if (made := request(index)) is not None}:
        only_waiting(Call(engine, list(requests.values())).wait)
        for index, made in requests.items():
            rows[index].add(made)
            missing[index] = 0


def hidden_states(rows: Sequence[Gathered], mask: np.ndarray) -> tuple[Tensor | None, ...]:
    """For each layer, `[..., batch, width, hidden]`, with zeros where `mask` has no token."""

    def of_layer(layer: int) -> Tensor | None:
        if rows[0].hidden[0][layer] is None:
            return None
        return carried.padded([torch.cat([part[layer] for part in row.hidden], -2) for row in rows], mask, -3)

    return tuple(map(of_layer, range(len(rows[0].hidden[0]))))
