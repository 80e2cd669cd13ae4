"""Finding a model's engine, and replacing it when the model or its options have changed."""

import itertools
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import nn

from pagedllm.devices import is_gpu
from pagedllm.distributed.peers import PeerHost, Peers
from pagedllm.engine.counters import Counters
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle.option_layers import OptionLayers
from pagedllm.engine.lifecycle.shadows import Verdict, judge
from pagedllm.engine.lora_library import LoraLibrary, roster_of
from pagedllm.engine.speculation.drafts import Drafts
from pagedllm.errors import UnsupportedError
from pagedllm.interrupts import holding
from pagedllm.lora_request import LoRARequest
from pagedllm.models.adapters import selection
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.readers import dora
from pagedllm.models.trials.probe import AGAIN, Probe
from pagedllm.models.trials.support import tensor_parallel_ranks
from pagedllm.models.watching import changes
from pagedllm.models.watching.weights import Weights, reassigned
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner.host import LocalHost
from pagedllm.runner.pool import release_cached_memory

now = itertools.count().__next__  # a clock that never gives the same time twice


class _Look(NamedTuple):
    """An inspection of the model, which found its engine to be the right one."""

    began: int
    setting: object  # the caller's autocast, and the options


class Attachment:
    """What pagedllm keeps for one model. Only through the user's code can it refer to the model: see `_Anchor`."""

    def __init__(self) -> None:
        self.options = OptionLayers()
        self.enabled: bool | None = None  # None until enable or disable is called
        self.owned = False  # `LLM` loaded the model, so no code of the user's needs its GPU
        self.private = False  # the user has no way to reach its weights
        self.hub: dict[str, Any] = {}  # the cache folder and token that it was loaded with, for drafts and adapters
        self.warned: dict[str, str] = {}  # each cause of a fallback, and its first message
        self.counters = Counters()
        self.peers: Peers | None = None  # the other ranks, where each runs the same program
        self.version: object = None  # which of its name's checkpoints the model is, where workers hold the weights
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._verdict: Verdict | None = None
        self._drafts = Drafts()
        self.library = LoraLibrary()
        self._lora_ranks: dict[str, int] = {}  # the highest that loaded adapters have had, by the linear's name
        self._look: _Look | None = None
        self._checksums: object = None  # of private weights
        self.state: changes.State | None = None  # the model's, when the engine was made

    def engine(self, model: Any, asked: int | None = None, loras: Sequence[LoRARequest] = ()) -> Engine:
        """The engine for the model as it is now. One that this replaces finishes its requests, and goes.

        Looking for changes takes a while, so one look serves all the calls that were `asked` before it began.
        It has room for all of `loras`.
        """
        since = now() if asked is None else asked
        engine = holding(self._lock, lambda: self._just_inspected(model, since) or self._inspect(model))
        ranks: dict[str, int] = {}
        for lora in dict.fromkeys(loras):
            found, slots = self.library.get(model, engine, lora, self.hub), roster_of(engine).slots
            if slots is None or not slots.fit(found):
                ranks |= {name: max(len(each.down), ranks.get(name, 0)) for name, each in found.factors.items()}
        return holding(self._lock, lambda: self._widen(model, ranks)) if ranks else engine

    def active(self, model: Any) -> selection.Active:
        """The adapters that are active now. It waits for no rebuild, so an event loop may ask."""
        engine, state = self._engine, self.state
        return selection.now(model, {*roster_of(engine).numbers, state.selection} if engine and state else ())

    def identity(self, model: Any) -> object:
        """A value that is the same in any process for the same model, and differs for another or an edited one."""
        engine = self.engine(model)
        if not engine.shares_pages:
            return os.urandom(16)
        paged, state, checksums = engine.model, self.state, self._checksums
        if isinstance(paged, PagedModel) and checksums is None:
            checksums = Weights((state or changes.inspect(model)).tensors, paged.kernels, paged.device).checksums()
            self._checksums = checksums if self.private else None
        return changes.settings(model), checksums, engine.options.kv_cache_dtype

    def release(self, reason: str | None = None) -> None:
        """Give the memory back. Live requests fail with `reason`, or without one run to their end."""
        engine = holding(self._lock, self._let_go)
        if engine is not None and reason is not None:
            engine.stop(reason)
        if engine is not None and is_gpu(engine.model.device):
            del engine  # and with it the page tables
            release_cached_memory()

    def _let_go(self) -> Engine | None:
        engine, self._verdict, self._drafts = self._engine, None, Drafts()
        self.library, self._lora_ranks = LoraLibrary(), {}
        self._retire_engine()
        return engine

    def _widen(self, model: Any, ranks: dict[str, int]) -> Engine:
        """Another thread may have done so already."""
        before = self._lora_ranks
        if not (wider := {name: rank for name, rank in ranks.items() if rank > before.get(name, 0)}):
            return self._inspect(model)
        self._verdict, self._lora_ranks = None, before | wider
        try:
            return self._inspect(model)
        except BaseException:
            self._verdict, self._lora_ranks = None, before  # or every later call would fail for this one's sake
            raise

    def _just_inspected(self, model: Any, asked: int) -> Engine | None:
        engine, look = self._engine, self._look
        # Ranks would not agree on which calls one look serves.
        if engine is None or look is None or engine.failed or self.peers is not None:
            return None
        return engine if asked < look.began and look.setting == _setting(model, self.options.current()) else None

    def _inspect(self, model: Any, retries: int = 1) -> Engine:
        options = self.options.current()
        look, self._look = _Look(now(), _setting(model, options)), None
        state = self._state_of(model)
        rebuild = self._verdict is None or not self._verdict.holds_for(state, options)
        restart = self._is_outdated(state, options)
        if self.peers is not None:
            rebuild, restart = self._agree(self.peers, rebuild, restart)
        # Two engines cannot share slots, and the old one may still have requests.
        rebuild |= restart and self._engine is not None and roster_of(self._engine).slots is not None
        if rebuild or restart:
            self._retire_engine()  # first, so that its pool does not count against the next one
        paged = self._shadow(model, state, options, rebuild)
        steady = self._verdict is not None and self._verdict.state is not None
        # Some quantised layers settle their weights on first use. Ranks would not all find that.
        if not steady and retries and self.peers is None:
            return self._inspect(model, retries - 1)
        if self._engine is None:
            self.state = state
            self._engine = self._start(model, paged, state, options)
        # The user's code may depend on the caller, so each gets its own trial.
        if steady and not paged.needs_trials:
            self._look = look
        return self._engine

    def _state_of(self, model: Any) -> changes.State:
        """Another thread's switch of adapters, caught halfway, is no reason to rebuild."""
        state = changes.inspect(model)
        if self._engine is None or not (known := roster_of(self._engine).numbers) or state.selection in known:
            return state
        return replace(state, selection=selection.settled(selection.layers_of(model), known))

    def _is_outdated(self, state: changes.State, options: Options) -> bool:
        """Whether the engine must be replaced, even if its shadow is still right."""
        if (engine := self._engine) is None:
            return False
        if self.state is None or state.addresses != self.state.addresses or self._drafts.changed():
            return True
        # Whether an engine is busy depends on the moment, so among ranks it must not decide.
        return (engine.failed or engine.options != options) and (self.peers is not None or not engine.busy)

    def _agree(self, peers: Peers, rebuild: bool, restart: bool) -> tuple[bool, bool]:
        """What any rank has found."""
        rebuild, restart = map(any, zip(*peers.compare((rebuild, restart)), strict=True))
        if (engine := self._engine) is not None and (rebuild or restart or engine.model.runs_user_code):
            # A probe's or a new engine's collectives would mix with this one's, in another order on each rank.
            engine.release([], wait=True)
            while (stats := engine.stats()).running or stats.waiting:
                time.sleep(0.001)
        return rebuild, restart

    def _shadow(self, model: Any, state: changes.State, options: Options, rebuild: bool) -> PagedModel:
        if rebuild and self._verdict is not None and self._verdict.model is not None:
            self._verdict = None  # it may hold the last references to weights that have been replaced
        if rebuild or (verdict := self._verdict) is None:
            self._verdict = verdict = judge(model, state, options, self._verdict, self._lora_ranks)
            if verdict.model is not None and self.peers is None and (ranks := tensor_parallel_ranks(model)):
                self.peers = Peers(ranks)
            if verdict.model is not None and verdict.model.runs_user_code:
                vars(model)["_pagedllm"] = _Anchor(self)
                _attachments[model] = ref(self)
        elif verdict.model is not None and verdict.model.needs_trials:
            dora.refresh(dora.gains_of(model))
            Probe(model, verdict.model, AGAIN).check(verdict.model)
        if verdict.model is None:
            raise UnsupportedError(verdict.refusal)
        return verdict.model

    def _start(self, model: Any, paged: PagedModel, state: changes.State, options: Options) -> Engine:
        host = LocalHost(paged) if self.peers is None else PeerHost(paged, self.peers)
        weights = None if self.private else Weights(state.tensors, paged.kernels, paged.device, reassigned(model))
        draft = self._drafts.attach(model, options, self.hub)
        return Engine(host, draft, options, self.counters, self.owned, weights)

    def _retire_engine(self) -> None:
        engine, self._engine, self.state = self._engine, None, None
        if engine is not None:
            engine.retire()

    def stats(self) -> Stats:
        engine = self._engine
        return Stats(**self.counters.for_stats()) if engine is None else engine.stats()


def _setting(model: Any, options: Options) -> object:
    return changes.autocast_dtype(model.device), options


class _Anchor:
    """The shadow shares the user's code, which may refer to the model. The registry would then keep it for ever.

    So such a model holds its attachment itself, and the two are collected together.
    """

    def __init__(self, held: Attachment) -> None:
        self._held = held

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy or a pickle of the model has nothing of ours


_attachments: WeakKeyDictionary[nn.Module, Attachment | ref[Attachment]] = WeakKeyDictionary()


def find(model: nn.Module) -> Attachment | None:
    held = _attachments.get(model)
    return held() if isinstance(held, ref) else held


def attachment(model: nn.Module) -> Attachment:
    return find(model) or register(model, Attachment())


def register(model: nn.Module, held: Attachment) -> Attachment:
    _attachments.setdefault(model, held)
    if (found := find(model)) is None:  # its anchor has been removed
        _attachments[model] = found = held
    return found


def _after_fork() -> None:
    # The child has none of the parent's threads, so an engine's locks and requests mean nothing there.
    for held in filter(None, map(find, list(_attachments))):
        held.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
