"""Switching the default backend of one model or of all, and looking at a model's engine."""

from typing import Any, TypeVar, overload

from pagedllm.backend.holders import attachment_in
from pagedllm.backend.run import everywhere
from pagedllm.outputs import Stats

Model = TypeVar("Model")

_EVERY_MODEL: Any = ...  # not `None`, which is more likely a variable that was never set


@overload
def enable(model: Model, **options: Any) -> Model: ...
@overload
def enable(**options: Any) -> None: ...
def enable(model: Any = _EVERY_MODEL, **options: Any) -> Any:
    """Make `backend="auto"` the default of this model's `generate`, and return what was given, unchanged.

    `model` may also be what holds one: a pipeline, an `LLM`, or an object of LangChain's or LlamaIndex's.
    Without it, this does what `pagedllm run` does: it holds for every model, here and in the Python processes that
    are started from now on, and a report follows at `disable()` or at exit.

    `options` are the engine's. Those not named keep their values, and new ones apply once the engine is idle.
    """
    if model is _EVERY_MODEL:
        everywhere.start(options)
        return None
    held = attachment_in(model, load=True)
    held.options.give(options)
    held.enabled = True
    return model


def disable(model: Any = _EVERY_MODEL) -> None:
    """Undo `enable(model)`, stop the model's engine and free its memory. Calls in progress raise `EngineError`.

    Without a model, undo `enable()` and print its report. Calls in progress then run to their end.
    """
    if model is _EVERY_MODEL:
        everywhere.stop()
        return
    held = attachment_in(model)
    held.enabled = False
    held.options.clear()
    if everywhere.current is not None:
        everywhere.current.models.discard(held)
    held.release("pagedllm.disable was called on the model while this request ran.")


def stats(model: Any) -> Stats:
    """The state and counters of the engine of a model, or of what holds one. All are zero before its first call."""
    return attachment_in(model).stats()
