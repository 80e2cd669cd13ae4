"""The model behind a framework's object: loaded on first use, and shared with other objects that name it."""

import hashlib
import operator
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from pagedllm.checks import require
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.off_loop import off_loop
from pagedllm.errors import InvalidRequestError
from pagedllm.frameworks import decoding
from pagedllm.frameworks.pipelines import PipelineCall, new_pipeline
from pagedllm.frameworks.secrets import hide_token, reveal_token
from pagedllm.insides import adapter_key, loaded_model, new_vision, with_options_of
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.models import loading
from pagedllm.models.processors import find_preprocessors
from pagedllm.options import Options
from pagedllm.outputs import RequestOutput, Stats
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.defaults import end_tokens
from pagedllm.text.forms.form import form_of
from pagedllm.text.images.pictures import Pinned, pin
from pagedllm.text.images.settings import IMAGE_OPTIONS, ImageSettings
from pagedllm.text.prompts import Chat, Text, encode_prompt, write

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTION_NAMES = frozenset(field.name for field in fields(Options)) | IMAGE_OPTIONS
_ANSWER_TOKENS = 512

_loaded: WeakValueDictionary[str, Any] = WeakValueDictionary()
_loading = threading.Lock()


class LazyModel:
    """Checks its arguments at once, and loads nothing until `llm` is called. Copies of it are itself.

    Args:
        model: A hub id, a folder, a loaded model, an `LLM` or a text-generation pipeline.
        options: Those of `LLM`.
        pipeline_kwargs: If given, the model decodes as a pipeline that is made with them would. The other arguments
            are `LLM`'s.
    """

    def __init__(
        self,
        model: Any = None,
        tokenizer: Any = None,
        dtype: str | torch.dtype = "auto",
        trust_remote_code: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        pipeline_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._options = dict(options or {})
        self._for_images = (
            ImageSettings(**{n: x for n, x in self._options.items() if n in IMAGE_OPTIONS}).most_images > 0
        )
        self._is_split = Options().updated({n: x for n, x in self._options.items() if n not in IMAGE_OPTIONS}).ranks > 1
        self._dtype = loading.parse_dtype(dtype)
        self._model_kwargs = hide_token(model_kwargs or {})
        self._trust_remote_code = trust_remote_code
        self._lock = threading.Lock()
        self._llm: LLM | None = None
        self._owns_llm = not isinstance(model, LLM)
        self._pipeline: Any = None
        self._pipeline_kwargs = pipeline_kwargs
        self._piped: tuple[Any, Any] | None = None  # the model and tokenizer that the user's pipeline last held
        self._window = 0

        if not isinstance(model, str | os.PathLike | None):
            for name in sorted(self._model_kwargs.keys() & {"revision", "token"}):
                raise InvalidRequestError(f"{name} is for loading, but the model is already loaded. Leave it out.")
        if isinstance(model, LLM):
            extras = {"tokenizer": tokenizer is not None, "dtype": dtype != "auto", "model_kwargs": model_kwargs}
            for name in (*(name for name, given in extras.items() if given), *self._options):
                raise InvalidRequestError(f"{name} cannot be set for an LLM that already exists. Pass it to LLM.")
            self._llm, tokenizer, model = model, model.get_tokenizer(), loaded_model(model)
            if tokenizer is None:
                raise InvalidRequestError("The LLM has no tokenizer. Pass tokenizer= to it.")
        elif hasattr(model, "task") and not isinstance(model, torch.nn.Module):
            require(model.task == "text-generation", "The pipeline's task", '"text-generation"', model.task)
            self._pipeline, self._pipeline_kwargs = model, None
            decoding.sampling_params(PipelineCall(model, {}).settings)
            self._piped, self._own_tokenizer = (model.model, model.tokenizer), tokenizer
            model, tokenizer = model.model, model.tokenizer if tokenizer is None else tokenizer
        elif model is None:
            model = DEFAULT_MODEL
        if isinstance(model, str | os.PathLike):
            model = self.name = os.fspath(model)
        elif self._is_split:
            raise InvalidRequestError("tensor_parallel_size and pipeline_parallel_size need a hub id or a folder.")
        else:
            self.name = loading.borrow(model, dtype, self._model_kwargs).name_or_path or type(model).__name__
        self._model = model
        self._tokenizer = tokenizer

    def __deepcopy__(self, memo: object) -> "LazyModel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is named is pickled as its name, and loaded again where it is used."""
        if not isinstance(self._model, str):
            raise TypeError("A PagedLLM on a loaded model cannot be pickled. Give it a hub id or a folder.")
        arguments = (self._tokenizer, self._dtype, self._trust_remote_code, self._model_kwargs, self._options)
        return LazyModel, (self._model, *arguments, self._pipeline_kwargs)

    def llm(self) -> LLM:
        self._follow_pipeline()
        if (llm := self._llm) is not None:  # without the lock, which a fork could leave held
            return llm
        with self._lock:
            arguments = reveal_token(self._model_kwargs)
            if self._llm is None and self._is_split:
                named = (self._model, self._tokenizer, self._dtype, self._trust_remote_code, arguments)
                # A tokenizer's repr leaves out its chat template. The LLM holds it, so its id stays its own.
                which = self._tokenizer if isinstance(self._tokenizer, str | os.PathLike) else id(self._tokenizer)
                self._llm = self._shared(lambda: LLM(*named, **self._options), which, sorted(self._options.items()))
            elif self._llm is None:
                model = self._load() if isinstance(self._model, str) else self._model
                found = find_preprocessors(self._tokenizer, loading.unwrap(model), self._trust_remote_code, arguments)
                if found.tokenizer is None:
                    raise InvalidRequestError("The model names no tokenizer. Pass tokenizer= beside it.")
                self._llm = LLM(model, found, **self._options)
            return self._llm

    async def allm(self) -> LLM:
        """`llm`, without stalling the event loop. After it, the other methods are quick."""
        self._follow_pipeline()
        return self._llm or await off_loop(self.llm)

    async def aidentity(self, lora: LoRARequest | None = None) -> str:
        return await off_loop(lambda: self.identity(lora))

    def stats(self) -> Stats:
        """It loads nothing."""
        if (llm := self._llm) is not None:
            return llm.stats()
        held = None if isinstance(self._model, str) else registry.find(loading.unwrap(self._model))
        return Stats() if held is None else held.stats()

    def close(self) -> None:
        """Fail the calls in progress and free the memory. A later call starts afresh. A caller's `LLM` stays open."""
        if not self._owns_llm:
            return
        with self._lock:
            llm, self._llm, self._window = self._llm, None, 0
            if self._pipeline_kwargs is not None:
                self._pipeline = None
        if llm is not None and not self._is_split:  # other objects may share that one, and it ends with the last
            llm.close()

    @property
    def is_pipeline(self) -> bool:
        return self._pipeline is not None or self._pipeline_kwargs is not None

    def pipeline(self) -> Any:
        if (pipeline := self._pipeline) is None:
            llm = self.llm()
            self._pipeline = pipeline = new_pipeline(
                loaded_model(llm), llm.get_tokenizer(), self._pipeline_kwargs or {}
            )
        return pipeline

    def pipeline_call(self, arguments: Mapping[str, Any]) -> PipelineCall:
        return PipelineCall(self.pipeline(), arguments, self.llm().get_tokenizer())

    def params(self, *settings: Mapping[str, Any], call: PipelineCall | None = None) -> SamplingParams:
        """A pipeline's settings or the model's `generation_config`, then each of `settings` where it has a value."""
        piped = (call or self.pipeline_call({})).settings if self.is_pipeline else {}
        # A pipeline's settings hold the model's already, less any that its call takes back.
        defaults = {} if self.is_pipeline else decoding.from_config(loaded_model(self.llm()).generation_config)
        # As on stock, any count of new tokens wins over max_length. So ours must not stand in its way.
        if all(layer.get("max_length") is None for layer in (piped, *settings)):
            defaults.setdefault("max_tokens", min(_ANSWER_TOKENS, self.context_window // 2))
        return decoding.sampling_params(defaults | piped, *settings)

    def end_as_stock(self, params: SamplingParams, *settings: Mapping[str, Any]) -> None:
        """Unlike `LLM`, stock ignores the tokenizer's end token, and keeps in its text whatever ended the answer."""
        given = {name for layer in settings for name, value in layer.items() if value is not None}
        if not given & {"stop", "stop_token_ids", "include_stop_str_in_output"}:  # which are not stock's words
            params.include_stop_str_in_output = True
        if not (params.ignore_eos or "eos_token_id" in given):
            own = end_tokens(loaded_model(self.llm()).generation_config, None)
            params.stop_token_ids = sorted({*own, *(params.stop_token_ids or ())})
        params.ignore_eos = True

    @property
    def samples(self) -> bool:
        """Whether stock would, where its caller does not say."""
        if self.is_pipeline:
            return bool(self.pipeline_call({}).settings["do_sample"])
        return bool(loaded_model(self.llm()).generation_config.do_sample)

    @property
    def context_window(self) -> int:
        self._follow_pipeline()
        self._window = self._window or self.llm().max_model_len  # frameworks ask often, and LLM inspects the model
        return self._window

    @property
    def has_chat_template(self) -> bool:
        return self.llm().get_tokenizer().chat_template is not None

    @property
    def reads_images(self) -> bool:
        return self._for_images and new_vision(self.llm()).processor is not None

    @property
    def reasons(self) -> bool:
        """Whether the chat template knows reasoning."""
        return bool(form_of(self.llm().get_tokenizer()).turn.opens)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone, for counting."""
        return self.llm().get_tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"]

    def written(self, prompt: Chat | Text) -> str:
        """The text that the model would be given."""
        return write(self.llm().get_tokenizer(), "the prompt", prompt, new_vision(self.llm())).text

    def length(self, prompt: Chat | Text) -> int:
        """Its tokens, with those of its images."""
        return len(encode_prompt(self.llm().get_tokenizer(), "the prompt", prompt, None, new_vision(self.llm())).tokens)

    def pinned(self, image: Any) -> Pinned:
        return pin("an image", image, new_vision(self.llm()).settings)

    def identity(self, lora: LoRARequest | None = None) -> str:
        """A digest of all that decides an answer, beside the prompt and the caller's settings. It loads the model."""
        llm = self.llm()
        model, tokenizer = loaded_model(llm), llm.get_tokenizer()
        in_workers = model.device.type == "meta"
        with with_options_of(llm):
            weights = registry.attachment(model).identity(model)
        parts = (
            adapter_key(llm, lora),
            weights,
            (_place(model.name_or_path), registry.attachment(model).version) if in_workers else None,
            sorted(decoding.from_config(model.generation_config).items()),
            model.generation_config.eos_token_id,
            self.is_pipeline and self.pipeline_call({}).describe(),
            (tokenizer.name_or_path, len(tokenizer), tokenizer.eos_token_id, tokenizer.chat_template),
            self.context_window,
            new_vision(llm).describe(),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _follow_pipeline(self) -> None:
        """Its owner may have given it another model or tokenizer."""
        if self._piped is None or all(map(operator.is_, self._piped, (self._pipeline.model, self._pipeline.tokenizer))):
            return
        with self._lock:
            self._model, tokenizer = piped = self._pipeline.model, self._pipeline.tokenizer
            self._tokenizer = tokenizer if self._own_tokenizer is None else self._own_tokenizer
            self._llm, self._window, self._piped = None, 0, piped

    def _load(self) -> Any:
        model = self._shared(
            lambda: loading.load_model(
                self._model, self._dtype, self._trust_remote_code, reveal_token(self._model_kwargs), self._for_images
            ),
            self._for_images,
        )
        held = registry.attachment(model)
        held.private, held.hub = True, loading.hub_access(reveal_token(self._model_kwargs))
        return model

    def _shared(self, make: Callable[[], Any], *settings: object) -> Any:
        """What `make` gave another object that names the same model with the same `settings`, if it still lives."""
        loads = (self._dtype, self._trust_remote_code, sorted(self._model_kwargs.items()))
        key = repr((_place(self._model), loads, settings))
        with _loading:
            if (made := _loaded.get(key)) is None:
                made = _loaded[key] = make()
            return made


def _place(name: str) -> object:
    """A folder that has been saved to since holds another model. So does an adapter's, if its base has been."""
    if not os.path.isdir(name):
        return name
    return [_saved_at(Path(each)) if os.path.isdir(each) else each for each in (name, loading.base_of(name)) if each]


def _saved_at(folder: Path) -> object:
    return folder.resolve(), sorted(file.stat().st_mtime_ns for file in folder.iterdir())


def usage(output: RequestOutput, so_far: int | None = None) -> dict[str, int]:
    """Token counts in OpenAI's words. A delta holds only its new tokens, so a stream gives its total `so_far`."""
    prompt = len(output.prompt_token_ids)
    completion = sum(len(answer.token_ids) for answer in output.outputs) if so_far is None else so_far
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "cached_tokens": output.num_cached_tokens,
    }
