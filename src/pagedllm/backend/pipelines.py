"""Keeping the engine full under a pipeline, which calls `generate` one small batch at a time.

The pipeline's `forward` runs twice for each batch. The first run is ahead of time, on a copy: `generate`
submits the rows and unwinds. The second is in its turn, and `generate` hands over the result. A larger
`batch_size` would change the results, and threads would break `set_seed`.
"""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers import ImageTextToTextPipeline, TextGenerationPipeline

from pagedllm.backend import choice
from pagedllm.backend.facade import NeedsLockstepError
from pagedllm.backend.free_running import FreeRun
from pagedllm.engine.lifecycle import registry
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.interrupts import then_surely
from pagedllm.models import private_names
from pagedllm.models.loading import unwrap
from pagedllm.models.watching.user_code import from_library

# Results come in order, so a long answer holds back this many times max_num_seqs before the engine runs dry.
_BATCHES_AHEAD = 4
_BYTES_AHEAD = 2**30  # a batch keeps its pixels until its turn


class _Submitted(Exception):
    pass


@dataclass
class Ticket:
    """Without a run, it asks `generate` only to submit. With one, it stands in for the call."""

    run: FreeRun | None = None

    def redeem_later(self, run: FreeRun) -> NoReturn:
        self.run = run
        run.call.submit()
        raise _Submitted

    @property
    def rows(self) -> int:
        return 1 if self.run is None else len(self.run.requests)

    @property
    def ready(self) -> bool:
        return self.run is None or all(request.ended for request in self.run.requests)

    def cancel(self) -> None:
        if self.run is not None:
            self.run.call.close()


_ticket: ContextVar[Ticket | None] = ContextVar("pagedllm_ticket", default=None)


def take_ticket() -> Ticket | None:
    """It is for one call of `generate`, and not for any that that call makes."""
    ticket = _ticket.get()
    if ticket is not None:
        _ticket.set(None)
    return ticket


def install(generate: Any) -> None:
    """`generate` is our wrapper, the only one that is known to bear being called twice."""
    for kind in (TextGenerationPipeline, ImageTextToTextPipeline):
        _install(kind, generate)


def _install(kind: Any, generate: Any) -> None:
    stock = kind.get_iterator

    @functools.wraps(stock)
    def get_iterator(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        iterator = stock(self, inputs, *args, **kwargs)
        # A generator may wait for earlier results, and a subclass may do things that must not happen twice.
        if isinstance(inputs, Sized) and private_names.has_stock_forward(self, kind):
            with contextlib.suppress(InvalidRequestError):  # not a torch model, or a backend that generate will name
                _read_ahead(self, iterator.loader, generate)
        return iterator

    kind.get_iterator = get_iterator


def _read_ahead(pipeline: Any, stage: Any, generate: Any) -> None:
    """`stage` is the iterator that calls `forward` on each batch."""
    model = unwrap(pipeline.model)
    arguments = (
        (stage.params.get("generate_kwargs") or {}) if isinstance(pipeline, ImageTextToTextPipeline) else stage.params
    )
    config = arguments.get("generation_config", getattr(pipeline, "generation_config", None))
    if (
        choice.choose(model, arguments.get("backend"), config) != "transformers"
        and getattr(model.generate, "__func__", None) is generate
        and (pipeline.model is model or from_library(pipeline.model.generate))
    ):
        ahead = _LookAhead(stage.loader, functools.partial(stage.infer, **stage.params), model)
        stage.loader, stage.infer = ahead, ahead.forward


def _bytes(batch: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in batch.values() if isinstance(value, Tensor))


class _LookAhead:
    def __init__(self, batches: Any, forward: Any, model: Any) -> None:
        self._batches = batches
        self._forward = forward
        self._most_rows = _BATCHES_AHEAD * registry.attachment(model).options.current().max_num_seqs

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Any, Ticket]]:
        source = iter(self._batches)
        queue: deque[tuple[Any, Ticket]] = deque()
        rows = size = 0
        try:
            while True:
                # The first in line is handed over as soon as it is ready.
                while not queue or (rows < self._most_rows and size < _BYTES_AHEAD and not queue[0][1].ready):
                    try:
                        batch = next(source)
                        ticket, worthwhile = self._submit(batch)
                    except Exception as error:  # the source's end too; either comes after the batches before it
                        while queue:
                            yield queue[0]
                            queue.popleft()
                        if isinstance(error, StopIteration):
                            return
                        raise
                    queue.append((batch, ticket))
                    rows, size = rows + ticket.rows, size + _bytes(batch)
                    if not worthwhile:
                        self._most_rows = 0
                yield queue[0]
                batch, ticket = queue.popleft()
                rows, size = rows - ticket.rows, size - _bytes(batch)
        finally:
            for _, ticket in queue:
                ticket.cancel()

    def forward(self, item: tuple[Any, Ticket], **_: Any) -> Any:
        batch, ticket = item
        return self._forward(batch) if ticket.run is None else self._with(ticket, batch)

    def _submit(self, batch: Any) -> tuple[Ticket, bool]:
        """A ticket, which has no run if the batch must wait for its turn, and whether later ones may fare better."""
        ticket = Ticket()
        try:
            if self._most_rows:
                self._with(ticket, copy.copy(batch))
        except _Submitted:
            pass
        except (NeedsLockstepError, UnsupportedError):
            return ticket, False
        except Exception:  # it comes again in the batch's turn, or the batch falls back
            ticket.cancel()
            return Ticket(), True
        except BaseException:
            ticket.cancel()
            raise
        return ticket, True

    def _with(self, ticket: Ticket, batch: Any) -> Any:
        def forward() -> Any:
            _ticket.set(ticket)
            return self._forward(batch)

        # A ticket that stayed would give its answer to the next call.
        return then_surely(forward, lambda: _ticket.set(None))
