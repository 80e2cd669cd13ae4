"""Every touch of the private names of a transformers model, which change between minor releases."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

# What forward passes and their outputs call the cache.
CACHE_ARGUMENT = (
    "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
)


def attention_implementation(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def experts_implementation(config: Any) -> str | None:
    name: str | None = config._experts_implementation
    return name


def activate_experts(experts: Any, projected: Any) -> Any:
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalise_experts(experts: Any, results: Any, choices: Any) -> Any:
    """Both have a row for each pair of a token and an expert."""
    normed = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(results, choices) if normed else results


def is_stateful(model: Any) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def has_stock_forward(pipeline: Any, stock: Any) -> bool:
    return all(
        getattr(getattr(pipeline, name), "__func__", None) is getattr(stock, name) for name in ("forward", "_forward")
    )


def pipeline_settings(pipeline: Any) -> tuple[Any, dict[str, Any]]:
    """The `GenerationConfig` that a pipeline's calls have, and its other arguments for `generate`."""
    if hasattr(pipeline, "_prepare_generate_kwargs"):
        arguments = pipeline._prepare_generate_kwargs(dict(pipeline._forward_params))
    else:
        arguments = {"generation_config": pipeline.generation_config, **pipeline._forward_params}
    config = copy.deepcopy(arguments.pop("generation_config", None) or pipeline.model.generation_config)
    config.update(**pipeline.model.generation_config.to_diff_dict(), defaults_only=True)
    return config, config.update(**arguments)


def ignore_other_weights(model: Any) -> None:
    """Keep the loader from reporting those of a checkpoint's weights that the model has no place for."""
    model._keys_to_ignore_on_load_unexpected = {".*"}


def halves_sharded(dim: int) -> Any:
    """The placement that gives a rank its part of each half of `dim`."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=2)


def is_idle_hook(hook: Callable[..., Any]) -> bool:
    """Whether `output_hidden_states` has left it behind, or gradient checkpointing, which TRL renews at each step."""
    home = getattr(hook, "__module__", None)
    for_gradients = (
        home == "transformers.modeling_utils" and getattr(hook, "__name__", "") == "make_inputs_require_grads"
    )
    return for_gradients or home == "transformers.utils.output_capturing"


# What a call of stock `generate`, a trainer, PEFT or our registry sets on a model, with no bearing on an eval pass.
INCIDENTAL_ATTRIBUTES = frozenset(
    {
        "_cache",
        "_compiled_call",
        "_gradient_checkpointing_func",
        "_last_compile_config",
        "_output_capturing_hooks_installed",
        "_pagedllm",
        "_require_grads_hook",
        "_require_grads_hooks",
        "generate",
        "generation_config",
        "gradient_checkpointing",
        "prepare_inputs_for_generation",
    }
)


def updates_its_inputs(model: Any) -> bool:
    """Whether `generate` would give its later passes more than the next token, mask and position."""
    update = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    return update is not GenerationMixin._update_model_kwargs_for_generation


def prompt_positions(model: Any, inputs: dict[str, Any]) -> Any:
    """The `position_ids` that `generate` would make for a processor's output."""
    return model._prepare_position_ids_for_generation(inputs["input_ids"], inputs)
