"""From the arguments of `LLM` to a model, its tokenizer and its engine's options."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig

from pagedllm import vllm_names
from pagedllm.checks import is_integer, is_number, require, require_flag
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models import loading
from pagedllm.models.config_overrides import overridden
from pagedllm.models.processors import Preprocessors, find_preprocessors
from pagedllm.options import Options
from pagedllm.text.defaults import Defaults
from pagedllm.text.images.settings import IMAGE_OPTIONS, ImageSettings

# vLLM's names, and those of from_pretrained and of speculative_config.
_HUB = {"revision": "revision", "code_revision": "code_revision", "download_dir": "cache_dir", "hf_token": "token"}
_SPECULATION = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_NONE_IS_DEFAULT = ("block_size", "enable_prefix_caching", "enforce_eager", "max_num_seqs")


@dataclass(frozen=True)
class _Own:
    """The keywords that are neither the engine's options nor about images. They have vLLM's names."""

    revision: str | None = None
    code_revision: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | os.PathLike[str] | None = None
    hf_token: bool | str | None = field(default=None, repr=False)
    hf_overrides: Any = None
    quantization: str | None = None
    skip_tokenizer_init: bool = False
    language_model_only: bool = False
    chat_template: str | os.PathLike[str] | None = None
    seed: int | None = None
    generation_config: str | None = None
    override_generation_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        require_flag("skip_tokenizer_init", self.skip_tokenizer_init)
        require_flag("language_model_only", self.language_model_only)
        require(self.seed is None or is_integer(self.seed), "seed", "an integer", self.seed)
        for name in ("revision", "code_revision", "tokenizer_revision", "quantization"):
            require(isinstance(getattr(self, name), str | None), name, "a string", getattr(self, name))

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Self:
        return cls(**{each.name: keywords.pop(each.name) for each in fields(cls) if each.name in keywords})


class Opening:
    """Making it checks the arguments, so that a mistake does not cost a download."""

    def __init__(
        self, dtype: str | torch.dtype, trust_remote_code: bool, model_kwargs: Any, keywords: Mapping[str, Any]
    ) -> None:
        rest = vllm_names.sift_engine(keywords)
        self._own = own = _Own.take_from(rest)
        self._dtype, self._trust = dtype, trust_remote_code
        self._model_kwargs = _model_kwargs(model_kwargs, own)
        self.hub = loading.hub_access(self._model_kwargs)
        self._template = _read_template(own.chat_template)
        self.images = ImageSettings(**{name: rest.pop(name) for name in IMAGE_OPTIONS & rest.keys()})
        if own.language_model_only:
            self.images.most_images = 0
        self.defaults = Defaults(own.generation_config, own.override_generation_config)
        self.seed = None if own.seed in (None, -1) else int(own.seed or 0)
        self.options = _engine_options(rest)
        self._settings = Options().updated(self.options)
        self.fits_pool = self.options.get("max_model_len") == -1

    def model(self, given: Any) -> Any:
        """The transformers model that is given or named."""
        own, arguments, ranks = self._own, dict(self._model_kwargs), self._settings.ranks
        if not isinstance(given, str | os.PathLike):
            for name in (*_HUB, "hf_overrides"):
                if getattr(own, name):
                    raise InvalidRequestError(f"{name} is for loading, but the model is already loaded.")
            model = loading.borrow(given, self._dtype, arguments)
            _check_quantization(own.quantization, model.config)
            return model
        if own.hf_overrides or own.quantization:
            arguments |= self._config_arguments(given)
        if "device_map" not in arguments:
            _note_idle_gpus(ranks)
        if ranks == 1:
            return loading.load_model(given, self._dtype, self._trust, arguments, self.images.most_images > 0)
        from pagedllm.engine.lifecycle import parallel  # DTensor takes a second to import

        checkpoint = parallel.Checkpoint(os.fspath(given), loading.parse_dtype(self._dtype), self._trust, arguments)
        return parallel.open_model(checkpoint, self._settings)

    def preprocessors(self, given: Any, model: Any) -> Preprocessors:
        if self._own.skip_tokenizer_init:
            return Preprocessors(None, None, "skip_tokenizer_init leaves the processor out too.")
        places = self._model_kwargs | {"tokenizer_revision": self._own.tokenizer_revision or self._own.revision}
        found = find_preprocessors(given, model, self._trust, places)
        if self._template is None or found.tokenizer is None:
            return found
        tokenizer = copy.copy(found.tokenizer)  # it may be the user's
        tokenizer.chat_template = self._template
        return found._replace(tokenizer=tokenizer)

    def _config_arguments(self, name: str | os.PathLike[str]) -> dict[str, Any]:
        own, given = self._own, self._model_kwargs
        if own.hf_overrides and (self._settings.ranks > 1 or "config" in given):
            raise UnsupportedError(
                "hf_overrides cannot be combined with tensor_parallel_size, pipeline_parallel_size or a config in "
                "model_kwargs. Change a copy of the checkpoint's config.json."
            )
        places = loading.hub_arguments(given) | {"code_revision": given.get("code_revision")}
        if base := loading.base_of(name, **loading.hub_arguments(given)):
            name, places = base, self.hub
        config = AutoConfig.from_pretrained(name, trust_remote_code=self._trust, **places)
        config = overridden(config, own.hf_overrides or {})
        if "quantization_config" not in given:
            _check_quantization(own.quantization, config)
        return {"config": config} if own.hf_overrides else {}


def _model_kwargs(given: Any, own: _Own) -> dict[str, Any]:
    require(isinstance(given, Mapping | None), "model_kwargs", "a dict", type(given))
    arguments = dict(given or {})
    for name, theirs in _HUB.items():
        if (value := getattr(own, name)) is not None and arguments.setdefault(theirs, value) != value:
            raise InvalidRequestError(f"{name} is given, and model_kwargs has another {theirs}. Give one.")
    # The HTTP client would refuse such a token too, but would print it.
    if isinstance(token := arguments.get("token"), str) and not all("!" <= letter <= "~" for letter in token):
        raise InvalidRequestError("The hub token holds whitespace or a character beyond ASCII. Strip it.")
    return arguments


def _engine_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None or name not in _NONE_IS_DEFAULT}
    for name, key in _SPECULATION.items():
        if (value := options.pop(name, None)) is not None:
            config = options.get("speculative_config") or {}
            require(isinstance(config, Mapping) and key not in config, "speculative_config", f"without {key}", config)
            options["speculative_config"] = {**config, key: value}
    if isinstance(config := options.get("speculative_config"), Mapping) and config.get("model") in ("ngram", "[ngram]"):
        options["speculative_config"] = {"method": "ngram"} | {key: x for key, x in config.items() if key != "model"}
    if (size := options.pop("kv_offloading_size", None)) is not None:
        require(is_number(size) and 0 <= size < 2**30, "kv_offloading_size", "a number of GiB", size)
        if "cpu_offload_kv_bytes" in options:
            raise InvalidRequestError("kv_offloading_size and cpu_offload_kv_bytes are the same setting. Give one.")
        options["cpu_offload_kv_bytes"] = int(size * 2**30)
    return options


def _read_template(given: Any) -> str | None:
    """It is a template, or the path of one."""
    require(isinstance(given, str | os.PathLike | None), "chat_template", "a template or its path", given)
    if given is None or (isinstance(given, str) and set(given) & set("{}\n")):
        return given
    try:
        return Path(given).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"chat_template is neither Jinja nor a file that can be read: {error}") from error


def _check_quantization(asked: str | None, config: Any) -> None:
    """vLLM quantises as it loads if the checkpoint is not quantised yet. We only run what transformers loads."""
    own = getattr(config, "quantization_config", None) or {}
    method = own.get("quant_method") if isinstance(own, Mapping) else own.quant_method
    if asked is not None and asked.removesuffix("_marlin") != method:
        raise UnsupportedError(
            f"quantization is {asked!r}, but the model is not quantised in that way. Load a checkpoint that is, or "
            'pass transformers\' own config in model_kwargs={"quantization_config": ...}.'
        )


def _note_idle_gpus(used: int) -> None:
    if used < (visible := torch.cuda.device_count()) and "WORLD_SIZE" not in os.environ:
        logging.getLogger("pagedllm").warning(
            "pagedllm is using %d of the %d visible GPUs. tensor_parallel_size or pipeline_parallel_size uses more.",
            used,
            visible,
        )
