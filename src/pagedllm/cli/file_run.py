"""`pagedllm generate --input`."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import typer
from tqdm import tqdm

from pagedllm.cli import answering, batch_lines, result_file
from pagedllm.cli.entries import Entry
from pagedllm.cli.fingerprint import digest
from pagedllm.cli.prompt_file import Line, PromptFile
from pagedllm.cli.replies import as_fields, ends_in_reasoning
from pagedllm.cli.reporting import printable
from pagedllm.cli.settings import Settings
from pagedllm.errors import EngineError, InvalidRequestError, PagedLLMError, UnsupportedError, without_index
from pagedllm.llm import LLM
from pagedllm.models.loading import base_of, load_model
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.prompts import Prompt

_LIKE_SETTINGS = {
    *("system", "system_prompt", "image", "images", "multi_modal_data", "sampling_params"),
    *("enable_thinking", "reasoning_effort", "body", *batch_lines.SETTINGS),
}
_REDRAW_SECONDS, _LOG_SECONDS = 0.2, 30.0


class _Ended(NamedTuple):
    line: Line
    entry: Entry
    outcome: RequestOutput | Exception


def answer_file(prompts: PromptFile, output: Path | None, settings: Settings) -> None:
    again = "" if output is None else "Run the same command again"
    try:
        failed = _FileRun(prompts, settings).run(output)
    except KeyboardInterrupt:
        _say(f"Interrupted. {again} to resume." if again else "Interrupted. A run with --output can be resumed.")
        raise typer.Exit(130) from None
    if failed:
        _say(f"{failed:,} of {prompts.count:,} prompts failed.{again and f' {again} to retry only those.'}")
        raise typer.Exit(1)


class _FileRun:
    def __init__(self, prompts: PromptFile, settings: Settings) -> None:
        self._prompts, self._settings = prompts, settings
        self._digest = settings.digest()
        self._tokenizer: str | None = None
        self._failed = self._unanswered = self._faults_in_a_row = 0
        self._unheeded = set(_LIKE_SETTINGS)
        self._models = {settings.model}  # that batch lines have named
        self._in_flight = max(answering.IN_FLIGHT, 2 * settings.options.get("max_num_seqs", 0))

    def run(self, output: Path | None) -> int:
        """Returns how many lines failed."""
        prompts = self._prompts
        with ExitStack() as closing:
            if output is None:
                done, sink = result_file.LineSet(), sys.stdout.buffer
            else:
                results = result_file.ResultFile(output, prompts, closing)
                first = self._settings.first_digest()
                done = results.done((self._digest, first), lambda line: self._source(line, prompts.entry(line)))
                # The first release gave an adapter its base's tokenizer, and a file must go on as it began.
                if first in results.settings and (base := base_of(self._settings.model)):
                    self._digest, self._tokenizer = first, base
                sink = results.for_appending()
            if done.count:
                _say(f"{output} already answers {done.count:,} of the {prompts.count:,} prompts.")
            if done.count < prompts.count:
                llm = closing.enter_context(self._load())
                pause = _REDRAW_SECONDS if sys.stderr.isatty() else _LOG_SECONDS
                progress = tqdm(total=prompts.count, initial=done.count, unit="prompt", mininterval=pause, miniters=0)
                known = prompts.counted_lines()
                with progress:
                    asyncio.run(self._pump(llm, (line for line in known if line.number not in done), sink, progress))
        note_unanswered(self._unanswered)
        if prompts.has_changed:
            raise InvalidRequestError(
                f"{prompts.name} was changed during the run, so some prompts may have no result. Run the command again."
            )
        return self._failed

    def _load(self) -> LLM:
        settings, prompts = self._settings, self._prompts
        seeded, images = settings.params.seed is not None, False
        for entry in map(prompts.entry, prompts.lines()):
            seeded |= "seed" in (entry.body or ())
            images |= entry.has_images
        model = settings.model
        if not settings.is_split:
            model = load_model(model, settings.dtype, settings.trust_remote_code, for_images=images)
        start = partial(LLM, model, self._tokenizer, **settings.for_llm)
        if seeded and "batch_invariant" not in settings.options:
            # A resumed run makes other batches, whose rounding could change a token.
            try:
                return start(batch_invariant=True)
            except UnsupportedError:
                _say("This model has no batch-invariant mode, so rounding may change an answer in spite of its seed.")
        return start()

    async def _pump(self, llm: LLM, lines: Iterator[Line], sink: BinaryIO, progress: tqdm) -> None:
        async with aclosing(answering.as_they_end(lines, partial(self._answer, llm), self._in_flight)) as news:
            async for ended in news:
                for each in sorted(ended, key=lambda each: each.line.number):
                    sink.write(self._record(each))
                    self._note(each)
                sink.flush()
                if self._faults_in_a_row > 2 * self._in_flight:  # one failed step takes all that are in flight
                    raise EngineError("The engine keeps failing, so the run ends here. With --output, it can resume.")
                stats = llm.stats()
                pool = f"{stats.pages_in_use:,}/{stats.pages_total:,} pages"
                progress.set_postfix_str(f"{stats.tokens_per_second:,.0f} tokens/s, pool {pool}", refresh=False)
                progress.update(len(ended))

    async def _answer(self, llm: LLM, line: Line) -> _Ended:
        entry = self._prompts.entry(line)
        if entry.problem is not None:
            return _Ended(line, entry, InvalidRequestError(entry.problem))
        try:
            params = self._params(line, entry)
            (output,) = await llm.agenerate([self._prompt(llm, entry)], params, use_tqdm=False)
        except Exception as error:  # a chat template can raise anything, and the other lines must not pay for it
            return _Ended(line, entry, error)
        return _Ended(line, entry, output)

    def _params(self, line: Line, entry: Entry) -> SamplingParams:
        if entry.body is None:
            return replace(self._settings.params, seed=self._seed(line))
        flags = self._settings.sampling | {"seed": self._seed(line)}
        return batch_lines.params_of(entry.body, entry.kind == "messages", flags)

    def _prompt(self, llm: LLM, entry: Entry) -> Prompt:
        templated = llm.get_tokenizer().chat_template is not None
        if entry.kind == "messages":
            if not templated:
                raise InvalidRequestError('The model has no chat template for "messages". Give a "prompt".')
            return batch_lines.chat_of(entry.body or {}, self._settings.chat(entry.prompt))
        # OpenAI's completions continue the text.
        if entry.kind == "prompt" and templated and not self._settings.raw and entry.body is None:
            return self._settings.chat([{"role": "user", "content": entry.prompt}])
        return {entry.kind: entry.prompt}

    def _seed(self, line: Line) -> int | None:
        """Its own, so that a repeated prompt gives another sample; and far from those of the next --seed."""
        seed = self._settings.params.seed
        return None if seed is None else seed + (line.place << 32)

    def _source(self, line: Line, entry: Entry) -> str:
        # To a batch line, a flag that is given at its default differs from one that is left out.
        asked = [] if entry.body is None else [entry.body, self._settings.sampling]
        return digest([line.number, self._seed(line), entry.kind, entry.prompt, entry.fields, *asked])

    def _record(self, ended: _Ended) -> bytes:
        line, entry, outcome = ended
        result = {"error": _cause(outcome)} if isinstance(outcome, Exception) else as_fields(outcome)
        return result_file.encode(self._digest, self._source(line, entry), line.number, entry.fields, result)

    def _note(self, ended: _Ended) -> None:
        line, entry, outcome = ended
        for name in sorted(entry.fields.keys() & self._unheeded):
            self._unheeded.remove(name)
            _say(f'The field "{name}" is only copied to the result. It does not change the answer.')
        if (model := str((entry.body or {}).get("model", self._settings.model))) not in self._models:
            self._models.add(model)
            _say(f'Lines that name the model "{model}" are answered by {self._settings.model}, as --model decides.')
        if isinstance(outcome, Exception):
            self._failed += 1
            self._faults_in_a_row += isinstance(outcome, EngineError)
            _say(f"line {line.number}: {_cause(outcome)}")
        else:
            self._faults_in_a_row = 0
            self._unanswered += ends_in_reasoning(outcome)


def note_unanswered(count: int) -> None:
    if count:
        _say(f"{count:,} of the replies were cut while still reasoning. Raise --max-tokens, or pass --no-thinking.")


def _cause(error: Exception) -> str:
    if not isinstance(error, PagedLLMError):
        return f"{type(error).__name__}: {error}"
    return without_index(error)


def _say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)
