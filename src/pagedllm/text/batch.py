"""The prompts of one call of `LLM`, from their settings to their results in order."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from pagedllm.checks import require
from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.limits import check_queue
from pagedllm.engine.requests.request import Request, Update
from pagedllm.engine.requests.spec import AdapterChoice
from pagedllm.errors import InvalidRequestError, PagedLLMError, UnsupportedError
from pagedllm.lora_request import LoRARequest
from pagedllm.models.adapters.selection import Active
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import BeamSearchParams, SamplingParams
from pagedllm.text.beams import Search
from pagedllm.text.encoder import Encoder, Overrides
from pagedllm.text.job import Job, Setting
from pagedllm.text.scoring import Continuation, ScoringJob

Loras = LoRARequest | Sequence[LoRARequest | None] | None
ProgressBar = bool | Callable[..., Any]  # whether to show a bar, or what makes one

_PROGRESS_AFTER_SECONDS = 1.0
_PART_BYTES = 2**30  # of images' embeddings, which wait in host memory


class Batch:
    def __init__(
        self,
        prompts: Sequence[Any],
        params: SamplingParams | Sequence[SamplingParams],
        loras: Loras,
        active: Active,
        draw_seed: Callable[[], int],
        *,
        return_exceptions: bool = False,
        overrides: Overrides | None = None,
        continuations: Sequence[Continuation] | None = None,
        beams: BeamSearchParams | None = None,
    ) -> None:
        """Quick, and for the caller's own thread: it copies the settings and draws the seed.

        Prompts without one of `loras` run with the `active` adapters. With `continuations`, those are scored and
        nothing is generated. With `beams`, each prompt's job is a search, which its caller takes from step to step.
        """
        each = _for_each(len(prompts), "sampling_params", params, SamplingParams, "SamplingParams")
        self._loras = _for_each(len(prompts), "lora_request", loras, LoRARequest | None, "a LoRARequest or None")
        self.active, self.overrides = active, overrides or Overrides()
        self._refused: dict[LoRARequest | None, PagedLLMError] = {}
        copies = {id(p): p.clone() for p in {id(p): p for p in each}.values()}
        self._params = [copies[id(p)] for p in each]
        check_queue(sum(p.n for p in self._params))
        self._seed = draw_seed() if any(p.temperature and p.seed is None for p in copies.values()) else 0
        self._prompts, self._continuations, self._beams = prompts, continuations, beams
        self._return_exceptions = return_exceptions
        self._jobs: list[Job | ScoringJob | Search | PagedLLMError] = []
        self._abandoned = False
        self.requests: list[Request] = []  # of the part that is prepared
        self.results: list[Any] = []
        self.is_done = False

    def abandon(self) -> None:
        """From any thread: stop `prepare` early. The batch must not be run then."""
        self._abandoned = True

    def load_adapters(self, engine_for: Callable[[Sequence[LoRARequest]], Engine]) -> Engine:
        """The engine that has the batch's adapters."""
        loras = [lora for lora in dict.fromkeys(self._loras) if lora is not None]
        try:
            return engine_for(loras)
        except (InvalidRequestError, UnsupportedError):
            if not (loras and self._return_exceptions):
                raise
        for lora in loras:  # one that cannot be loaded fails only its own prompts
            self._try_adapter(lora, lambda lora: engine_for([lora]))
        return engine_for([lora for lora in loras if lora not in self._refused])

    def prepare(self, shared: Setting, encoder: Encoder, choose: Callable[[LoRARequest | None], AdapterChoice]) -> None:
        """Encode and check the next part, before any of it runs. Only images make a batch more than one part."""
        first, held = len(self.results), 0
        settings = {
            lora: self._try_adapter(lora, lambda lora: replace(shared, adapter=choose(lora), lora=lora))
            for lora in dict.fromkeys(self._loras[first:])
            if lora not in self._refused
        }
        for index in range(first, len(self._prompts)):
            if self._abandoned or held >= _PART_BYTES:
                return
            if (lora := self._loras[index]) in self._refused:
                self._jobs.append(self._refused[lora])
                continue
            try:
                job, size = self._job(index, settings[lora], encoder)
            except (InvalidRequestError, UnsupportedError) as error:
                if not self._return_exceptions:
                    raise
                self._jobs.append(_emptied(error))
            else:
                self._jobs.append(job)
                self.requests += job.requests
                held += size

    @property
    def searches(self) -> list[Search]:
        """Those of the part that is prepared."""
        return [job for job in self._jobs if isinstance(job, Search)]

    def progress(self, wanted: ProgressBar) -> Any:
        total = sum(params.n for params in self._params)
        title = "Generating" if self._continuations is None else "Scoring"
        if callable(wanted):
            return wanted(total=total, desc=title, unit="answer")
        return tqdm(
            total=total, desc=title, unit="answer", delay=_PROGRESS_AFTER_SECONDS, disable=not wanted or total < 2
        )

    def note(self, update: Update, progress: Any) -> None:
        if update.request.error is not None and not self._return_exceptions:
            raise update.request.error
        progress.update()

    def delta(self, update: Update) -> RequestOutput:
        """For a batch of one prompt that streams."""
        (job,) = self._jobs
        assert isinstance(job, Job)
        return job.delta(update)

    def collect(self, progress: Any) -> None:
        """Add the results of the part that has run, and let go of its requests."""
        for job in self._jobs:
            if isinstance(job, PagedLLMError):
                progress.update(self._params[len(self.results)].n)
                self.results.append(job)
            else:
                self.results.append(next((r.error for r in job.requests if r.error), None) or job.output())
        self._jobs, self.requests = [], []
        self.is_done = len(self.results) == len(self._prompts)

    def _job(self, index: int, setting: Setting, encoder: Encoder) -> tuple[Job | ScoringJob | Search, int]:
        """With the bytes that its images take until it has run."""
        name, prompt, params = f"prompt {index}", self._prompts[index], self._params[index]
        if isinstance(prompt, Mapping) and "cache_salt" in prompt:  # where vLLM takes it
            prompt = dict(prompt)
            params = _with_salt(name, params, prompt.pop("cache_salt"))
        encoded = encoder.encode(name, prompt, setting.salt_of(params))
        size = sum(column.nbytes for column in encoded.columns.inputs.values())
        if self._beams is not None:
            return Search(setting, name, encoded, params, self._beams), size
        if self._continuations is None:
            return Job(setting, name, encoded, params, self._seed + index), size
        return ScoringJob(setting, name, encoded, params, self._continuations[index]), size

    def _try_adapter(self, lora: LoRARequest | None, use: Callable[[Any], Any]) -> Any:
        try:
            return use(lora)
        except (InvalidRequestError, UnsupportedError) as error:
            if not self._return_exceptions:
                raise
            self._refused[lora] = error


def _emptied(error: PagedLLMError) -> PagedLLMError:
    """Its traceback would keep the prompt's pixels alive."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__
    return error


def _for_each(prompts: int, name: str, given: Any, allowed: Any, described: str) -> list[Any]:
    each = list(given) if isinstance(given, list | tuple) else [given] * prompts
    for kind in set(map(type, each)):  # not the value, which may hold a secret
        require(issubclass(kind, allowed), name, described, kind)
    if len(each) != prompts:
        raise InvalidRequestError(f"There are {prompts} prompts but {len(each)} {name}. Give one, or one each.")
    return each


def _with_salt(name: str, params: SamplingParams, salt: str | None) -> SamplingParams:
    if salt is not None and params.cache_salt not in (None, salt):
        raise InvalidRequestError(f"{name} and its sampling_params have different values of cache_salt. Give one.")
    return params if salt is None else replace(params, cache_salt=salt)
