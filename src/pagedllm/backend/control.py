"""Switching a model's default backend, and looking at its engine."""

from typing import Any, TypeVar

from pagedllm.engine.lifecycle import registry
from pagedllm.models.loading import unwrap
from pagedllm.options import Options
from pagedllm.outputs import Stats

Model = TypeVar("Model")


def enable(model: Model, **options: Any) -> Model:
    """Make `backend="auto"` the default of this model's `generate`, and return the model, unchanged.

    `options` are those of `LLM`. Those not named keep their values, and new ones apply once the engine is idle.
    """
    held = registry.attachment(unwrap(model))
    held.configure(options)
    held.enabled = True
    return model


def disable(model: Any) -> None:
    """Undo `enable`, stop the model's engine and free its memory. Calls in progress raise `EngineError`."""
    held = registry.attachment(unwrap(model))
    held.enabled = False
    held.options = Options()
    held.release("pagedllm.disable was called on the model while this request ran.")


def stats(model: Any) -> Stats:
    """The state and counters of the model's engine. All are zero before its first call."""
    held = registry.find(unwrap(model))
    return Stats() if held is None else held.stats()
