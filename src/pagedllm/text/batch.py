"""The prompts of one call of `LLM`, from their settings to their results in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from pagedllm.checks import require
from pagedllm.engine import call
from pagedllm.engine.limits import check_queue
from pagedllm.engine.request import Request, Update
from pagedllm.errors import InvalidRequestError, PagedLLMError
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.job import Job, Setting
from pagedllm.text.prompts import encode_prompt
from pagedllm.text.scoring import Continuation, ScoringJob

_PROGRESS_AFTER_SECONDS = 1.0


class Batch:
    def __init__(
        self,
        prompts: Sequence[Any],
        params: SamplingParams | Sequence[SamplingParams],
        return_exceptions: bool,
        continuations: Sequence[Continuation] | None = None,
    ) -> None:
        """Quick, and for the caller's own thread: it copies the settings and draws the seed.

        With `continuations`, those are scored and nothing is generated.
        """
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        for kind in set(map(type, each)):  # not the value, which may hold a secret
            require(issubclass(kind, SamplingParams), "sampling_params", "SamplingParams", kind)
        if len(each) != len(prompts):
            raise InvalidRequestError(
                f"There are {len(prompts)} prompts but {len(each)} sampling_params. Give one, or one each."
            )
        copies = {id(p): replace(p) for p in {id(p): p for p in each}.values()}  # which checks them again
        self._params = [copies[id(p)] for p in each]
        check_queue(sum(p.n for p in self._params))
        self._seed = call.draw_seed() if any(p.temperature and p.seed is None for p in copies.values()) else 0
        self._prompts, self._continuations = prompts, continuations
        self._return_exceptions = return_exceptions
        self._jobs: list[Job | ScoringJob | PagedLLMError] = []
        self._abandoned = False
        self.requests: list[Request] = []

    def abandon(self) -> None:
        """From any thread: stop `prepare` early. The batch must not be run then."""
        self._abandoned = True

    def prepare(self, setting: Setting) -> None:
        """Encode and check every prompt, before any of them runs."""
        for index, (prompt, params) in enumerate(zip(self._prompts, self._params, strict=True)):
            if self._abandoned:
                return
            name = f"prompt {index}"
            try:
                if isinstance(prompt, Mapping) and "cache_salt" in prompt:  # where vLLM takes it
                    prompt = dict(prompt)
                    params = _with_salt(name, params, prompt.pop("cache_salt"))
                encoded = encode_prompt(setting.tokenizer, name, prompt, setting.limits.check_text)
                job = (
                    Job(setting, name, encoded, params, self._seed + index)
                    if self._continuations is None
                    else ScoringJob(setting, name, encoded, params, self._continuations[index])
                )
            except InvalidRequestError as error:
                if not self._return_exceptions:
                    raise
                self._jobs.append(error)
            else:
                self._jobs.append(job)
                self.requests += job.requests

    def progress(self, wanted: bool) -> Any:
        hidden = not wanted or len(self.requests) < 2
        title = "Generating" if self._continuations is None else "Scoring"
        return tqdm(total=len(self.requests), desc=title, unit="answer", delay=_PROGRESS_AFTER_SECONDS, disable=hidden)

    def note(self, update: Update, progress: Any) -> None:
        if update.request.error is not None and not self._return_exceptions:
            raise update.request.error
        progress.update()

    def delta(self, update: Update) -> RequestOutput:
        """For a batch of one prompt that streams."""
        (job,) = self._jobs
        assert isinstance(job, Job)
        return job.delta(update)

    def results(self) -> list[Any]:
        return [
            job
            if isinstance(job, PagedLLMError)
            else next((r.error for r in job.requests if r.error), None) or job.output()
            for job in self._jobs
        ]


def _with_salt(name: str, params: SamplingParams, salt: str | None) -> SamplingParams:
    if salt is not None and params.cache_salt not in (None, salt):
        raise InvalidRequestError(f"{name} and its sampling_params have different values of cache_salt. Give one.")
    return params if salt is None else replace(params, cache_salt=salt)
