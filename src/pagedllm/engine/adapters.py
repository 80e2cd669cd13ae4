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
from pagedllm.models.adapters.selection import Active, Selection


def choose(model: Any, engine: Engine, lora: LoRARequest | None = None, active: Active | None = None) -> AdapterChoice:
    """Without `lora`, it is what was `active` when the call was made, or else what is active now.

    `Attachment.engine` must have been told of `lora`.
    """
    roster = roster_of(engine)
    if lora is not None:
        held = registry.attachment(model)
        found = held.library.get(model, engine, lora, held.hub)
        if roster.slots is None or not roster.slots.fit(found):
            raise InvalidRequestError(f"The adapter in {lora.lora_path} changed as this call began. Call again.")
        return AdapterChoice(found.key, take=functools.partial(roster.slots.take, found))
    if active is not None and roster.active not in (None, active):
        raise UnsupportedError(
            "The model's adapters were switched after this call was made. It cannot run two choices of them side by "
            f"side, since {roster.objection}. Let each call end before you switch."
        )
    if len(roster.entries) < 2:
        return AdapterChoice()
    chosen = selection.settled(selection.layers_of(model), roster.numbers) if active is None else active.selection
    return of_selection(engine, chosen)


def of_selection(engine: Engine, chosen: Selection) -> AdapterChoice:
    roster = roster_of(engine)
    if (number := roster.numbers.get(chosen)) is None:
        raise UnsupportedError(
            "The model's adapters were added to, deleted or combined after this call was made. Call again."
        )
    return AdapterChoice(roster.entries[number].key, number)
