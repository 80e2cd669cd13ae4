"""The adapter of each row of a call of `generate`."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pagedllm.backend.arguments import refuse
from pagedllm.engine import adapters
from pagedllm.engine.engine import Engine
from pagedllm.engine.lora_library import roster_of
from pagedllm.engine.requests.spec import AdapterChoice
from pagedllm.errors import InvalidRequestError
from pagedllm.interrupts import Result, then_surely
from pagedllm.models.adapters import selection
from pagedllm.models.watching import peft_hooks


@dataclass
class _Call:
    names: Sequence[str] | None
    prompts: int
    choices: list[AdapterChoice] | None = None  # made once, so that another thread's switch reaches no part of the call


_call: ContextVar[_Call | None] = ContextVar("pagedllm_adapters", default=None)


def during(model: Any, given: Mapping[str, Any], start: Callable[[], Result]) -> Result:
    """`start` makes the requests of a call with these arguments."""
    names = peft_hooks.adapter_names(model) if getattr(model, "peft_config", None) else None
    inputs = (given.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))
    call, outer = _Call(names, next((len(each) for each in inputs if each is not None), 1) if names else 1), _call.get()

    def noted() -> Result:
        _call.set(call)
        return start()

    return then_surely(noted, lambda: _call.set(outer))


def of_rows(model: Any, engine: Engine, rows: int) -> list[AdapterChoice]:
    """For a batch that has been repeated for beams or samples."""
    call = _call.get()
    assert call is not None
    if call.choices is None:
        call.choices = [adapters.choose(model, engine)] if call.names is None else _named(model, engine, call.names)
    count = len(call.choices)
    if call.names is not None and count != rows and (not count or rows % count or count % call.prompts):
        raise InvalidRequestError(f"adapter_names needs a name for each of {rows} rows, but has {count}.")
    return [call.choices[row * count // rows] for row in range(rows)]


def _named(model: Any, engine: Engine, names: Sequence[str]) -> list[AdapterChoice]:
    roster, layers = roster_of(engine), selection.layers_of(model)
    if roster.objection:
        raise refuse("adapter_names with this model", roster.objection)
    if any(layer.use_dora.get(name) for layer in layers.values() for name in set(names)):
        raise refuse("adapter_names with DoRA", "PEFT does not allow it")
    choices = {name: adapters.of_selection(engine, selection.of(layers, name)) for name in set(names)}
    return [choices[name] for name in names]
