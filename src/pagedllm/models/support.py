"""Refusing a model for what its config and modules say, where a short probe would see nothing wrong."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names, stages
from pagedllm.models.attention import LayerSpec
from pagedllm_kernels import DTYPES

_STATIC_ROPE = {"default", "linear", "llama3", "yarn", "proportional"}


def refuse(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(f"pagedllm cannot run this {type(model).__name__}: {cause}.")


def check_config(model: Any) -> None:
    """What can be said without the weights."""
    if cause := next(_config_causes(model), None):
        raise refuse(model, cause)


def check_model(model: Any) -> None:
    check_config(model)
    if cause := next(_weight_causes(model), None):
        raise refuse(model, cause)


def tensor_parallel_ranks(model: Any) -> list[int] | None:
    """The ranks over which transformers has split the model, if it has."""
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    mesh = next((mesh for mesh in meshes if mesh is not None), None)
    return None if mesh is None else sorted(mesh.mesh.flatten().tolist())


def check_layers(model: Any, layers: Sequence[LayerSpec]) -> None:
    """Stock takes windows from the config, through its masks; the kernels take them from attention's arguments."""
    config = model.config.get_text_config(decoder=True)
    expected = [
        getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
        for kind in stages.held(model, _layer_types(config))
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


def _config_causes(model: Any) -> Iterator[str]:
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


def _weight_causes(model: Any) -> Iterator[str]:
    if offloaded := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        yield f"some of its weights, such as {offloaded[0]}, are offloaded or were never loaded"
    if len(kinds := {parameter.device.type for parameter in model.parameters()}) > 1:
        yield f"it is spread over devices of several kinds ({', '.join(sorted(kinds))})"
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        yield "DeepSpeed has sharded its weights"
    settings = getattr(model.config, "distributed_config", None)
    others = [name for name in ("fsdp_size", "pp_size") if (getattr(settings, name, None) or 1) > 1]
    if others or (tensor_parallel_ranks(model) and (getattr(settings, "tp_size", None) or 1) == 1):
        yield "it is split over processes by something other than transformers' tensor parallelism"
    if model.dtype not in DTYPES:
        yield f"it is in {model.dtype}, and the kernels take float32, float16 and bfloat16"
