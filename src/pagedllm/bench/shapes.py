"""Models with random weights, which need no download: real shapes for a GPU, and small ones of other kinds."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3_5TextConfig, Qwen3Config, Qwen3MoeConfig

from pagedllm.bench.timing import tidy
from pagedllm.devices import emulates_bf16, is_gpu

# Width, inner width, layers and heads, largest first.
_LLAMAS = {
    "Llama-3-8B": (4096, 14336, 32, 32),
    "Llama-3.2-3B": (3072, 8192, 28, 24),
    "Llama-3.2-1B": (2048, 8192, 16, 32),
}
# Of a card's free memory, for a large model's weights or a small one's pages.
_SHARE = 0.7


def free_bytes(device: torch.device) -> int:
    tidy()
    return torch.cuda.mem_get_info(device)[0]


def largest_llama(room: int, dtype: torch.dtype) -> tuple[str, Any]:
    """The name and shape of the largest that can be run in so many bytes, or else of the smallest."""
    for name, (width, inner, layers, heads) in _LLAMAS.items():
        config = LlamaConfig(
            vocab_size=128256,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            max_position_embeddings=8192,
            tie_word_embeddings=name != "Llama-3-8B",
        )
        if dtype.itemsize * build(config, torch.device("meta"), dtype).num_parameters() <= _SHARE * room:
            break
    return name, config


def pool_tokens(config: Any, room: int, dtype: torch.dtype) -> int:
    """About how many tokens the pool of a small model holds."""
    token_bytes = 2 * dtype.itemsize * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(_SHARE * room // token_bytes)


def dtype_for(device: torch.device) -> torch.dtype:
    if not is_gpu(device):
        return torch.float32
    return torch.float16 if emulates_bf16(device) else torch.bfloat16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


def build(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)  # the weights decide which experts are read
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
