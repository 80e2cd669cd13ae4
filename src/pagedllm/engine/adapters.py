"""Which adapter a request runs with."""

import functools
from typing import Any

from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.lora_library import roster_of
from pagedllm.engine.requests.spec import AdapterChoice
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.lora_request import LoRARequest
from pagedllm.models.adapters import selection
from pagedllm.models.adapters.selection import Selection


def choose(model: Any, engine: Engine, lora: LoRARequest | None = None) -> AdapterChoice:
    """On the caller's thread. Without `lora`, it is whatever is active in the user's model now.

    `Attachment.engine` must have been told of `lora`.
    """
    roster = roster_of(engine)
    if lora is not None:
        found = registry.attachment(model).library.get(model, engine, lora)
        if roster.slots is None or not roster.slots.fit(found):
            raise InvalidRequestError(f"The adapter in {lora.lora_path} changed as this call began. Call again.")
        return AdapterChoice(found.key, take=functools.partial(roster.slots.take, found))
    if len(roster.entries) < 2:
        return AdapterChoice()
    return of_selection(engine, selection.settled(selection.layers_of(model), roster.numbers))


def of_selection(engine: Engine, chosen: Selection) -> AdapterChoice:
    roster = roster_of(engine)
    if (number := roster.numbers.get(chosen)) is None:
        raise UnsupportedError("Another thread added or combined the model's adapters as this call began. Call again.")
    return AdapterChoice(roster.entries[number].key, number)
