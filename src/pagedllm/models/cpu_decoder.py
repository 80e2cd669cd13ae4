"""Giving each run of a shadow's decoder layers that we recognise to the CPU kernels, as one call."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models import attention, cpu_linear
from pagedllm.models.attention import LayerSpec
from pagedllm.models.user_code import is_plain
from pagedllm_kernels import DTYPES
from pagedllm_kernels.cpu.decoder import DecoderLayer, DecoderStack, Linear, Norm

# In these, the model does nothing between two layers, and gives them all the same position embeddings.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def install(shadow: Any, specs: Sequence[LayerSpec]) -> bool:
    """Returns whether any layer was fused. A layer with a hook, an adapter or a quantised weight stays as it is."""
    body = shadow.base_model
    family = next((name for name in _FAMILIES if _is_stock(type(body), name, "Model")), None)
    if family is None or not is_plain(body) or len(body.layers) != len(specs):
        return False
    found = [(layer, _recognise(layer, family, spec)) for layer, spec in zip(body.layers, specs, strict=True)]
    for _, group in itertools.groupby(found, lambda pair: pair[1] is None):
        if run := [(layer, weights) for layer, weights in group if weights is not None]:
            first, *others = layers = [layer for layer, _ in run]
            # Of copies, since a cycle would keep the weights alive after the model is deleted.
            unfused = [copy.copy(layer).forward for layer in layers]
            stack = DecoderStack([weights for _, weights in run])
            vars(first)["forward"] = functools.partial(_run, stack, unfused)
            for layer in others:
                vars(layer)["forward"] = _skip
    return any(weights is not None for _, weights in found)


def _run(stack: DecoderStack, unfused: list[Callable[..., Tensor]], hidden_states: Tensor, **arguments: Any) -> Tensor:
    if hidden_states.dtype != torch.float32 and cpu_linear.blas_is_faster(hidden_states, hidden_states.dtype):
        for forward in unfused:
            hidden_states = forward(hidden_states, **arguments)
        return hidden_states
    cos, sin = arguments["position_embeddings"]
    step = attention.current_step()
    output = stack.run(hidden_states[0], cos[0], sin[0], step.row.slots, step.row.attention, step.take(len(unfused)))
    return output[None].to(hidden_states.dtype)


def _skip(hidden_states: Tensor, **_: Any) -> Tensor:
    return hidden_states


def _is_stock(kind: Any, family: str, part: str) -> bool:
    return bool(kind.__name__ == family + part and kind.__module__.startswith("transformers."))


def _recognise(layer: Any, family: str, spec: LayerSpec) -> DecoderLayer | None:
    if not _is_stock(type(layer), family, "DecoderLayer"):
        return None
    heads, mlp = layer.self_attn, layer.mlp
    if not (_is_stock(type(heads), family, "Attention") and _is_stock(type(mlp), family, "MLP")):
        return None
    linears = [heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    norms = [
        layer.input_layernorm,
        layer.post_attention_layernorm,
        *([heads.q_norm, heads.k_norm] if family == "Qwen3" else []),
    ]
    if not (
        all(map(cpu_linear.suits, linears))
        and all(_is_stock(type(norm), family, "RMSNorm") and norm.weight.dtype in DTYPES for norm in norms)
        and all(parameter.is_contiguous() for parameter in layer.parameters())
        and all(part.bias is None or part.bias.dtype == part.weight.dtype for part in linears)
        and all(map(is_plain, layer.modules()))
        and (type(mlp.act_fn) is nn.SiLU or type(mlp.act_fn).__name__ == "SiLUActivation")
        and heads.head_dim % 16 == 0
    ):
        return None
    query, key, value, output, gate, up, down = (Linear(part.weight, part.bias) for part in linears)
    before_attention, before_mlp, *of_heads = (Norm(norm.weight, norm.variance_epsilon) for norm in norms)
    query_norm, key_norm = of_heads or (None, None)
    return DecoderLayer(
        before_attention, query, key, value, query_norm, key_norm, output, before_mlp, gate, up, down,
        heads.head_dim, heads.scaling, spec.window,
    )  # fmt: skip
