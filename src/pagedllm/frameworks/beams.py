"""`num_beams`: stock's own beam search, with its forward passes on the engine."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList

from pagedllm.errors import EngineError, InvalidRequestError, UnsupportedError
from pagedllm.insides import limits_of, loaded_model, new_vision, with_options_of
from pagedllm.llm import LLM
from pagedllm.outputs import CompletionOutput, RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.forms.form import form_of
from pagedllm.text.prompts import Encoded, encode_prompt
from pagedllm.text.replies.answer import AnswerText, NewReader
from pagedllm.text.replies.detokenizer import Detokenizer, Style
from pagedllm.text.replies.reply import Reader
from pagedllm.text.replies.template_reply import TemplateReader

_STOCK_NAMES = frozenset(vars(GenerationConfig()))
_TRANSLATED = frozenset({"n", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "cache_salt"})


@dataclass(kw_only=True)
class BeamParams(SamplingParams):
    search: dict[str, Any]  # the settings that `generate` knows by the same names


def beam_params(params: SamplingParams, settings: Mapping[str, Any]) -> BeamParams:
    """`params` were made from `settings`, without the beams."""
    plain, values = SamplingParams(), {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
    for name in sorted(values.keys() - _STOCK_NAMES - _TRANSLATED):
        if values[name] != getattr(plain, name):
            refuse(name)
    if settings.get("stopping_ids"):
        refuse("stopping_ids")  # HuggingFaceLLM ends every beam when the first has one
    return BeamParams(**values, search={name: settings[name] for name in settings.keys() & _STOCK_NAMES})


def refuse(what: str) -> None:
    raise UnsupportedError(f"Beam search cannot be combined with {what}. Leave that out, or pass num_beams=1.")


def search(llm: LLM, prompt: Any, params: BeamParams, cancelled: threading.Event) -> RequestOutput:
    """The best `params.n` beams. It ends within a step once `cancelled` is set or `llm` is closed."""
    model, tokenizer = loaded_model(llm), llm.get_tokenizer()
    if model.device.type == "meta":
        refuse("tensor_parallel_size or pipeline_parallel_size")
    limits = limits_of(llm)
    encoded = encode_prompt(tokenizer, "prompt 0", prompt, limits.check_text, new_vision(llm))
    if encoded.inputs is not None or encoded.offer is not None:
        refuse("images" if encoded.offer is None else "tools")
    limits.check_prompt("prompt 0", encoded.tokens)

    def check(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        loaded_model(llm)
        if cancelled.is_set():
            raise EngineError("The call was cancelled.")
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    own = None if params.ignore_eos else model.generation_config.eos_token_id
    ends = list(dict.fromkeys([*([own] if isinstance(own, int) else own or ()), *(params.stop_token_ids or ())]))
    ids = torch.tensor([encoded.tokens], device=model.device)
    with with_options_of(llm):
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            **_arguments(params, len(encoded.tokens), limits.max_model_len),
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else tokenizer.pad_token_id,
            stopping_criteria=StoppingCriteriaList([check]),
            tokenizer=tokenizer if params.stop else None,
            backend="paged",
        )
    rows = sequences[:, len(encoded.tokens) :].tolist()
    answers = [_answer(index, row, ends, encoded, params, tokenizer) for index, row in enumerate(rows)]
    return RequestOutput("beams", encoded.text, encoded.tokens, None, 0, answers, True)


def _arguments(params: BeamParams, length: int, window: int) -> dict[str, Any]:
    wanted = params.max_tokens or params.search["max_length"] - length
    if wanted < 1:
        raise InvalidRequestError(f"The prompt has {length:,} tokens, and max_length includes them. Raise it.")
    arguments = params.search | {
        "do_sample": params.temperature > 0,
        "max_length": None,
        "max_new_tokens": min(wanted, window - length),
        "min_new_tokens": params.min_tokens or None,
        "num_return_sequences": params.n,
        "stop_strings": params.stop or None,
        "return_dict_in_generate": False,
        "cache_salt": params.cache_salt,
    }
    arguments.pop("pad_token_id", None)
    return arguments | {"temperature": params.temperature or 1.0, "top_k": max(0, params.top_k)}


def _answer(
    index: int, row: list[int], ends: list[int], prompt: Encoded, params: BeamParams, tokenizer: Any
) -> CompletionOutput:
    """A beam that ended before the longest is padded with an end token."""
    end = next((place for place, token in enumerate(row) if token in ends), None)
    tokens = row if end is None else row[: end + 1]
    form, is_chat = prompt.form or form_of(tokenizer), prompt.form is not None
    text = prompt.text or str(tokenizer.decode(prompt.tokens))
    new_reader: NewReader | None = None
    if is_chat and form.needs_response_template(False):
        new_reader = partial(TemplateReader, tokenizer, form, None, text)
    elif form.turn.opens:
        new_reader = partial(Reader, form, None, text)
    shown = new_reader().special if new_reader else ()
    is_reply = is_chat and not form.turn.begun(text)
    style = Style(stop_string=params.include_stop_str_in_output)
    detokenizer = Detokenizer(
        tokenizer, prompt.tokens, params.stop or (), 0, form.special, shown, is_reply, style=style
    )
    answer = CompletionOutput(index, "", tokens, "length" if end is None else "stop", None, None, None)
    AnswerText(detokenizer, new_reader, False).fill(answer, tokens if params.include_stop_str_in_output else row[:end])
    if answer.stop_reason is not None:
        answer.finish_reason = "stop"
    return answer
