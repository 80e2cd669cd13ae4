"""The arguments of `generate` that the engine refuses. Every other one works."""

from typing import Any

from torch import Tensor

from pagedllm.errors import UnsupportedError

_OTHER_CACHE = "the engine keeps keys and values in its own pages"
_HUB_CODE = "it runs decoding code from outside transformers"
_INNER_LAYERS = "it needs the model's inner layers"

# Name -> (the values other than None that leave it switched off, why it cannot work).
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "assistant_early_exit": ((), _INNER_LAYERS),
    "cache": ((), _OTHER_CACHE),
    "cache_config": ((), _OTHER_CACHE),
    "cache_implementation": (("dynamic", "hybrid"), _OTHER_CACHE),
    "cache_params": ((), _OTHER_CACHE),
    "compile_config": ((), "the engine does not use torch.compile"),
    "constraints": ((), _HUB_CODE),
    "continuous_batching_config": ((), "it configures transformers' own engine"),
    "custom_generate": ((), _HUB_CODE),
    "dola_layers": ((), _HUB_CODE),
    "force_words_ids": ((), _HUB_CODE),
    "low_memory": ((False,), _HUB_CODE),
    "max_cache_len": ((), _OTHER_CACHE),
    "num_beam_groups": ((1,), _HUB_CODE),
    "output_attentions": ((False,), "the kernels never form attention matrices"),
    "output_hidden_states": ((False,), _INNER_LAYERS),
    "past_key_values": ((), _OTHER_CACHE),
    "penalty_alpha": ((0,), _HUB_CODE),
    "prefill_chunk_size": ((), "the engine chunks prompts by max_num_batched_tokens"),
    "speculation_type": ((), _INNER_LAYERS),
    "synced_gpus": ((False,), "the engine's steps are not synchronised across processes"),
    "use_mtp": ((False,), _INNER_LAYERS),
}

_TOKEN_KINDS = ("mm_token_type_ids", "token_type_ids")
_MODEL_INPUTS = ("attention_mask", "input_ids", "inputs_embeds", "logits_to_keep", "position_ids")


def refuse(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f'backend="paged" does not support {name}: {reason}.')


def check_settings(settings: dict[str, Any]) -> None:
    """For the arguments of a call, or the fields of its config."""
    for name, (off, reason) in _REFUSED.items():
        value = settings.get(name)
        if value is not None and not (isinstance(value, str | int | float) and value in off):
            raise refuse(name, reason)


def without_text_marks(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's processor marks each token's kind, with zero for text."""
    if model.config.get_text_config(decoder=True) is model.config:
        return given
    return {
        name: x for name, x in given.items() if not (name in _TOKEN_KINDS and isinstance(x, Tensor) and not x.any())
    }


def check_model_inputs(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        off = value is None or (value is False and name.startswith("output_")) or (type(value) is dict and not value)
        if not off and name not in _MODEL_INPUTS:
            raise refuse(name, "the engine gives the model only tokens or embeddings, and their positions")
