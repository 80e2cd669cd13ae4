"""Getting a model and its tokenizer from what the user names."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.utils import cached_file, find_adapter_config_file

from pagedllm.checks import require
from pagedllm.devices import default_device, has_gpu
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models import mistral_tokenizers

_PLACES = ("cache_dir", "local_files_only", "token")
_TOKENIZER, _PROCESSOR = ("tokenizer.json",), ("processor_config.json", "preprocessor_config.json")
_VERSIONS = ("revision", "subfolder")
_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)
_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def unwrap(model: Any) -> Any:
    """The transformers model inside PEFT's, torch.compile's or DistributedDataParallel's wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, GenerationMixin):
            return module
    raise InvalidRequestError(f"model must be a transformers model that can generate, but is a {type(model).__name__}.")


def parse_dtype(dtype: str | torch.dtype) -> str | torch.dtype:
    known = dtype == "auto" or dtype in _DTYPES or dtype in _DTYPES.values()
    require(known, "dtype", '"auto", "float32", "float16" or "bfloat16"', dtype)
    return _DTYPES.get(str(dtype), dtype)


def load_model(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    model_kwargs: dict[str, Any] | None = None,
    for_images: bool = False,
) -> Any:
    """Load a checkpoint from the hub or a folder, onto the GPU if there is one and `device_map` is not given.

    Unless it is `for_images`, the vision tower is left out where transformers has a class without it.
    """
    arguments = {"dtype": parse_dtype(dtype), **(model_kwargs or {})}
    auto = _auto_class(name, trust_remote_code, arguments, for_images)
    with only_weights(name, arguments):
        model = auto.from_pretrained(name, trust_remote_code=trust_remote_code, **arguments)
    if getattr(model, "peft_config", None) and _has_own_preprocessors(name, model, arguments):
        model.name_or_path = os.fspath(name)  # it was the base's, whose chat template the adapter was not trained on
    return model.to(default_device()) if has_gpu() and "device_map" not in arguments else model


@contextlib.contextmanager
def only_weights(name: str | os.PathLike[str], arguments: dict[str, Any]) -> Iterator[None]:
    """Around `from_pretrained`, which by default unpickles nothing but tensors from a .bin file."""
    if not arguments.get("weights_only", True):
        raise InvalidRequestError("weights_only=False would run any code that a .bin file holds. Leave it out.")
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InvalidRequestError(
            f"A .bin file of {name} is damaged, or holds more than tensors and could run code. Get its safetensors."
        ) from error


def hub_arguments(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a checkpoint's files are."""
    return {key: value for key, value in model_kwargs.items() if key in (*_PLACES, *_VERSIONS)}


def hub_access(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `hub_arguments` that hold for any other checkpoint too."""
    return {key: value for key, value in model_kwargs.items() if key in _PLACES}


def base_of(name: str | os.PathLike[str], **hub: Any) -> str | None:
    """The checkpoint that transformers loads beneath `name`, if that holds only an adapter."""
    if Path(name, "config.json").exists():
        return None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # loading will say what is wrong
        if found := find_adapter_config_file(os.fspath(name), **hub):
            return os.fspath(json.loads(Path(found).read_bytes())["base_model_name_or_path"])
    return None


def reads_images(model: Any) -> bool:
    """The text-only class of an image-text checkpoint has the text's config."""
    return model.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or hasattr(
        model.config, "vision_config"
    )


def _has_own_preprocessors(name: str | os.PathLike[str], model: Any, arguments: dict[str, Any]) -> bool:
    for file in _PROCESSOR if reads_images(model) else _TOKENIZER:
        with contextlib.suppress(OSError):
            if cached_file(name, file, **hub_arguments(arguments)):
                return True
    return False


def _auto_class(
    name: str | os.PathLike[str], trust_remote_code: bool, arguments: dict[str, Any], for_images: bool
) -> Any:
    config, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments(arguments))  # which runs no remote code
    if "model_type" not in config and (base := base_of(name, **hub_arguments(arguments))):
        config, _ = PreTrainedConfig.get_config_dict(base, **hub_access(arguments))
    kind = config.get("model_type")
    has_text_class = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if trust_remote_code and (own := [auto for auto in _AUTO_CLASSES if auto.__name__ in config.get("auto_map", ())]):
        return own[0]
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        is_multimodal = kind in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not has_text_class
        return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
    # Images that enter by cross-attention cannot be paged, and the text runs without those layers.
    for_images = for_images and not (config.get("text_config") or {}).get("cross_attention_layers")
    return AutoModelForCausalLM if has_text_class and not for_images else AutoModelForImageTextToText


def load_outline(name: str, dtype: str | torch.dtype, trust_remote_code: bool, model_kwargs: dict[str, Any]) -> Any:
    """The model with its configs, but no weights."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **model_kwargs)
    if dtype != "auto":
        config.dtype = dtype
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    with contextlib.suppress(OSError):  # a checkpoint need not have one
        model.generation_config = GenerationConfig.from_pretrained(name, **hub_arguments(model_kwargs))
    return model


def borrow(model: Any, dtype: str | torch.dtype, model_kwargs: dict[str, Any] | None) -> Any:
    """The transformers model in one that the user has loaded, if running it alone gives the same answers."""
    inner = unwrap(model)
    if parse_dtype(dtype) not in ("auto", inner.dtype):
        raise InvalidRequestError(
            f"dtype is {dtype}, but the loaded model is in {inner.dtype} and is never changed. Convert it first."
        )
    if model_kwargs:
        raise InvalidRequestError("model_kwargs is for loading, but the model is already loaded.")
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        raise UnsupportedError("LLM cannot run PEFT's prompt-learning adapters, which add tokens outside the model.")
    return inner


def locate(given: Any, model: Any, model_kwargs: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """The tokenizer that is given, else the model's name; and the arguments that say where a name is loaded from.

    `model_kwargs` may also hold a `tokenizer_revision`.
    """
    # transformers calls a model that it loaded from a state dict "None".
    own = None if model.name_or_path in ("", "None") else model.name_or_path
    places = {key: x for key, x in hub_arguments(model_kwargs or {}).items() if given is None or key in _PLACES}
    if revision := (model_kwargs or {}).get("tokenizer_revision"):
        places["revision"] = revision
    return own if given is None else given, places


def find_tokenizer(given: Any, model: Any, trust_remote_code: bool, model_kwargs: dict[str, Any] | None) -> Any:
    """The tokenizer that is given or named, else the model's own, else `None`."""
    tokenizer, arguments = locate(given, model, model_kwargs)
    if isinstance(tokenizer, str | os.PathLike):
        name, tokenizer = tokenizer, _load_tokenizer(tokenizer, trust_remote_code=trust_remote_code, **arguments)
        lacks_template = given is None and getattr(model, "peft_config", None) and tokenizer.chat_template is None
        if lacks_template and (base := base_of(name, **arguments)):  # or a chat model's prompts would go raw
            with contextlib.suppress(InvalidRequestError):  # the base need not have a tokenizer
                own = _load_tokenizer(base, trust_remote_code=trust_remote_code, **hub_access(arguments))
                tokenizer.chat_template = own.chat_template
    tokenizer = mistral_tokenizers.converted(tokenizer)
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError(
            f"LLM needs a tokenizer built on the tokenizers library, not a {type(tokenizer).__name__}."
        )
    return tokenizer


def _load_tokenizer(name: str | os.PathLike[str], **arguments: Any) -> Any:
    advice = f"{name} holds no tokenizer that can be loaded. Pass tokenizer= to LLM."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
    except ValueError as error:
        raise InvalidRequestError(f"{advice} transformers says: {error}") from error
    # From a folder without tokenizer files, transformers may build one that knows no words.
    if hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InvalidRequestError(advice)
    return tokenizer
