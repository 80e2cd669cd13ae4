"""Which adapter a request runs with."""

from typing import Any

from pagedllm.engine.engine import Engine
from pagedllm.engine.spec import AdapterChoice
from pagedllm.lora_request import LoRARequest


def choose(model: Any, engine: Engine, lora: LoRARequest | None = None) -> AdapterChoice:
    """On the caller's thread. Without `lora`, it is whatever is active in the user's model now."""
    return AdapterChoice()
