"""A model's options: those for every model, then those of `enable`, then those of each open `LLM`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import ref

from pagedllm.errors import InvalidRequestError
from pagedllm.options import Options

_caller: ContextVar[object] = ContextVar("pagedllm_caller", default=None)


@contextmanager
def calling_as(owner: object) -> Iterator[None]:
    """Calls in this block get the options that are private to `owner`."""
    token = _caller.set(owner)
    try:
        yield
    finally:
        _caller.reset(token)


class OptionLayers:
    """An owner's options last until it is withdrawn or collected."""

    def __init__(self) -> None:
        self.loaded = Options()  # what a split model was loaded with
        self.everywhere: Mapping[str, Any] = {}
        self._own: Mapping[str, Any] = {}
        self._lent: dict[ref[object], Mapping[str, Any]] = {}  # it needs no lock, as only copies are iterated

    def give(self, options: Mapping[str, Any], owner: object = None) -> None:
        """They win over all that were given before."""
        before = self.current()
        after = before.updated(dict(options))
        if after.ranks != before.ranks:
            raise InvalidRequestError(
                "tensor_parallel_size and pipeline_parallel_size split a model as it loads, but this one is already "
                "loaded. Give LLM its hub id or folder."
            )
        checked = {name: getattr(after, name) for name in options}
        if owner is not None:
            self._lent[ref(owner)] = checked
            return
        self._own = {**self._own, **checked}
        for key, lent in self._lent.copy().items():
            self._lent[key] = {name: lent[name] for name in lent.keys() - checked.keys()}

    def withdraw(self, owner: object) -> None:
        self._lent.pop(ref(owner), None)

    def clear(self) -> None:
        self.everywhere, self._own, self._lent = {}, {}, {}

    def current(self) -> Options:
        """Those of the engine that this caller is to get. Another's fp8 would change its answers."""
        merged = {**self.everywhere, **self._own}
        for key, lent in self._lent.copy().items():
            if (owner := key()) is None:
                self._lent.pop(key, None)
            else:
                merged |= {name: x for name, x in lent.items() if name != "kv_cache_dtype" or owner is _caller.get()}
        return self.loaded.updated(merged) if merged else self.loaded

    def max_model_len(self, owner: object = None) -> int | None:
        """That of `owner`, or else of this caller. One engine serves all, since only callers hold requests to it."""
        owner = owner or _caller.get()
        merged = {**self.everywhere, **self._own, **({} if owner is None else self._lent.get(ref(owner), {}))}
        length: int | None = merged.get("max_model_len", self.loaded.max_model_len)
        return length
