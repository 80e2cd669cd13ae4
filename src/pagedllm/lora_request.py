"""Naming an adapter that pagedllm is to load."""

import os
from dataclasses import dataclass

from pagedllm.checks import require
from pagedllm.vllm_names import LORA, also_takes


@also_takes(LORA)
@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. `lora_path` is a folder that PEFT has saved, or a hub id. The name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        named = isinstance(self.lora_path, str | os.PathLike) and self.lora_path != ""
        require(named, "lora_path", "a folder or a hub id", self.lora_path)

    @property
    def name(self) -> str:
        """`lora_name`."""
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        """`lora_int_id`."""
        return self.lora_int_id

    @property
    def path(self) -> str | os.PathLike[str]:
        """`lora_path`."""
        return self.lora_path
