"""The `backend` argument of `generate`."""

import functools
import inspect
from typing import Any

from transformers import GenerationMixin

from pagedllm.backend import adapters, choice, facade, pipelines
from pagedllm.backend.free_running import FreeRun
from pagedllm.checks import require_salt
from pagedllm.errors import LimitError, UnsupportedError
from pagedllm.models.watching import peft_hooks
from pagedllm.runner.capture_lock import without_recording


def install() -> None:
    stock = GenerationMixin.generate
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def generate(
        self: Any, *args: Any, backend: str | None = None, cache_salt: str | None = None, **kwargs: Any
    ) -> Any:
        if getattr(self, "peft_config", None):
            return peft_hooks.removing_on_error(self, lambda: dispatch(self, args, backend, cache_salt, kwargs))
        return dispatch(self, args, backend, cache_salt, kwargs)

    def dispatch(
        self: Any, args: tuple[Any, ...], backend: str | None, cache_salt: str | None, kwargs: dict[str, Any]
    ) -> Any:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        for source in (config, getattr(self, "generation_config", None)):
            cache_salt = getattr(source, "cache_salt", None) if cache_salt is None else cache_salt
        require_salt(cache_salt)
        ticket = pipelines.take_ticket()
        if ticket is not None and ticket.run is not None:
            return choice.note_ended(self, ticket.run.result())

        backend = choice.choose(self, backend, config)
        if backend != "transformers":
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            given = {**given.pop("kwargs", {}), **given}
            try:
                started = adapters.during(
                    self, given, lambda: facade.start(stock, self, given, cache_salt, submit_only=ticket is not None)
                )
            except facade.StartedError as late:
                raise late.args[0] from None
            except (UnsupportedError, LimitError) as error:
                if ticket is not None or (backend == "paged" and isinstance(error, LimitError)):
                    raise
                if backend == "paged":
                    advice = 'Use backend="auto" to run such calls on stock transformers.'
                    raise UnsupportedError(f"{error} {advice}") from error.__cause__
                choice.note_fallback(self, str(error))
            else:
                choice.note_paged()
                if ticket is not None:
                    ticket.redeem_later(started)
                return choice.note_ended(self, started.result() if isinstance(started, FreeRun) else started)
        if ticket is not None:
            raise facade.NeedsLockstepError
        return without_recording(lambda: stock(self, *args, **kwargs))

    GenerationMixin.generate = generate
    pipelines.install(generate)
