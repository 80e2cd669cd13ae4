import math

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
        {"logprobs": -1},
        {"prompt_logprobs": True},
    ],
    ids=str,
)
def test_an_impossible_setting_is_named(setting):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(setting))} must be"):
        SamplingParams(**setting)
