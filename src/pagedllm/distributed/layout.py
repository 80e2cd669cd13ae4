"""How a model would be split, read from a copy without weights. What cannot work is refused here, before loading."""

import re
from typing import Any

import torch
from torch import nn

from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models.support import check_config
from pagedllm.options import Options

# transformers' names for the ways to split a layer, in ours.
_STYLES = {
    "colwise": "outputs",
    "unit_colwise": "outputs",
    "rowwise": "inputs",
    "colwise_gather_output": "gathered",
    "rowwise_split_input": "whole_inputs",
    "replicated_with_grad_allreduce": None,
    "replicate": None,
}
_STAGE_PARTS = {"embed_tokens", "layers", "norm"}


def check_layout(model: Any, options: Options, local_ranks: int) -> None:
    """`local_ranks` of the ranks are on this machine."""
    check_config(model)
    config, name = model.config, type(model).__name__
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("A quantised checkpoint cannot be split over ranks. Load it with device_map instead.")
    if options.batch_invariant or (options.speculation and options.speculation.model is not None):
        raise UnsupportedError("batch_invariant and a draft model work only where the model is on one rank.")

    shards, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    devices = torch.cuda.device_count()
    if shards > 1 and not _divides(model, shards):
        fitting = fitting_sizes(model)
        raise InvalidRequestError(
            f"tensor_parallel_size is {shards}, which does not divide the {config.num_attention_heads} heads and "
            f"{_kv_heads(config)} KV heads of this {name}, or the width of its MLPs. "
            f"Sizes that do: {', '.join(map(str, fitting))}."
        )
    if stages > 1:
        if set(config.base_model_pp_plan or ()) != _STAGE_PARTS or getattr(config, "num_kv_shared_layers", None):
            raise UnsupportedError(f"This {name} has no plan for pipeline parallelism that pagedllm can follow.")
        if stages > config.num_hidden_layers:
            raise InvalidRequestError(
                f"pipeline_parallel_size is {stages}, but this {name} has {config.num_hidden_layers} layers. "
                f"Sizes from 1 to {config.num_hidden_layers} work."
            )
    if 0 < devices < local_ranks:
        fitting = [size for size in range(1, devices + 1) if size == 1 or shards == 1 or _divides(model, size)]
        raise InvalidRequestError(
            f"tensor_parallel_size={shards} and pipeline_parallel_size={stages} need {local_ranks} GPUs here, but "
            f"{devices} are visible. Sizes that work alone: {', '.join(map(str, fitting))}."
        )


def splits(model: Any) -> dict[str, str]:
    """How each module's weights are split over a stage's ranks, by the model's own plan."""
    plan = model.config.base_model_tp_plan
    if not plan:
        raise UnsupportedError(f"This {type(model).__name__} has no plan for tensor parallelism.")
    found = {}
    for name, module in model.named_modules():
        style = plan.get(re.sub(r"\.\d+\b", ".*", name.partition(".")[2]))
        if module is model.get_input_embeddings():
            found[name] = "vocabulary"
        elif module is model.get_output_embeddings():
            found[name] = "gathered"
        elif name.endswith(".experts") and _are_plain_experts(module):
            # Each rank takes a slice of every expert. Whole experts would need tokens sent between ranks.
            found[name] = "experts"
        elif name.endswith(".experts") or (style is not None and not _can_follow(module, style)):
            raise UnsupportedError(f"pagedllm cannot split {name} of this {type(model).__name__} over ranks.")
        elif style is not None and (ours := _STYLES[style]) is not None:
            found[name] = ours
    return found


def fitting_sizes(model: Any) -> list[int]:
    """For tensor parallelism."""
    return [size for size in range(1, model.config.num_attention_heads + 1) if _divides(model, size)]


def kv_copies(model: Any, shards: int) -> int:
    """How many ranks hold each KV head."""
    return max(1, shards // _kv_heads(model.config))


def _kv_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def _can_follow(module: nn.Module, style: str) -> bool:
    return style in _STYLES and (_STYLES[style] is None or type(module) is nn.Linear)


def _are_plain_experts(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters()}
    stacked = getattr(module, "is_concatenated", False) and not getattr(module, "is_transposed", True)
    return names == {"gate_up_proj", "down_proj"} and stacked


def _divides(model: Any, shards: int) -> bool:
    heads, kv_heads = model.config.num_attention_heads, _kv_heads(model.config)
    modules = [(model.get_submodule(name), style) for name, style in splits(model).items()]
    # With equal shapes, all ranks also choose the same kernels.
    widths = [module.down_proj.shape[-1] for module, style in modules if style == "experts"]
    widths += [module.in_features for module, style in modules if style == "inputs"]
    return all(width % shards == 0 for width in (heads, *widths)) and (kv_heads % shards == 0 or shards % kv_heads == 0)
