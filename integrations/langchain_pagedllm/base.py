"""What `PagedLLM` and `ChatPagedLLM` share: their arguments, their model, and how a batch runs."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self, TypeVar

from langchain_core.caches import BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseLanguageModel, LangSmithParams
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import get_config_list
from pydantic import Field, SecretStr

from langchain_pagedllm import arguments, together
from langchain_pagedllm.cache import KeyedCache
from pagedllm import InvalidRequestError, LoRARequest, SamplingParams, Stats, UnsupportedError
from pagedllm.frameworks import (
    DECODING_NAMES,
    PIPELINE_NAMES,
    Ask,
    LazyModel,
    Patience,
    PipelineCall,
    check_decoding,
    hide_salt,
)

Output = TypeVar("Output", AIMessage, str)
Layers = list[dict[str, Any]]
Configs = RunnableConfig | list[RunnableConfig] | None

# `generate` takes these beside the settings.
_OF_THE_RUN = {"tags", "metadata", "run_name", "run_id", "timeout", "max_retries"}
_CHAT_FIELDS = ("enable_thinking", "trust_control_tokens")
_DECODING_FIELDS = (
    *("max_tokens", "temperature", "do_sample", "top_p", "top_k", "min_p", "seed", "stop", "n"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs", "top_logprobs", "cache_salt"),
)


class PagedModel(BaseLanguageModel[Output]):
    """A decoding setting that is left as `None` comes from the model's `generation_config`."""

    model: Any = Field(default=None, repr=False)
    """A hub id, a folder, a loaded model, a `pagedllm.LLM` or a text-generation pipeline."""
    tokenizer: Any = Field(default=None, repr=False)
    dtype: Any = "auto"
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] = Field(default_factory=dict, repr=False)
    """More arguments for `from_pretrained`. `token` and `revision` may also be given by name."""
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The engine's options, which may also be given by name."""

    lora_request: LoRARequest | None = None
    """The adapter to run with, unless a call names another."""

    max_tokens: int | None = None
    temperature: float | None = None
    do_sample: bool | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    cache_salt: SecretStr | None = Field(default=None, repr=False)
    """A tenant's secret. Only calls with the same one share cached prefixes, or answers in LangChain's cache."""
    pipeline_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More decoding settings, beneath those above."""

    enable_thinking: bool | None = None
    """Whether the model reasons before it answers, where its template has the choice."""
    trust_control_tokens: bool | None = None
    """Whether a control token that is spelled in a message counts as one. By default it stays plain text."""

    timeout: float | None = None
    """Seconds after which a request is cancelled. In a stream, it is the longest wait for a token."""
    max_retries: int | None = None
    """How often a request is tried again after a timeout or an `EngineError`. By default, never."""
    show_progress: bool | None = None
    """Whether a batch that takes over a second shows a progress bar."""

    as_pipeline: bool = Field(default=False, repr=False)
    """Not for callers: `from_model_id` sets it."""
    held_model: Any = Field(default=None, exclude=True, repr=False)
    """Not for callers. It is a field because `configurable_fields` builds a new object from them for each call."""

    def __init__(self, model: Any = None, **kwargs: Any) -> None:
        model_id = kwargs.pop("model_id", None)
        if model is None and kwargs.get("pipeline") is None and kwargs.get("llm") is None:
            model = model_id
        super().__init__(
            **arguments.to_fields(type(self).__name__, type(self).model_fields, {"model": model, **kwargs})
        )
        name = self.model_name  # which checks the loading arguments
        for layer in arguments.for_core(self._layers(), self._model().is_pipeline):
            check_decoding(layer)
        self._patience({})
        if model_id is not None and str(model_id) != name and kwargs.get("pipeline") is None:  # there it is a label
            raise InvalidRequestError(f"model_id is {model_id!r}, but the model that is given is {name!r}.")

    @classmethod
    def from_model_id(cls, model_id: str, task: str | None = None, backend: str | None = None, **kwargs: Any) -> Self:
        """As the Hugging Face classes' method does, it decodes with the defaults of a transformers pipeline."""
        return cls(model_id, task=task, backend=backend, as_pipeline=True, **kwargs)

    @property
    def model_name(self) -> str:
        return self._model().name

    @property
    def model_id(self) -> str:
        return self.model_name

    @property
    def pipeline(self) -> Any:
        """That of a migration, and otherwise `None`."""
        return self._model().pipeline() if self._model().is_pipeline else None

    @property
    def context_window(self) -> int:
        """The most tokens that a prompt and its answer may have together. It loads the model."""
        return self._model().context_window

    def stats(self) -> Stats:
        """The state and counters of the model's engine. All are zero until a named model has loaded."""
        return self._model().stats()

    def close(self) -> None:
        """Fail this object's calls in progress and free its memory. A later call loads the model again."""
        self._model().close()

    def get_token_ids(self, text: str) -> list[int]:
        return (self.custom_get_token_ids or self._model().encode)(text)

    def bind(self, **kwargs: Any) -> Any:
        return super().bind(**hide_salt(kwargs))

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        shown = ({name: layer[name] for name in layer if name != "cache_salt"} for layer in self._layers())
        return {"model_name": self.model_name, "decoding": [layer for layer in shown if layer], **self._chat_fields({})}

    def _loading(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "dtype": self.dtype,
            "trust_remote_code": self.trust_remote_code,
            "model_kwargs": dict(self.model_kwargs),
            "options": dict(self.engine_kwargs),
            "pipeline_kwargs": arguments.for_pipeline([self.pipeline_kwargs]) if self.as_pipeline else None,
        }

    def _model(self) -> LazyModel:
        loading = self._loading()
        if self.held_model is None or self.held_model[0] != loading:  # a field may have been set since
            self.held_model = (loading, LazyModel(**loading))
        return self.held_model[1]

    def _layers(self, **call: Any) -> Layers:
        """The decoding settings, weakest first, in pairs: a `pipeline_kwargs`, and those given by name beside it."""
        own: dict[str, Any] = {name: getattr(self, name) for name in _DECODING_FIELDS}
        nested: Mapping[str, Any] = call.pop("pipeline_kwargs", None) or {}
        layers = [*arguments.over(self.pipeline_kwargs, own), *arguments.over(nested, call)]
        if nested and self._model().is_pipeline:  # to a pipeline, `None` takes a setting back
            for name in nested.keys() & PIPELINE_NAMES & DECODING_NAMES:
                if nested[name] is None:
                    layers[0][name] = layers[2][name] = None
        return layers

    def _chat_fields(self, call: dict[str, Any]) -> dict[str, Any]:
        """Those of `Chat`'s fields that this object or the call sets. They are taken out of `call`."""
        layers = ({name: getattr(self, name) for name in _CHAT_FIELDS}, {n: call.pop(n, None) for n in _CHAT_FIELDS})
        return {name: value for layer in layers for name, value in layer.items() if value is not None}

    def _lora(self, call: dict[str, Any]) -> LoRARequest | None:
        """The call's adapter, which is taken out of `call`, or else this object's."""
        lora = call.pop("lora_request", None)
        if not isinstance(lora, LoRARequest | None):
            raise InvalidRequestError(f"lora_request must be a LoRARequest, but is a {type(lora).__name__}.")
        return lora or self.lora_request

    def _setting(self, name: str) -> Any:
        return getattr(self, name)

    def _patience(self, call: dict[str, Any]) -> Patience:
        """The call's `timeout` and `max_retries`, which are taken out of `call`, or else this object's."""
        given = {name: call.pop(name, None) for name in ("timeout", "max_retries")}
        return Patience(**{name: self._setting(name) if value is None else value for name, value in given.items()})

    def _pipeline_call(self, layers: Layers) -> PipelineCall | None:
        return self._model().pipeline_call(arguments.for_pipeline(layers)) if self._model().is_pipeline else None

    def _params(self, layers: Layers, call: PipelineCall | None) -> SamplingParams:
        settings = arguments.for_core(layers, call is not None)
        # Among a pipeline's arguments, a temperature does not turn sampling on.
        if call is not None and not any(layer.keys() & {"temperature", "do_sample"} for layer in layers[1::2]):
            settings.append({"do_sample": call.settings["do_sample"]})
        return self._model().params(*settings, call=call)

    def _runner(self) -> together.Runner:
        return together.Runner(self._model(), bool(self._setting("show_progress")))

    def _traced(self, model_type: Any, **call: Any) -> LangSmithParams:
        traced: Any = {"ls_provider": "pagedllm", "ls_model_type": model_type}
        traced["ls_model_name"] = call.get("model", self.model_name)
        for name in ("temperature", "max_tokens", "stop"):
            value = getattr(self, name) if call.get(name) is None else call[name]
            if value is not None:
                traced[f"ls_{name}"] = [value] if isinstance(value, str) else value
        return traced

    def _keyed_cache(self, call: Mapping[str, Any]) -> KeyedCache | None:
        """A safe view of the cache in use, unless there is none or this object already has one."""
        cache = self.cache if isinstance(self.cache, BaseCache) or self.cache is False else get_llm_cache()
        if not isinstance(cache, BaseCache) or isinstance(cache, KeyedCache):
            return None
        call = {name: value for name, value in call.items() if name not in _OF_THE_RUN and value is not None}
        lora = self._lora(call)
        # Each layer in its place, since a setting can mean one thing in pipeline_kwargs and another beside it.
        layers = [sorted(hide_salt(layer).items()) for layer in self._layers()]
        settings = {"call": sorted(hide_salt(call).items()), "own": self._identifying_params, "layers": layers}
        return KeyedCache(cache, self._model(), settings, lora)

    def _keyed(self, call: Mapping[str, Any]) -> Self:
        """This object, or where a cache is in use a copy that keys it safely for one call."""
        if (cache := self._keyed_cache(call)) is None:
            return self
        cache.identify()
        return self.model_copy(update={"cache": cache})

    async def _akeyed(self, call: Mapping[str, Any]) -> Self:
        if (cache := self._keyed_cache(call)) is None:
            return self
        await cache.aidentify()
        return self.model_copy(update={"cache": cache})

    def _is_paced(self, config: RunnableConfig) -> bool:
        """Whether the caller has asked that a batch's inputs not all run at once."""
        return config.get("max_concurrency") is not None

    def _batch(self, inputs: list[Any], config: Configs, return_exceptions: bool, call: dict[str, Any]) -> list[Any]:
        configs = get_config_list(config, len(inputs))
        if len(inputs) < 2 or self._is_paced(configs[0]):
            return Runnable.batch(self, inputs, configs, return_exceptions=return_exceptions, **call)
        invoke = self._keyed(call).invoke
        calls = [partial(invoke, *each, **call) for each in zip(inputs, configs, strict=True)]
        return together.run(self._runner(), calls, return_exceptions)

    async def _abatch(
        self, inputs: list[Any], config: Configs, return_exceptions: bool, call: dict[str, Any]
    ) -> list[Any]:
        configs = get_config_list(config, len(inputs))
        if len(inputs) < 2 or self._is_paced(configs[0]):
            return await Runnable.abatch(self, inputs, configs, return_exceptions=return_exceptions, **call)
        ainvoke = (await self._akeyed(call)).ainvoke
        calls = [partial(ainvoke, *each, **call) for each in zip(inputs, configs, strict=True)]
        return await together.arun(self._runner(), calls, return_exceptions)


def for_stream(request: Ask) -> Ask:
    if request.params.n != 1:
        raise UnsupportedError(f"A stream holds one answer, but n is {request.params.n}. Use generate.")
    return request
