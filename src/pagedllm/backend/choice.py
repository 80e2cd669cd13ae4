"""Which backend a call gets, and a record of what became of the calls."""

import re
import warnings
from typing import Any

from pagedllm.backend.run import everywhere
from pagedllm.checks import require
from pagedllm.engine.lifecycle import registry


def choose(model: Any, given: Any, config: Any) -> str:
    backend = _backend(model, given, config)
    if backend != "transformers" and (run := everywhere.current) is not None:
        run.adopt(registry.attachment(model))
    return backend


def _backend(model: Any, given: Any, config: Any) -> str:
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
    enabled = everywhere.current is not None if held is None or held.enabled is None else held.enabled
    return "auto" if enabled else "transformers"


def note_paged() -> None:
    if (run := everywhere.current) is not None:
        run.tally.count("paged")


def note_ended(model: Any, result: Any) -> Any:
    if (run := everywhere.current) is not None:
        run.tally.count_steps(registry.attachment(model))
    return result


def note_fallback(model: Any, message: str) -> None:
    """Warn, the first time that this model falls back for this cause."""
    warned = registry.attachment(model).warned
    cause = re.sub(r"\d[\d,]*", "", message)  # two prompts that are too long are one cause
    first = cause not in warned
    warned.setdefault(cause, message)
    if (run := everywhere.current) is not None:
        run.tally.count("fallbacks", warned[cause])
    if first:
        warnings.warn(f"{message} Such calls run on stock transformers.", stacklevel=4)
