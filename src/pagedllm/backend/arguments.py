"""The arguments of `generate` that the engine refuses. Every other one works."""

from typing import Any

from pagedllm.errors import UnsupportedError
from pagedllm.models.private_names import CACHE_ARGUMENT

_HUB_CODE = "it runs decoding code from outside transformers"
_INNER_LAYERS = "it needs the model's inner layers"
# These say only where keys lie, and the engine keeps them in its own pages.
_CACHE_HINTS = (
    *("dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "hybrid_chunked"),
    *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
)

# Name -> (the values other than None that leave it switched off, why it cannot work).
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "assistant_early_exit": ((), _INNER_LAYERS),
    "cache_implementation": (_CACHE_HINTS, "that kind of cache changes the answer"),
    "constraints": ((), _HUB_CODE),
    "continuous_batching_config": ((), "it configures transformers' own engine"),
    "custom_generate": ((), _HUB_CODE),
    "dola_layers": ((), _HUB_CODE),
    "force_words_ids": ((), _HUB_CODE),
    "low_memory": ((False,), _HUB_CODE),
    "num_beam_groups": ((1,), _HUB_CODE),
    "output_attentions": ((False,), "the kernels never form attention matrices"),
    "penalty_alpha": ((0,), _HUB_CODE),
    "speculation_type": ((), _INNER_LAYERS),
    "synced_gpus": ((False,), "the engine's steps are not synchronised across processes"),
    "use_mtp": ((False,), _INNER_LAYERS),
}

_MODEL_INPUTS = (
    *("attention_mask", "input_ids", "inputs_embeds", "position_ids", CACHE_ARGUMENT),
    *("logits_to_keep", "output_hidden_states", "use_cache"),
)


def refuse(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f'backend="paged" does not support {name}: {reason}.')


def check_settings(settings: dict[str, Any]) -> None:
    """For the arguments of a call, or the fields of its config."""
    for name, (off, reason) in _REFUSED.items():
        value = settings.get(name)
        if value is not None and not (isinstance(value, str | int | float) and value in off):
            raise refuse(name, reason)


def other_inputs(inputs: dict[str, Any]) -> list[str]:
    """The names of a model's arguments that a call on text does not have."""

    def is_off(name: str, value: Any) -> bool:
        return value is None or (value is False and name.startswith("output_")) or (type(value) is dict and not value)

    return [name for name, value in inputs.items() if name not in _MODEL_INPUTS and not is_off(name, value)]


def check_model_inputs(inputs: dict[str, Any], multimodal: bool = False) -> None:
    for name in other_inputs(inputs):
        if not multimodal or name.startswith("output_"):
            raise refuse(name, "the engine gives this model only tokens, embeddings, positions and a cache")
