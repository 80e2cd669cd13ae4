"""The adapter of each row of a call of `generate`."""

from typing import Any

from pagedllm.engine import adapters
from pagedllm.engine.engine import Engine
from pagedllm.engine.spec import AdapterChoice


def of_rows(model: Any, engine: Engine, rows: int) -> list[AdapterChoice]:
    """For a batch that has been repeated for beams or samples."""
    return [adapters.choose(model, engine)] * rows
