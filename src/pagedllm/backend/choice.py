"""Which backend a call gets, and a record of what became of the calls."""

import re
import threading
import warnings
from collections import Counter
from typing import Any

from pagedllm.checks import require
from pagedllm.engine.counters import Counters
from pagedllm.engine.lifecycle import registry


class Tally:
    """While there is one, "auto" is every model's default."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.paged = 0
        self.fallbacks: Counter[str] = Counter()
        self.counters: dict[int, Counters] = {}  # of each engine, kept beyond its model's life


_tally: Tally | None = None


def enable_everywhere() -> Tally:
    global _tally
    _tally = Tally()
    return _tally


def choose(model: Any, given: Any, config: Any) -> str:
    # A draft model works on a cache that the main call keeps for it.
    if getattr(config, "is_assistant", False):
        return "transformers"
    named = (
        given,
        getattr(config, "backend", None),
        getattr(getattr(model, "generation_config", None), "backend", None),
    )
    for backend in named:
        if backend is not None:
            require(
                backend in ("paged", "auto", "transformers"), "backend", '"paged", "auto" or "transformers"', backend
            )
            return str(backend)
    held = registry.find(model)
    enabled = _tally is not None if held is None or held.enabled is None else held.enabled
    return "auto" if enabled else "transformers"


def note_paged(model: Any) -> None:
    if _tally is not None:
        counters = registry.attachment(model).counters
        with _tally.lock:
            _tally.paged += 1
            _tally.counters[id(counters)] = counters


def note_fallback(model: Any, message: str) -> None:
    """Warn, the first time that this model falls back for this cause."""
    warned = registry.attachment(model).warned
    cause = re.sub(r"\d[\d,]*", "", message)  # two prompts that are too long are one cause
    first = cause not in warned
    warned.setdefault(cause, message)
    if _tally is not None:
        with _tally.lock:
            _tally.fallbacks[warned[cause]] += 1
    if first:
        warnings.warn(f"{message} Such calls run on stock transformers.", stacklevel=4)
