"""Biases and bans, held to transformers' own processors."""

import math
import pickle
import re

import pytest

import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams
from pagedllm.engine.requests.biases import Biases

ROWS = [[5, 6, 7] * 4, [8, 9], [11, 12, 13, 14, 15]]
LENGTH = 40


def looping(**changes):
    """Its next token depends mostly on its last, so its answers come round again and drafts hold."""
    model = tiny.model(vocab_size=90, **changes)
    model.model.embed_tokens.weight.data *= 300
    return model


PLAIN = [tiny.solo(looping(), row, LENGTH) for row in ROWS]
FIRSTS, LASTS = [answer[0] for answer in PLAIN], [answer[-1] for answer in PLAIN]
# The first pair of each row begins in its prompt.
PAIRS = [pair for row, answer in zip(ROWS, PLAIN, strict=True) for pair in ([row[-1], answer[0]], answer[-2:])]
FIXED = {
    "suppress_tokens": {"suppress_tokens": [*LASTS, 5000]},
    "begin_suppress_tokens": {"begin_suppress_tokens": FIRSTS},
    "bad tokens": {"bad_words_ids": [[token] for token in LASTS]},
    "biased tokens": {"sequence_bias": [[[t], t % 7 - 3.0] for t in range(3, 90)], "repetition_penalty": 1.05},
}
BY_LAST_TOKENS = {
    "bad sequences": {"bad_words_ids": [*PAIRS, PLAIN[0][4:7]]},
    "biased sequences": {"sequence_bias": [[[LASTS[0]], 0.5], *([pair, -4.0] for pair in PAIRS), [[9, 33], 30.0]]},
    "one-grams": {"no_repeat_ngram_size": 1},
    "three-grams": {"no_repeat_ngram_size": 3},
}
SETTINGS = FIXED | BY_LAST_TOKENS


def answers(llm, params, rows=ROWS):
    return [output.outputs[0].token_ids for output in llm.generate(tiny.as_prompts(rows), params)]


def stock(**settings):
    expected = [tiny.solo(looping(), row, LENGTH, **settings) for row in ROWS]
    assert expected != PLAIN
    return expected


@pytest.mark.parametrize("name", SETTINGS)
def test_answers_are_stocks_with_drafts_and_preemption(name):
    expected, params = stock(**SETTINGS[name]), tiny.greedy(LENGTH, **SETTINGS[name])
    drafting = LLM(looping(), speculative_config={"model": looping()})
    cramped = LLM(looping(), kv_cache_memory_bytes=5 * tiny.PAGE_BYTES, max_num_batched_tokens=7)

    assert answers(drafting, params, ROWS[:1]) == expected[:1]
    assert answers(cramped, params) == expected
    # The draft model is the model's equal, and knows the biases.
    assert drafting.stats().accepted_tokens == drafting.stats().draft_tokens
    assert (drafting.stats().draft_tokens > 0) == (name in FIXED)
    assert cramped.stats().preemptions > 0


@pytest.mark.parametrize("drafts", [{}, {"model": looping()}], ids=["lookup", "model"])
def test_drafts_do_not_change_a_sampled_answer(drafts):
    params = SamplingParams(temperature=0.3, typical_p=0.8, seed=1, max_tokens=90, **FIXED["biased tokens"])
    on, off = (LLM(looping(), speculative_config=config) for config in (drafts, None))
    assert answers(on, params, ROWS[:1]) == answers(off, params, ROWS[:1])
    assert on.stats().accepted_tokens > 0


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_neighbours_and_later_holders_of_a_seat_keep_their_own_settings(device):
    kinds = [{}, *SETTINGS.values(), {}, {"repetition_penalty": 1.3}]
    llm = LLM(looping(device=device), max_num_seqs=4)
    actual = answers(llm, [tiny.greedy(LENGTH, **kind) for kind in kinds], ROWS[:1] * len(kinds))
    assert actual == [tiny.solo(looping(), ROWS[0], LENGTH, **kind) for kind in kinds]


def test_logit_bias_and_allowed_token_ids():
    biases, allowed = {token: token % 5 - 2.0 for token in range(3, 90)}, list(range(20, 60))
    expected = stock(
        sequence_bias={(token,): bias for token, bias in biases.items()}, prefix_allowed_tokens_fn=lambda *_: allowed
    )
    as_openai = {str(token): bias for token, bias in biases.items()}
    assert answers(LLM(looping()), tiny.greedy(LENGTH, logit_bias=as_openai, allowed_token_ids=allowed)) == expected


@pytest.mark.parametrize("name", SETTINGS)
def test_generate_runs_them_free_and_sees_left_padding_as_stock_does(name, monkeypatch):
    monkeypatch.delattr("pagedllm.backend.forward.Forward.run")  # which lockstep needs
    model, settings = looping(), SETTINGS[name]
    tiny.assert_paged_is_stock(model, **tiny.padded(ROWS), max_new_tokens=LENGTH, **settings)
    right = model.generate(**tiny.padded(ROWS, side="right"), max_new_tokens=LENGTH, **settings, backend="paged")
    assert right[:, -LENGTH:].tolist() == stock(**settings)


def test_a_sequence_may_begin_in_the_left_padding():
    model, inputs = looping(), tiny.padded(ROWS)
    output = tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=2, sequence_bias={(0, 8, 9, 44): 99.0})
    assert output[1, -2] == 44 != PLAIN[1][0]


@pytest.mark.parametrize("biases", [{(9,): math.inf}, {(t, t // 90, 4): 1.0 for t in range(90)}], ids=["inf", "many"])
def test_generate_runs_in_lockstep_what_the_sampler_has_no_room_for(biases):
    biases |= {(first, second): 0.5 for first in range(3, 40) for second in range(3, 40) if len(biases) > 1}
    tiny.assert_paged_is_stock(looping(), **tiny.padded(ROWS), max_new_tokens=3, sequence_bias=biases)


def test_bad_words_are_not_spelled_and_do_not_begin_in_the_prompt():
    tokenizer = tiny.tokenizer()
    llm, (a, b) = LLM(tiny.model(), tokenizer), tokenizer.encode("ab", add_special_tokens=False)

    def text(**more):
        params = SamplingParams(seed=0, temperature=50, max_tokens=60, allowed_token_ids=[a, b], **more)
        return llm.generate("a", params)[0].outputs[0].text

    assert "aba" in text()
    assert "aba" not in text(bad_words=["aba"])
    assert text(bad_words=["ab"], logit_bias={b: 1e4}) == "b" * 60


def test_bans_hold_inside_a_grammar():
    tokenizer = tiny.tokenizer()
    llm = LLM(tiny.model(), tokenizer)
    digits = tokenizer.encode("012", add_special_tokens=False)
    form = {"regex": "[0-9]{7}"}
    params = tiny.greedy(9, structured_outputs=form, no_repeat_ngram_size=1, suppress_tokens=digits, ignore_eos=False)
    assert sorted(llm.generate("x", params)[0].outputs[0].text) == list("3456789")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_token_ids": [20, 21], "no_repeat_ngram_size": 1}, "Nothing is left to draw for token 3"),
        ({"logit_bias": {90: 1}}, "logit_bias of prompt 0 holds token id 90"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids of prompt 0 holds token id -1"),
        ({"bad_words_ids": [[3, 99]]}, "bad_words_ids of prompt 0 holds token id 99"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"sequence_bias": {(t // 90, t % 90): 1.0 for t in range(1001)}}, "1,001 different values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_named_and_harms_no_later_call(settings, message):
    llm = LLM(model := looping())
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        answers(llm, tiny.greedy(9, **settings), ROWS[:1])
    assert answers(llm, tiny.greedy(LENGTH)) == PLAIN
    assert pagedllm.stats(model).pages_in_use == 0


def test_a_grammar_that_ends_before_min_tokens_is_the_requests_fault():
    params = tiny.greedy(9, min_tokens=5, ignore_eos=False, structured_outputs={"choice": [""]})
    with pytest.raises(InvalidRequestError, match="min_tokens"):
        LLM(tiny.model(), tiny.tokenizer()).generate("x", params)


def test_ranks_can_tell_whether_they_were_given_the_same_biases():
    biases = Biases([((1, 2), 3.0)], ngram=2)
    assert pickle.loads(pickle.dumps(biases)) == biases != Biases([((1, 2), 4.0)], ngram=2)
