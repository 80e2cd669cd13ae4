"""How a model would be split, read from a copy without weights. What cannot work is refused here, before loading."""

import re
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models.split.stages import runs_layers_in_turn
from pagedllm.models.trials.support import check_config, is_recurrent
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
_STACKING = {"MergeModulelist", "Concatenate"}  # how the loader joins a checkpoint's experts


def check_layout(model: Any, options: Options, local_ranks: int) -> None:
    """`local_ranks` of the ranks are on this machine."""
    check_config(model)
    config, name = model.config, type(model).__name__
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("A quantised checkpoint cannot be split over ranks. Load it with device_map instead.")
    if options.batch_invariant or (options.speculation and options.speculation.model is not None):
        raise UnsupportedError("batch_invariant and a draft model work only where the model is on one rank.")

    if is_recurrent(model):
        raise UnsupportedError(f"This {name} has recurrent layers, which pagedllm cannot split over ranks.")

    shards, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    devices = torch.cuda.device_count()
    if shards > 1 and (weight := _rearranged(model)):
        raise UnsupportedError(
            f"transformers rearranges {weight} of this {name} as it loads it, so a rank cannot read its own slice."
        )
    if shards > 1 and not _divides(model, shards):
        counts = " or ".join(f"{heads} heads and {kv} KV heads" for heads, kv in sorted(_head_counts(model)))
        raise InvalidRequestError(
            f"tensor_parallel_size is {shards}, which does not divide the {counts} of this {name}, or the width of "
            f"its MLPs. Sizes that do: {', '.join(map(str, fitting_sizes(model)))}."
        )
    if stages > 1:
        planned = set(config.base_model_pp_plan or ()) == _STAGE_PARTS
        if not planned or getattr(config, "num_kv_shared_layers", None) or not runs_layers_in_turn(model):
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
    plan = model.config.get_text_config(decoder=True).base_model_tp_plan or {}
    # Some plans name only the embeddings, and would leave the whole of every layer on each rank.
    if not any("*" in pattern for pattern in plan):
        raise UnsupportedError(f"This {type(model).__name__} has no plan for tensor parallelism.")
    planned = {module: re.sub(r"\.\d+\b", ".*", name) for name, module in model.get_decoder().named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    found = {}
    for name, module in model.named_modules():
        style = plan.get(planned.get(module))
        if module is embeddings:
            found[name] = "vocabulary"
        elif module is head:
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
    heads, _ = min(_head_counts(model))
    return [size for size in range(1, heads + 1) if heads % size == 0 and _divides(model, size)]


def kv_copies(model: Any, shards: int) -> dict[str, int]:
    """How many ranks hold each KV head, for each attention module whose heads are split."""
    return {name: max(1, shards // kv_heads) for name, (_, kv_heads) in _split_heads(model).items()}


def _split_heads(model: Any) -> dict[str, tuple[int, int]]:
    """Heads and KV heads, from the modules, since a model's layers need not all have the config's."""
    styles, found = splits(model), {}
    for name, module in model.named_modules():
        if styles.get(f"{name}.q_proj") == "outputs" and hasattr(module, "head_dim"):
            heads = module.q_proj.out_features // module.head_dim
            if styles.get(f"{name}.k_proj") == "outputs":
                found[name] = heads, module.k_proj.out_features // module.head_dim
            else:  # it reads another layer's keys
                found[name] = heads, heads // getattr(module, "num_key_value_groups", 1)
    return found


def _head_counts(model: Any) -> set[tuple[int, int]]:
    if found := set(_split_heads(model).values()):
        return found
    config = model.config.get_text_config(decoder=True)
    return {(config.num_attention_heads, getattr(config, "num_key_value_heads", None) or config.num_attention_heads)}


def _rearranged(model: Any) -> str | None:
    """The loader slices a stored tensor first, so one that it then cuts up or permutes would be the wrong slice."""
    styles = splits(model)
    weights = [name for name, _ in model.named_parameters() if name.rpartition(".")[0] in styles]
    for conversion in get_model_conversion_mapping(model):
        operations = {type(operation).__name__ for operation in getattr(conversion, "operations", ())}
        for pattern in conversion.target_patterns if operations else ():
            ending = ".".join(re.findall(r"[A-Za-z_]\w*", pattern)[-2:])
            for name in weights:
                if ending in name and not (operations <= _STACKING and styles[name.rpartition(".")[0]] == "experts"):
                    return name
    return None


def _can_follow(module: nn.Module, style: str) -> bool:
    return style in _STYLES and (_STYLES[style] is None or type(module) is nn.Linear)


def _are_plain_experts(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters()}
    stacked = getattr(module, "is_concatenated", False) and not getattr(module, "is_transposed", True)
    return names == {"gate_up_proj", "down_proj"} and stacked


def _divides(model: Any, shards: int) -> bool:
    modules = [(model.get_submodule(name), style) for name, style in splits(model).items()]
    # With equal shapes, all ranks also choose the same kernels.
    widths = [module.down_proj.shape[-1] for module, style in modules if style == "experts"]
    widths += [module.in_features for module, style in modules if style == "inputs"]
    return all(width % shards == 0 for width in widths) and all(
        heads % shards == 0 and (kv_heads % shards == 0 or shards % kv_heads == 0)
        for heads, kv_heads in _head_counts(model)
    )
