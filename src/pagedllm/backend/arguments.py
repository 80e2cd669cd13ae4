"""The arguments of `generate` that the engine refuses. Every other one works."""

from typing import Any

from pagedllm.errors import UnsupportedError

_PARAMETERS = (
    "assistant_model",
    "custom_generate",
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
)

# Each field of GenerationConfig, with the values other than None that leave it switched off.
_FIELDS: dict[str, tuple[Any, ...]] = {
    "assistant_early_exit": (),
    "cache_config": (),
    "cache_implementation": ("dynamic",),
    "compile_config": (),
    "constraints": (),
    "continuous_batching_config": (),
    "dola_layers": (),
    "force_words_ids": (),
    "max_time": (),
    "num_beams": (1,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "penalty_alpha": (0,),
    "prefill_chunk_size": (),
    "prompt_lookup_num_tokens": (),
    "return_dict_in_generate": (False,),
    "stop_strings": (),
    "token_healing": (False,),
    "use_mtp": (False,),
}

_MODEL_INPUTS = ("input_ids", "attention_mask")


def refuse(name: str) -> UnsupportedError:
    return UnsupportedError(f'backend="paged" does not support {name}.')


def check_parameters(arguments: dict[str, Any]) -> None:
    for name in _PARAMETERS:
        value = arguments.get(name)
        if value is not None and value is not False and not (isinstance(value, list) and not value):
            raise refuse(name)
    if arguments.get("cache_implementation") == "paged":  # stock acts on this before it builds a config
        raise refuse("cache_implementation")


def check_config(config: Any) -> None:
    for name, off in _FIELDS.items():
        value = getattr(config, name, None)
        if value is not None and value not in off:
            raise refuse(name)


def check_model_inputs(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if value is not None and name not in _MODEL_INPUTS:
            raise refuse(name)
