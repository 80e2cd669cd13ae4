"""The `backend` argument of `generate`."""

import functools
import inspect
import re
import warnings
from typing import Any

from transformers import GenerationMixin

from pagedllm.backend.facade import generate_paged
from pagedllm.checks import require
from pagedllm.engine import registry
from pagedllm.errors import TooLargeError, UnsupportedError


def install() -> None:
    stock = GenerationMixin.generate
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        backend = _default_backend(self, config) if backend is None else backend
        require(backend in ("paged", "auto", "transformers"), "backend", '"paged", "auto" or "transformers"', backend)
        if backend != "transformers":
            arguments = signature.bind(self, *args, **kwargs).arguments
            del arguments["self"]
            try:
                return generate_paged(stock, self, {**arguments.pop("kwargs", {}), **arguments})
            except UnsupportedError as error:
                if backend == "paged":
                    advice = 'Use backend="auto" to run such calls on stock transformers.'
                    raise UnsupportedError(f"{error} {advice}") from error.__cause__
                _warn_once(self, str(error))
            except TooLargeError as error:
                if backend == "paged":
                    raise
                _warn_once(self, str(error))
        return stock(self, *args, **kwargs)

    GenerationMixin.generate = generate


def _default_backend(model: Any, config: Any) -> Any:
    for source in (config, getattr(model, "generation_config", None)):
        if (backend := getattr(source, "backend", None)) is not None:
            return backend
    held = registry.find(model)
    return "auto" if held is not None and held.enabled else "transformers"


def _warn_once(model: Any, message: str) -> None:
    warned = registry.attachment(model).warned
    cause = re.sub(r"\d[\d,]*", "", message)  # two prompts that are too long are one cause
    if cause not in warned:
        warned.add(cause)
        warnings.warn(f"{message} Such calls run on stock transformers.", stacklevel=3)
