"""Refusing a model for what its config and modules say, where a short probe would see nothing wrong."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names
from pagedllm.models.attention import LayerSpec
from pagedllm_kernels import DTYPES

_STATIC_ROPE = {"default", "linear", "llama3", "yarn", "proportional"}


def refuse(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(f"pagedllm cannot run this {type(model).__name__}: {cause}.")


def check_model(model: Any) -> None:
    if cause := next(_causes(model), None):
        raise refuse(model, cause)


def check_layers(model: Any, layers: Sequence[LayerSpec]) -> None:
    """Stock takes windows from the config, through its masks; the kernels take them from attention's arguments."""
    config = model.config.get_text_config(decoder=True)
    expected = [
        getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
        for kind in _layer_types(config)
    ]
    if not layers or len(layers) % len(expected):
        cause = f"only {len(layers)} calls from its {len(expected)} layers go through transformers' attention interface"
        raise refuse(model, cause)
    calls = len(layers) // len(expected)
    if [layer.window for layer in layers] != [window or None for window in expected for _ in range(calls)]:
        raise refuse(model, "its layers do not pass attention the sliding windows that its config gives")


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE settings: none, one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [value for value in rope.values() if isinstance(value, dict)]


def _layer_types(config: Any) -> list[str]:
    kind = "full_attention"
    if getattr(config, "sliding_window", None):
        kind = "sliding_attention"
    elif getattr(config, "attention_chunk_size", None):
        kind = "chunked_attention"
    return list(getattr(config, "layer_types", None) or [kind] * getattr(config, "num_hidden_layers", 1))


def _causes(model: Any) -> Iterator[str]:
    if model.config.is_encoder_decoder:
        yield "it is an encoder-decoder model"
    config = model.config.get_text_config(decoder=True)
    if unknown := set(_layer_types(config)) - {"full_attention", "sliding_attention"}:
        yield f"it has layers of type {', '.join(sorted(unknown))}"
    attention = private_names.attention_implementation(config) or "eager"
    if attention not in ("eager", "sdpa", "flex_attention") and not re.search("flash.att", attention):
        yield f"its attention implementation, {attention}, may compute something other than plain attention"
    if getattr(config, "attn_temperature_tuning", False):
        yield "its attn_temperature_tuning goes by the place in the row, not by position_ids"
    if private_names.is_stateful(model):
        yield "it keeps a recurrent state"
    for rope in rope_settings(config):
        if rope.get("rope_type", "default") not in _STATIC_ROPE:
            yield f"its {rope['rope_type']} RoPE depends on the length, so requests would change each other's answers"
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "alora_invocation_tokens", None):
            yield "its activated LoRA (alora_invocation_tokens) applies to part of each row"

    devices = {parameter.device for parameter in model.parameters()}
    if any(device.type == "meta" for device in devices):
        yield "some of its weights are offloaded, or were never loaded"
    if len(devices) > 1:
        yield f"it is spread over several devices ({', '.join(sorted(map(str, devices)))})"
    if any(hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id") for parameter in model.parameters()):
        yield "its weights are sharded over several processes"
    if model.dtype not in DTYPES:
        yield f"it is in {model.dtype}, and the kernels take float32, float16 and bfloat16"
