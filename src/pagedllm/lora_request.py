"""Naming an adapter that pagedllm is to load."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. `lora_path` is a folder that PEFT has saved, or a hub id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
