"""A model with random weights for each kind of layer. `BUILDERS["Phi-3"](Size())` makes one.

A token reads as many weights on each as on the Llama, but for norms, biases, routers and adapters.
"""

import copy
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, BitsAndBytesConfig, TorchAoConfig

from pagedllm.bench import shapes
from pagedllm.bench.runs import AbsentError
from pagedllm.devices import default_device

VOCAB = 1024  # so that the head is 1% of the weights, and the layers are what is measured
LORA_RANK = 16


@dataclass(frozen=True)
class Size:
    layers: int = 12
    width: int = 768  # a multiple of 192
    dtype: torch.dtype = torch.float32


def _build(model_type: str, size: Size, **changes: Any) -> Any:
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": size.width,
        "intermediate_size": size.width * 8 // 3,
        "num_hidden_layers": size.layers,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "head_dim": size.width // 12,
        "tie_word_embeddings": False,
        "initializer_range": size.width**-0.5,  # wide enough that an answer depends on what the layers compute
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    return shapes.build(AutoConfig.for_model(model_type, **settings | changes), default_device(), size.dtype)


def _granite(size: Size) -> Any:
    """With Granite 3's multipliers, since the config's defaults would make it a Llama."""
    scales = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
    return _build("granite", size, attention_multiplier=12 / size.width, **scales)


def _gpt_neox(size: Size) -> Any:
    """Every head has keys of its own, and the MLP has no gate."""
    return _build("gpt_neox", size, num_key_value_heads=12, intermediate_size=size.width * 10 // 3)


def _qwen3_moe(size: Size) -> Any:
    experts = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": size.width // 3}
    model = _build("qwen3_moe", size, norm_topk_prob=True, **experts)
    # Averaged, the experts would be drowned by attention: the answer would repeat one token, and read the same ones.
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data *= experts["num_experts_per_tok"]
    return model


def _qwen3_5(size: Size) -> Any:
    """Three layers in four have linear attention. At a width of 768, heads have the real models' sizes."""
    full = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": size.width // 3}
    linear = {
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 6),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), size.width // 6),
    }
    return _build("qwen3_5_text", size, intermediate_size=2 * size.width, **full, **linear)


def with_lora(model: Any, trained: bool = True) -> Any:
    """A twin that shares the model's weights, with an unmerged adapter on every linear. Untrained, its B is zero."""
    _need("peft")
    peft = importlib.import_module("peft")
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    config = peft.LoraConfig(
        r=LORA_RANK, target_modules="all-linear", init_lora_weights=not trained, task_type="CAUSAL_LM"
    )
    torch.manual_seed(0)
    return peft.get_peft_model(copy.deepcopy(model, shared), config).eval()


def with_int8(model: Any) -> Any:
    _need("torchao", "accelerate")
    return _reloaded(model, TorchAoConfig(importlib.import_module("torchao.quantization").Int8WeightOnlyConfig()))


def with_nf4(model: Any) -> Any:
    _need("bitsandbytes", "accelerate")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype)
    return _reloaded(model, config)


def _reloaded(model: Any, quantization_config: Any) -> Any:
    """Quantised by `from_pretrained`, as a checkpoint is, but read from memory."""
    quantised = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=model.dtype,
        device_map={"": model.device},
        quantization_config=quantization_config,
    )
    return quantised


def _need(*libraries: str) -> None:
    for name in libraries:
        if importlib.util.find_spec(name) is None:
            raise AbsentError(f"{name} is not installed")


llama = partial(_build, "llama")

BUILDERS: dict[str, Callable[[Size], Any]] = {
    "Llama": llama,
    "Phi-3": partial(_build, "phi3"),
    "OLMo 2": partial(_build, "olmo2"),
    "Granite": _granite,
    "SmolLM3": partial(_build, "smollm3"),
    "GLM-4": partial(_build, "glm4"),
    "Cohere 2": partial(_build, "cohere2"),
    "EXAONE 4": partial(_build, "exaone4"),
    "GPT-NeoX": _gpt_neox,
    "Qwen3-MoE": _qwen3_moe,
    "Qwen3.5": _qwen3_5,
    "LoRA": lambda size: with_lora(llama(size)),
    "int8": lambda size: with_int8(llama(size)),
    "NF4": lambda size: with_nf4(llama(size)),
}
