"""Giving each run of a shadow's decoder layers that we recognise to the kernels, as one call."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from pagedllm.models import attention, linears, stages
from pagedllm.models.attention import LayerSpec
from pagedllm.models.shards import Summed
from pagedllm.models.user_code import is_plain, is_stock
from pagedllm_kernels import DTYPES, Decoder, DecoderLayer, Kernels, Linear, Norm, Rotation

# In these, the model does nothing between two layers.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
_SILU = ("SiLU", "SiLUActivation")
_GELU = ("GELUTanh", "NewGELUActivation")


def recognise(shadow: Any, specs: Sequence[LayerSpec]) -> list[DecoderLayer | None]:
    """One for each of `specs`. A layer with a hook, an adapter or a quantised weight cannot be fused."""
    body = shadow.get_decoder()
    family = _family(body)
    if not family or not is_plain(body) or len(own := stages.held(shadow, list(body.layers))) != len(specs):
        return [None] * len(specs)
    return [_recognise(layer, family, spec) for layer, spec in zip(own, specs, strict=True)]


def install(shadow: Any, kernels: Kernels, specs: Sequence[LayerSpec], invariant: bool) -> tuple[int, bool]:
    """Returns how many layers were fused, and whether the kernels can do all of the model's sums."""
    if not any(recognised := recognise(shadow, specs)):
        return 0, False
    body = shadow.get_decoder()
    family = _family(body)
    found = list(zip(stages.held(shadow, list(body.layers)), recognised, strict=True))
    for _, group in itertools.groupby(found, lambda pair: pair[1] is None):
        if run := [(layer, weights) for layer, weights in group if weights is not None]:
            *others, last = layers = [layer for layer, _ in run]
            # Of copies, since a cycle would keep the weights alive after the model is deleted.
            unfused = [copy.copy(layer).forward for layer in layers]
            decoder = kernels.Decoder([weights for _, weights in run], invariant)
            vars(last)["forward"] = functools.partial(_run, decoder, unfused)
            for layer in others:
                vars(layer)["forward"] = _wait
    fused = sum(weights is not None for _, weights in found)
    if plain_norm := _is_norm(body.norm, family):
        vars(body.norm)["forward"] = functools.partial(_normalise, kernels, _norm(body.norm, family))
    return fused, fused == len(specs) and plain_norm and linears.suits(shadow.get_output_embeddings())


def _wait(hidden_states: Tensor, **arguments: Any) -> Tensor:
    """The last layer of a run does the work, since only then are each one's position embeddings known."""
    attention.current_step().waiting.append(arguments)
    return hidden_states


def _run(decoder: Decoder, unfused: list[Callable[..., Tensor]], hidden_states: Tensor, **arguments: Any) -> Tensor:
    step = attention.current_step()
    calls, step.waiting = [*step.waiting, arguments], []
    if not decoder.pays(hidden_states[0]):
        for forward, given in zip(unfused, calls, strict=True):
            hidden_states = forward(hidden_states, **given)
        return hidden_states
    embeddings = [given["position_embeddings"] for given in calls]
    distinct = {key: Rotation(cos[0], sin[0]) for key, (cos, sin) in {id(e): e for e in embeddings}.items()}
    rotations = [distinct[id(pair)] for pair in embeddings]
    output = decoder.run(hidden_states[0], rotations, *step.take(len(calls)))
    return step.cleared(output)[None].to(hidden_states.dtype)


def _normalise(kernels: Kernels, norm: Norm, x: Tensor) -> Tensor:
    return kernels.rms_norm(x, norm)


def _family(body: Any) -> str:
    return next((name for name in _FAMILIES for part in ("Model", "TextModel") if _is_stock(body, name, part)), "")


def _is_stock(module: Any, family: str, part: str) -> bool:
    return is_stock(module, family + part)


def _is_norm(module: Any, family: str) -> bool:
    if not (_is_stock(module, family, "RMSNorm") and is_plain(module)):
        return False
    weight = module.weight
    return type(weight.data) is Tensor and weight.dtype in DTYPES and weight.is_contiguous() and len(weight) % 16 == 0


def _norm(module: Any, family: str) -> Norm:
    gemma = family.startswith("Gemma")
    return Norm(module.weight, module.eps, 1.0) if gemma else Norm(module.weight, module.variance_epsilon)


def _recognise(layer: Any, family: str, spec: LayerSpec) -> DecoderLayer | None:
    if not _is_stock(layer, family, "DecoderLayer"):
        return None
    heads, mlp = layer.self_attn, layer.mlp
    if not (_is_stock(heads, family, "Attention") and _is_stock(mlp, family, "MLP")):
        return None
    output, down = heads.o_proj, mlp.down_proj
    reduce: Any = None
    if type(output) is type(down) is Summed:
        output, down, reduce = output.inner, down.inner, output.links.sum
    parts: dict[str, nn.Linear] = {
        "query": heads.q_proj,
        "key": heads.k_proj,
        "value": heads.v_proj,
        "output": output,
        "gate": mlp.gate_proj,
        "up": mlp.up_proj,
        "down": down,
    }
    norms = {"attention_norm": layer.input_layernorm, "mlp_norm": layer.post_attention_layernorm}
    if family in ("Qwen3", "Gemma3"):
        norms |= {"query_norm": heads.q_norm, "key_norm": heads.k_norm}
    if family in ("Gemma2", "Gemma3"):
        norms |= {
            "attention_output_norm": layer.post_attention_layernorm,
            "mlp_norm": layer.pre_feedforward_layernorm,
            "mlp_output_norm": layer.post_feedforward_layernorm,
        }
    activation = type(mlp.act_fn).__name__
    if not (
        all(map(linears.suits, parts.values()))
        and all(_is_norm(norm, family) for norm in norms.values())
        and all(map(is_plain, layer.modules()))
        and activation in _SILU + _GELU
        and heads.head_dim % 16 == 0
        # Tensor cores take both operands in one dtype, which autocast would get by copying the weights.
        and all(part.weight.is_cpu or part.weight.dtype == spec.dtype for part in parts.values())
    ):
        return None
    weights: dict[str, Any] = {name: Linear(part.weight, part.bias) for name, part in parts.items()}
    weights |= {name: _norm(norm, family) for name, norm in norms.items()}
    return DecoderLayer(
        **weights,
        head_dim=heads.head_dim,
        scale=heads.scaling,
        window=spec.window,
        softcap=spec.softcap,
        gelu=activation in _GELU,
        reduce=reduce,
    )
