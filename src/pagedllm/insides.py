"""What the frameworks' classes, the server and the command line need of an `LLM`, beyond its public methods."""

from contextlib import AbstractContextManager
from typing import Any

from pagedllm.engine import adapters
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle.option_layers import calling_as
from pagedllm.engine.requests.limits import Limits
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.text.images.vision import Vision


def loaded_model(llm: LLM) -> Any:
    return llm._calls.model()


def is_open(llm: LLM) -> bool:
    return llm._calls.is_open


def engine_of(llm: LLM) -> Engine:
    return llm._calls.engine()


def limits_of(llm: LLM) -> Limits:
    return llm._calls.limits(engine_of(llm))


def with_options_of(llm: LLM) -> AbstractContextManager[None]:
    """For calls on its model that do not go through it."""
    return calling_as(llm._calls)


def adapter_key(llm: LLM, lora: LoRARequest | None) -> bytes:
    """What tells the adapter that a call would run with from any other."""
    engine = llm._calls.engine(None, [lora] if lora else [])
    return adapters.choose(loaded_model(llm), engine, lora).key


def new_vision(llm: LLM) -> Vision:
    """What reads the images of one call."""
    return Vision(llm._calls.preprocessors, llm._calls.images)
