"""One prompt of `LLM`: its `n` requests, and the outputs made from them."""

import functools
import itertools
from array import array
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pagedllm.engine.call import salted
from pagedllm.engine.requests.limits import Limits
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Request, Update
from pagedllm.engine.requests.spec import AdapterChoice, Constraint, Source, Spec, Wants
from pagedllm.lora_request import LoRARequest
from pagedllm.outputs import CompletionOutput, Logprob, RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.step import TokenLogprobs
from pagedllm.text.forms.form import Form, form_of
from pagedllm.text.grammars.constraints import Replies
from pagedllm.text.grammars.grammar import Grammars, reading, structure_grammar
from pagedllm.text.grammars.tool_grammar import call_grammar
from pagedllm.text.prompts import Encoded, require_tokenizer
from pagedllm.text.replies.answer import AnswerText, NewReader
from pagedllm.text.replies.detokenizer import Detokenizer, Spellings, Style, Thought
from pagedllm.text.replies.reply import Reader
from pagedllm.text.replies.template_reply import TemplateReader
from pagedllm.text.requests import alternatives, check_settings, make_spec
from pagedllm.text.settings import StockParams, tokens_before_stops

_HEADER_TOKENS = 32  # enough of a prompt's end to show how it begins the reply
_FINISH_REASONS = {Status.STOPPED: "stop", Status.COMPLETE: "length"}
_NO_TOKENS: frozenset[int] = frozenset()
_numbers = itertools.count()
_wants = functools.lru_cache(Wants)


@dataclass(frozen=True)
class Setting:
    """What the jobs of one call share, if they have the same adapter."""

    tokenizer: Any
    limits: Limits
    end_tokens: frozenset[int]
    salt: bytes
    streams: bool
    grammars: Grammars
    adapter: AdapterChoice = field(default_factory=AdapterChoice)
    lora: LoRARequest | None = None

    @functools.cached_property
    def form(self) -> Form:
        return form_of(self.tokenizer)

    @functools.cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    @functools.cached_property
    def added(self) -> Mapping[int, str]:
        return {token: text for text, token in self.form.added.items()}

    def describe(self, found: TokenLogprobs, with_text: bool = True) -> dict[int, Logprob]:
        spelled = with_text and self.tokenizer is not None
        return {
            token: Logprob(logprob, rank, self.spellings.of(token) if spelled else None)
            for token, (logprob, rank) in found.items()
        }

    def salt_of(self, params: SamplingParams) -> bytes:
        return salted(self.salt, params.cache_salt)

    def source(self, prompt: Encoded, params: SamplingParams) -> Source:
        return Source(self.salt_of(params), prompt.columns, self.adapter)


@dataclass(slots=True)
class _Answer:
    """How far a request has been read."""

    index: int
    text: AnswerText | None = None  # only while it is being read
    read: int = 0
    logprob: float = 0.0


class Job:
    def __init__(self, setting: Setting, name: str, prompt: Encoded, params: SamplingParams, seed: int) -> None:
        """`seed` serves where `params` has none. Raises `InvalidRequestError` for what could never run."""
        self._id = str(next(_numbers))
        self._setting = setting
        self._prompt = prompt
        self._params = params
        self._live = params.n
        limits, length = setting.limits, len(prompt.tokens)
        limits.check_prompt(name, prompt.tokens)
        check_settings(name, params, setting.tokenizer, limits)
        wanted = params.max_tokens or max(1, limits.pool_tokens + 1 - length)
        max_tokens = min(wanted, limits.max_model_len - length)
        limits.check_fits(name, length, max_tokens)

        # A huge batch waits in memory, so its prompts share what they can.
        ends = _NO_TOKENS if params.ignore_eos else setting.end_tokens
        ends = ends.union(params.stop_token_ids) if params.stop_token_ids else ends
        self._stop_tokens = held_back = ends
        if params.ignore_eos and tokens_before_stops(params):  # vLLM's `min_tokens`, and not stock's `min_new_tokens`
            held_back |= setting.end_tokens
        if isinstance(params, StockParams) and params.stopping_ids:
            self._stop_tokens |= params.stopping_ids
        seed = seed if params.seed is None else int(params.seed)
        self._new_reader: NewReader | None = None
        self._shown: Collection[int] = ()
        self._begun, self._is_thinking = "", False
        if setting.tokenizer is not None:
            self._prepare_reading()
        constrain = self._constraints(name, max_tokens)
        self._answers: dict[Request, _Answer] = {}
        spec = make_spec(length, params, setting.tokenizer, max_tokens, ends, limits.vocab_size)
        spec = replace(spec, stop_tokens=self._stop_tokens, held_back=held_back)
        source = setting.source(prompt, params)
        for index in range(params.n):
            own = self._spec(spec, source, index, seed, None if constrain is None else constrain())
            self._answers[Request(array("i", prompt.tokens), own)] = _Answer(index)
        self.requests = list(self._answers)

    def output(self) -> RequestOutput:
        """The whole result, once every request has ended."""
        return self._wrap([self._read(Update(request, request.generated, True)) for request in self.requests], True)

    def delta(self, update: Update) -> RequestOutput:
        first = update.request is self.requests[0] and not self._answers[update.request].read
        return self._wrap([self._read(update)], first)

    @property
    def _form(self) -> Form:
        return self._prompt.form or self._setting.form

    @property
    def _is_constrained(self) -> bool:
        return self._params.structured_outputs is not None or bool(self._prompt.offer and self._prompt.offer.forced)

    @property
    def _prompt_text(self) -> str:
        return self._prompt.text or str(self._setting.tokenizer.decode(self._prompt.tokens[-_HEADER_TOKENS:]))

    def _prepare_reading(self) -> None:
        form, offer, is_chat = self._form, self._prompt.offer, self._prompt.form is not None
        # A reply that a grammar holds is in the form of that grammar.
        if is_chat and not self._is_constrained and form.needs_response_template(offer is not None):
            self._new_reader = functools.partial(
                TemplateReader, self._setting.tokenizer, form, offer, self._prompt_text
            )
        elif offer is not None or form.turn.opens:
            self._new_reader = functools.partial(
                Reader, form, offer, self._prompt_text, self._is_constrained, self._prompt.continued
            )
        if self._new_reader is not None:
            reader = self._new_reader()
            self._shown = reader.special
            plain = reader if isinstance(reader, Reader) else Reader(form, None, self._prompt_text)
            self._is_thinking = plain.is_thinking
        if is_chat:
            self._begun = form.turn.begun(self._prompt_text) or self._prompt.continued

    def _constraints(self, name: str, max_tokens: int) -> Callable[[], Constraint] | None:
        if not self._is_constrained:
            return None
        setting, offer, structure = self._setting, self._prompt.offer, self._params.structured_outputs
        require_tokenizer(setting.tokenizer, "structured_outputs")
        turn, answer, calls = self._form.turn, "", ""
        if structure is not None and not (offer and offer.forced):
            answer = structure_grammar(name, structure)
        if offer is not None:
            with reading(name):
                calls = call_grammar(self._form, offer)
        starts = [setting.grammars.starter(name, grammar) if grammar else None for grammar in (answer, calls)]
        replies = Replies(setting.tokenizer, turn, *starts)
        # A grammar that spells the markers lays out the reasoning itself.
        spelled = (
            answer.replace("\\", "") if structure and (structure.regex or structure.choice or structure.grammar) else ""
        )
        if not turn.opens or turn.opens in spelled or turn.closes in spelled:
            return functools.partial(replies.at_once, self._prompt.form is not None and not (self._begun or turn.opens))
        if self._is_thinking or turn.awaits_reply(self._prompt_text, self._prompt.form is not None):
            vocab = min(setting.limits.vocab_size, len(setting.tokenizer))
            return functools.partial(replies.after_thinking, self._is_thinking, max_tokens, vocab, self._stop_tokens)
        return functools.partial(replies.at_once, False)

    def _spec(self, spec: Spec, source: Source, index: int, seed: int, constraint: Constraint | None) -> Spec:
        params, setting = self._params, self._setting
        return replace(
            spec,
            seed=seed + (index << 48),  # far from the seeds of neighbouring prompts
            # The engine gets a detokenizer of its own, so that it stops at once and shares nothing with the reader.
            stop_check=self._detokenizer().add if params.stop and setting.tokenizer is not None else None,
            constraint=constraint,
            source=source,
            wants=_wants(
                setting.streams, None if index else alternatives(params.prompt_logprobs, setting.limits.vocab_size)
            ),
        )

    def _detokenizer(self) -> Detokenizer:
        params, prompt, turn, thought = self._params, self._prompt, self._form.turn, None
        # A stop string is for the answer, unless it holds a marker of the reasoning.
        if (
            params.stop
            and prompt.form
            and turn.opens
            and not any(turn.closes in s or turn.opens in s for s in params.stop)
        ):
            thought = Thought(turn.opens, turn.closes, self._is_thinking)
        keeps_special = not params.skip_special_tokens
        unspaced = self._setting.added if keeps_special and not params.spaces_between_special_tokens else {}
        return Detokenizer(
            self._setting.tokenizer,
            prompt.tokens,
            params.stop or (),
            tokens_before_stops(params),
            self._form.special,
            self._shown,
            is_reply=prompt.form is not None and not self._begun,
            thought=thought,
            style=Style(keeps_special, params.include_stop_str_in_output, unspaced),
        )

    def _read(self, update: Update) -> CompletionOutput:
        request = update.request
        if update.ended and request.error is not None:
            raise request.error
        answer = self._answers[request]
        new, answer.read = slice(answer.read, update.generated), update.generated
        tokens = request.tokens[request.prompt_length + new.start : request.prompt_length + new.stop].tolist()
        self._live -= update.ended
        stopped = update.ended and tokens[-1] in self._stop_tokens
        output = CompletionOutput(
            answer.index, "", tokens, _FINISH_REASONS[request.status] if update.ended else None, None, None, None
        )
        output.lora_request = self._setting.lora

        if self._setting.tokenizer is not None and self._params.detokenize:
            hides_calls = self._prompt.offer is not None and self._params.skip_special_tokens
            text = answer.text or AnswerText(self._detokenizer(), self._new_reader, hides_calls)
            text.fill(output, tokens[:-1] if stopped and not self._params.include_stop_str_in_output else tokens)
            answer.text = None if update.ended else text
        if stopped and tokens[-1] in (self._params.stop_token_ids or ()):
            output.stop_reason = tokens[-1]
        if self._params.logprobs is not None:
            output.logprobs = [self._describe(found) for found in request.found.logprobs[new]]
            for token, found in zip(tokens, output.logprobs, strict=True):
                answer.logprob += found[token].logprob
            output.cumulative_logprob = answer.logprob
        return output

    def _wrap(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        first = self.requests[0]
        scores: list[dict[int, Logprob] | None] | None = None
        if with_prompt_logprobs and self._params.prompt_logprobs is not None:
            scores = [None, *map(self._describe, first.found.prompt_logprobs)]
        prompt, cached, lora = self._prompt, first.cached_tokens or 0, self._setting.lora
        return RequestOutput(self._id, prompt.text, prompt.tokens, scores, cached, outputs, not self._live, lora)

    def _describe(self, found: TokenLogprobs) -> dict[int, Logprob]:
        return self._setting.describe(found, self._params.detokenize)
