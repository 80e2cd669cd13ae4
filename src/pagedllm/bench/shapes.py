"""Models with random weights, which need no download: real shapes for a GPU, and small ones of other kinds."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3_5TextConfig, Qwen3Config, Qwen3MoeConfig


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


def small_moe() -> Any:
    return Qwen3MoeConfig(
        vocab_size=32768,
        hidden_size=512,
        num_hidden_layers=10,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )


def small_hybrid() -> Any:
    """Three layers in four have linear attention, with heads of the real models' size."""
    return Qwen3_5TextConfig(
        vocab_size=32768,
        hidden_size=768,
        intermediate_size=2304,
        num_hidden_layers=12,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=6,
        linear_num_value_heads=6,
        tie_word_embeddings=True,
    )


def build(config: Any, device: torch.device) -> Any:
    torch.manual_seed(0)  # the weights decide which experts are read
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
