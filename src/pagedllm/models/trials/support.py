"""Refusing a model for what its config and modules say, where a short probe would see nothing wrong."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names
from pagedllm.models.layers import rope
from pagedllm.models.layers.attention import LayerSpec
from pagedllm.models.layers.mixers import Mixer
from pagedllm.models.split import stages
from pagedllm.models.watching.user_code import is_stock
from pagedllm_kernels import DTYPES

# The types of layer that attend, each with the setting that holds its window.
_ATTENDING = {
    "full_attention": None,
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "hybrid": None,
    "hybrid_sliding": "sliding_window",
}
_RECURRENT = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_NO_LIMIT = (0, math.inf)
_MEMORYLESS = {"mlp", "moe"}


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


def is_recurrent(model: Any) -> bool:
    return private_names.is_stateful(model) or not _RECURRENT.isdisjoint(_layer_types(_text_config(model)))


def masked_window(model: Any, module: nn.Module) -> tuple[int | None, bool]:
    """The window that stock's masks give an attention module, if they do, and whether it is one of fixed chunks."""
    config = _text_config(model)
    kinds, index = _layer_types(config), getattr(module, "layer_idx", None)
    if not isinstance(index, int) or index >= len(kinds):
        return None, False
    # A config may name a window that the model's code never looks at.
    chunked = kinds[index] == "chunked_attention"
    maker = "create_chunked_causal_mask" if chunked else "create_sliding_window_causal_mask"
    return (
        (_window(config, kinds[index]), chunked) if hasattr(inspect.getmodule(type(module)), maker) else (None, False)
    )


def check_layers(model: Any, layers: Sequence[LayerSpec], mixers: Sequence[Mixer]) -> None:
    """Stock takes windows from the config, through its masks, so those that the kernels have must be the same."""
    config = _text_config(model)
    kinds = stages.held(model, _layer_types(config))
    found = {state.layer for mixer in mixers for state in mixer.states}
    if is_recurrent(model) and not (found and all(n in found for n, kind in enumerate(kinds) if kind in _RECURRENT)):
        raise refuse(model, "it keeps a recurrent state outside transformers' cache layers")
    expected = [_window(config, kind) for kind in kinds if kind in _ATTENDING]
    if not expected:
        raise refuse(model, "it has no attention layer, and so nothing to page")
    if not layers or len(layers) % len(expected):
        cause = f"only {len(layers)} calls from its {len(expected)} layers go through transformers' attention interface"
        raise refuse(model, cause)
    calls = len(layers) // len(expected)
    if [layer.window for layer in layers] != [window for window in expected for _ in range(calls)]:
        raise refuse(model, "its layers do not pass attention the sliding windows that its config gives")


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _window(config: Any, kind: str) -> int | None:
    name = _ATTENDING.get(kind)
    return (getattr(config, name, None) or None) if name else None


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
    config = _text_config(model)
    if not (hasattr(config, "hidden_size") and hasattr(config, "vocab_size")):
        yield "its config does not describe one decoder"
    if unknown := set(_layer_types(config)) - {*_ATTENDING, *_RECURRENT, *_MEMORYLESS}:
        yield f"it has layers of type {', '.join(sorted(unknown))}"
    attention = private_names.attention_implementation(config) or "eager"
    if attention not in ("eager", "sdpa", "flex_attention") and not re.search("flash.att", attention):
        yield f"its attention implementation, {attention}, may compute something other than plain attention"
    if getattr(config, "attn_temperature_tuning", False) and not any(
        is_stock(module, "Llama4TextAttention") for module in model.modules()
    ):
        yield "its attn_temperature_tuning goes by the place in the row, not by position_ids"
    if config.model_type == "falcon" and config.alibi:
        yield "it rounds its ALiBi biases to bfloat16, and the kernels do not"
    if model.config.model_type.startswith("kosmos"):
        yield "its generate drops position_ids, and counts from the padding token"
    for kind in {each.get("rope_type", "default") for each in rope.settings(config)} - rope.STATIC - rope.BY_LENGTH:
        yield f"its {kind} RoPE may depend on the length in a way that is not known"
    if len(rope.by_length(config)) > 1:
        yield "its layers' RoPEs depend on the length in different ways"
    if any(tuple(vars(module).get("time_step_limit") or _NO_LIMIT) != _NO_LIMIT for module in model.modules()):
        yield "it limits its time step in a prompt but not in decode, so chunking or preemption would change answers"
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
