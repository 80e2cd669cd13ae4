"""Finding a model's engine, and replacing it when the model or its options have changed."""

import itertools
import os
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from pagedllm.devices import is_gpu
from pagedllm.distributed.peers import PeerHost, Peers
from pagedllm.engine.counters import Counters
from pagedllm.engine.engine import Engine
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models import changes, loading
from pagedllm.models.attach import attach
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.probe import Probe
from pagedllm.models.support import tensor_parallel_ranks
from pagedllm.models.user_code import has_user_code
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner.host import LocalHost
from pagedllm.runner.pool import release_cached_memory

now = itertools.count().__next__  # a clock that never gives the same time twice


class Attachment:
    """What pagedllm keeps for one model. It holds no reference to the model, and the model none to it."""

    def __init__(self) -> None:
        self.options = Options()
        self.enabled: bool | None = None  # None until enable or disable is called
        self.owned = False  # `LLM` loaded the model, so no code of the user's needs its GPU
        self.warned: dict[str, str] = {}  # each cause of a fallback, and its first message
        self.counters = Counters()
        self.peers: Peers | None = None  # the other ranks, where each runs the same program
        self.version: object = None  # which of its name's checkpoints the model is, where workers hold the weights
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._model: PagedModel | None = None
        self._refusal = ""
        self._attached_for: object = None
        self._drafts: dict[object, nn.Module] = {}  # the draft model that was last loaded, by name
        self._borrowed: tuple[nn.Module, object] | None = None  # the engine's draft, if the user's, and its state
        self._structure: object = None
        self._weights: object = None
        self._inspected: tuple[int, object] = (-1, None)  # when the engine's model was last looked at, and how

    def engine(self, model: Any, asked: int | None = None) -> Engine:
        """The engine for the model as it is now. One that this replaces finishes its requests, and goes.

        Looking for changes takes a while, so one look serves all the calls that were `asked` before it began.
        """
        asked = now() if asked is None else asked
        with self._lock:
            began, setting = now(), (changes.autocast_dtype(model.device), self.options)
            engine = self._engine
            if (
                engine is not None
                and not engine.failed
                and self.peers is None  # ranks would not agree on which calls one look serves
                and asked < self._inspected[0]
                and setting == self._inspected[1]
            ):
                return engine
            self._inspected = (-1, None)
            structure, weights = changes.inspect(model)
            rebuilt = structure != self._structure or self.options.for_shadow != self._attached_for
            rewritten = weights != self._weights or self._draft_changed()
            if self.peers is not None:
                rebuilt, rewritten = self._agree(self.peers, rebuilt, rewritten)
            if rebuilt:
                self._attached_for = self.options.for_shadow
                self._retire_engine()
                self._model = self._structure = None
                try:
                    self._model = attach(model, self.options)
                except UnsupportedError as error:
                    if has_user_code(model):
                        raise  # the code's state may be the cause, so the next call tries again
                    self._refusal = str(error)
                if self._model is not None and self.peers is None and (ranks := tensor_parallel_ranks(model)):
                    self.peers = Peers(ranks)
                # Running a model can change it: some modules fill in attributes on first use.
                self._structure, weights = changes.inspect(model)
            elif self._model is not None and self._model.runs_user_code:
                Probe(model, self._model).check(self._model)
            if self._model is None:
                raise UnsupportedError(self._refusal)

            runner = None
            if (engine := self._engine) is not None and (
                rewritten or (not engine.busy and (engine.failed or engine.options != self.options))
            ):
                # Graphs hold only the weights' addresses, so a training loop records them once.
                if engine.options == self.options and changes.addresses(weights) == changes.addresses(self._weights):
                    runner = engine.hand_over()
                self._retire_engine()  # first, so that its pool does not count against the next one
            if self._engine is None:
                host = LocalHost(self._model) if self.peers is None else PeerHost(self._model, self.peers)
                self._engine = Engine(host, self._draft(model), self.options, self.counters, self.owned, runner)
                self._weights = weights
            self._inspected = (began, setting)
            return self._engine

    @property
    def state(self) -> tuple[object, object]:
        """What `changes.inspect` said of the model at the last call."""
        return self._structure, self._weights

    def configure(self, options: dict[str, Any]) -> None:
        updated = self.options.updated(options)
        if updated.ranks != self.options.ranks:
            raise InvalidRequestError(
                "tensor_parallel_size and pipeline_parallel_size split a model as it loads, but this one is already "
                "loaded. Give LLM its hub id or folder."
            )
        self.options = updated

    def release(self, reason: str | None = None) -> None:
        """Give the memory back. Live requests fail with `reason`, or without one run to their end."""
        with self._lock:
            engine = self._engine
            self._retire_engine()
            self._model = self._structure = None
            self._drafts = {}
        if engine is not None and reason is not None:
            engine.stop(reason)
        if engine is not None and is_gpu(engine.model.device):
            del engine  # and with it the page tables
            release_cached_memory()

    def _agree(self, peers: Peers, rebuilt: bool, rewritten: bool) -> tuple[bool, bool]:
        """What any rank has found. Whether an engine is busy depends on the moment, so it must not decide."""
        engine = self._engine
        stale = engine is not None and (engine.failed or engine.options != self.options)
        rebuilt, rewritten, stale = map(any, zip(*peers.compare((rebuilt, rewritten, stale)), strict=True))
        if engine is not None and (rebuilt or rewritten or stale or engine.model.runs_user_code):
            # A probe's or a new engine's collectives would mix with this one's, in another order on each rank.
            engine.release([]).wait()
            while (stats := engine.stats()).running or stats.waiting:
                time.sleep(0.001)
        return rebuilt, rewritten or stale

    def _draft(self, model: Any) -> PagedModel | None:
        speculation = self.options.speculation
        if speculation is None or (draft := speculation.model) is None:
            return None
        if isinstance(draft, str | os.PathLike):
            if draft not in self._drafts:
                self._drafts = {draft: loading.load_model(draft, model.dtype, model_kwargs={"device_map": None})}
            draft = self._drafts[draft].to(model.device)
        if (draft := loading.unwrap(draft)) is model:
            raise InvalidRequestError("The draft model is the model itself. Give a smaller one.")
        paged = attach(draft, Options(), keeps_all=True)
        if isinstance(speculation.model, nn.Module):
            self._borrowed = draft, changes.inspect(draft)
        return paged

    def _draft_changed(self) -> bool:
        """Its graphs and fused layers hold its weights' addresses and dtypes, as the model's own do."""
        return self._borrowed is not None and changes.inspect(self._borrowed[0]) != self._borrowed[1]

    def _retire_engine(self) -> None:
        engine, self._engine, self._borrowed = self._engine, None, None
        if engine is not None:
            engine.retire()

    def stats(self) -> Stats:
        engine = self._engine
        return Stats(**self.counters.for_stats()) if engine is None else engine.stats()


_attachments: WeakKeyDictionary[nn.Module, Attachment] = WeakKeyDictionary()


def find(model: nn.Module) -> Attachment | None:
    return _attachments.get(model)


def attachment(model: nn.Module) -> Attachment:
    return find(model) or _attachments.setdefault(model, Attachment())


def register(model: nn.Module, held: Attachment) -> Attachment:
    return _attachments.setdefault(model, held)


def _after_fork() -> None:
    # The child has none of the parent's threads, so an engine's locks and requests mean nothing there.
    for held in _attachments.values():
        held.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
