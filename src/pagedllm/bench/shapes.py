"""Real shapes with random weights, so that the GPU benchmark needs no download."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config


def llama_3_8b() -> Any:
    return LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )


def qwen3_0_6b() -> Any:
    return Qwen3Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    )


def build(config: Any, device: torch.device) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
