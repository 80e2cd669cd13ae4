import dataclasses
import math
from typing import TypedDict

import pytest

from pagedllm import InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "0.7"},
        {"top_p": 0},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 0.5},
        {"min_p": 2},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": [1]},
        {"stop_token_ids": 2},
        {"seed": 1.5},
        {"ignore_eos": "no"},
        {"logprobs": -2},
        {"prompt_logprobs": 1.5},
        {"detokenize": False, "stop": "x"},
        {"skip_special_tokens": 0},
        {"temperature": 10**400},
        {"temperature": 1e308},
        {"repetition_penalty": 1e308},
        {"repetition_penalty": 1e-308},
        {"typical_p": 0},
        {"no_repeat_ngram_size": -1},
        {"no_repeat_ngram_size": 1001},
        {"logit_bias": [1]},
        {"logit_bias": {"the": 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {1: math.nan}},
        {"sequence_bias": {5: 1.0}},
        {"sequence_bias": [[1, 2, 3]]},
        {"allowed_token_ids": []},
        {"bad_words": "word"},
        {"bad_words": [""]},
        {"bad_words_ids": [1]},
        {"bad_words_ids": [[]]},
        {"suppress_tokens": [1.5]},
        {"begin_suppress_tokens": 3},
    ],
    ids=lambda setting: str(setting)[:40],
)
def test_an_impossible_setting_is_named(setting):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(setting))} must be"):
        SamplingParams(**setting)


@pytest.mark.parametrize("kind", [TypedDict("Pet", {"name": str}), dataclasses.make_dataclass("Pet", [("name", str)])])
def test_any_class_may_give_an_answers_form(kind):
    assert SamplingParams(structured_outputs=kind).structured_outputs.json is kind


def test_json_object_is_a_flag():
    with pytest.raises(InvalidRequestError, match="json_object must be True or False"):
        SamplingParams(structured_outputs={"json_object": "no"})
