"""A call whose rows run as independent requests, each leaving the batch when it ends."""

from array import array
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from pagedllm.backend import arguments, rows
from pagedllm.engine import call
from pagedllm.engine.engine import Engine
from pagedllm.engine.request import Request
from pagedllm.step import Sampling

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}

# The arguments behind the processors that the engine's sampler lacks.
_ARGUMENTS = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "LogitNormalization": "renormalize_logits",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "TopHLogitsWarper": "top_h",
    "TypicalLogitsWarper": "typical_p",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "WatermarkLogitsProcessor": "watermarking_config",
}


@dataclass
class Rules:
    """Stock's prepared processors and criteria, in the engine's terms."""

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 0
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    unpenalised: Any = None  # leading columns that the repetition penalty skips: one count, or one a row


def translate(processors: list[Any], criteria: list[Any], do_sample: bool, columns: int) -> Rules:
    """Lengths count from `columns`, the width of the padded batch, as stock's do."""
    rules = Rules(Sampling(temperature=1.0 if do_sample else 0.0))
    for item in (*processors, *criteria):
        kind = type(item)
        if kind in _WARPERS:
            rules.sampling = replace(rules.sampling, **{_WARPERS[kind]: getattr(item, _WARPERS[kind])})
        elif kind is transformers.RepetitionPenaltyLogitsProcessor:
            rules.sampling = replace(rules.sampling, repetition_penalty=item.penalty)
            rules.unpenalised = item.prompt_ignore_length
        elif kind is transformers.MinLengthLogitsProcessor:
            rules.min_tokens = max(rules.min_tokens, item.min_length - columns)
        elif kind is transformers.MinNewTokensLengthLogitsProcessor:
            rules.min_tokens = max(rules.min_tokens, item.min_new_tokens)
        elif kind is transformers.MaxLengthCriteria:
            rules.max_tokens = item.max_length - columns
        elif kind is transformers.EosTokenCriteria:
            rules.stop_tokens = frozenset(item.eos_token_id.flatten().tolist())
        else:
            raise arguments.refuse(_ARGUMENTS.get(kind.__name__, kind.__name__))
    return rules


def generate(engine: Engine, input_ids: Tensor, mask: Tensor | None, rules: Rules, pad: Tensor | None) -> Tensor:
    """`input_ids` with the answers after it, padded to the longest."""
    prompts = rows.split(engine, input_ids, mask, rules.max_tokens)
    seed = call.draw_seed() if rules.sampling.temperature else 0
    salt = call.new_salt(engine)
    requests = [
        Request(
            row.tokens,
            rules.max_tokens,
            rules.sampling,
            seed + index,
            rules.stop_tokens,
            rules.min_tokens,
            penalised_prompt=None if row.right_padded else _penalised(engine, input_ids, index, rules),
            salt=salt,
        )
        for index, row in enumerate(prompts)
    ]
    with closing(call.updates(engine, requests)) as updates:
        for update in updates:
            if update.request.error is not None:
                raise update.request.error

    width = max(request.generated for request in requests)
    filler = [] if pad is None else [int(pad)]  # without one there is no end token, and no row is short
    answers = [[*r.tokens[r.prompt_length :], *filler * (width - r.generated)] for r in requests]
    return torch.cat((input_ids, torch.tensor(answers, device=input_ids.device)), dim=1)


def _penalised(engine: Engine, input_ids: Tensor, index: int, rules: Rules) -> "array[int] | None":
    """What stock's repetition penalty sees of a row: in some releases, its padding too."""
    if not rules.sampling.penalises:
        return None
    skipped = rules.unpenalised[index] if isinstance(rules.unpenalised, Tensor) else rules.unpenalised
    return array("i", (token for token in input_ids[index, skipped:].tolist() if 0 <= token < engine.limits.vocab_size))
