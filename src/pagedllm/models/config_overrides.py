"""Changing a checkpoint's config before it loads, as vLLM's `hf_overrides` does."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from pagedllm.checks import require
from pagedllm.errors import UnsupportedError

_ROPE = ("rope_parameters", "rope_scaling")
_KEPT_OF_ROPE = ("rope_theta", "partial_rotary_factor")  # config.json may give these beside the scaling


def overridden(config: Any, changes: Any) -> Any:
    """`changes` is a dict, which may nest as the configs do, or a function from a config to a config."""
    if callable(changes):
        changed = changes(config)
        require(isinstance(changed, PreTrainedConfig), "What hf_overrides returns", "a config", changed)
        return changed
    require(isinstance(changes, Mapping), "hf_overrides", "a dict or a function", changes)
    for name, value in changes.items():
        own = getattr(config, name, None)
        if not hasattr(config, name) or (name in ("architectures", "model_type") and value != own):
            raise UnsupportedError(
                f"hf_overrides sets {name}, which does not change the model that transformers builds from a "
                f"{type(config).__name__}. Leave it out, or load the model yourself and give LLM that."
            )
        if isinstance(own, PreTrainedConfig):
            value = overridden(own, value)
        elif name in _ROPE and isinstance(value, Mapping):
            value = {key: kept for key, kept in (own or {}).items() if key in _KEPT_OF_ROPE} | dict(value)
        setattr(config, name, value)
        if name in _ROPE:
            config.standardize_rope_params()
    return config
