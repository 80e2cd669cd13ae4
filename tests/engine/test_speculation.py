import random
from array import array
from dataclasses import replace

import pytest
import torch

import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Spec
from pagedllm.engine.speculation.prompt_lookup import PromptLookup

ROWS = tiny.prompts(9, 33)


def looping(device="cpu", **changes):
    """Its next token depends mostly on its last, so its answers come round again."""
    model = tiny.model(device=device, vocab_size=40, **changes)
    model.model.embed_tokens.weight.data *= 300
    return model


def nearly(model):
    model.lm_head.weight.data += 0.05 * torch.randn_like(model.lm_head.weight)
    return model


def answers(llm, rows, params):
    return [answer for output in llm.generate(tiny.as_prompts(rows), params) for answer in output.outputs]


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_prompt_lookup_is_on_by_default_and_gives_stocks_tokens_in_fewer_steps(device):
    model = looping(device)
    tiny.assert_paged_is_stock(model, **tiny.padded([[5, 6, 7], [8, 9]], device), max_new_tokens=90)
    stats = pagedllm.stats(model)
    assert stats.draft_tokens >= stats.accepted_tokens > 60
    assert stats.steps < 70


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(temperature=0.3, top_k=20, seed=1, n=2),
        SamplingParams(temperature=0, repetition_penalty=1.05, frequency_penalty=0.02),
        SamplingParams(temperature=0, stop_token_ids=list(range(0, 40, 3)), min_tokens=16),
    ],
    ids=["seeded", "penalties", "stop"],
)
def test_answers_are_the_same_with_it_on_or_off(drafter, params):
    rows, params = [[5, 6, 7] * 6], replace(params, max_tokens=100, min_tokens=4 * params.min_tokens)
    off = LLM(looping(), speculative_config=None)
    on = LLM(looping(), speculative_config={"model": nearly(looping())} if drafter == "model" else {})
    assert answers(on, rows, params) == answers(off, rows, params)
    assert on.stats().draft_tokens > on.stats().accepted_tokens > 0 == off.stats().draft_tokens
    assert on.stats().pages_in_use == 0


def test_a_draft_that_is_the_same_model_is_always_right_and_leaves_the_cache_sound(tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path)
    llm = LLM(model, speculative_config={"method": "draft_model", "model": tmp_path, "num_speculative_tokens": 4})
    params = SamplingParams(seed=0, max_tokens=60)
    for rows in (ROWS, [ROWS[0] + answers(llm, ROWS, params)[0].token_ids]):
        assert answers(llm, rows, params) == answers(LLM(tiny.model(), speculative_config=None), rows, params)
    assert llm.stats().draft_tokens == llm.stats().accepted_tokens > 200


def test_rejected_drafts_leave_the_cache_sound():
    model = tiny.model()
    llm = LLM(model, speculative_config={"model": tiny.model(seed=1)})
    first = answers(llm, ROWS, tiny.greedy(50))[0].token_ids
    assert first == tiny.solo(model, ROWS[0], 50)
    assert llm.stats().draft_tokens > 5 * llm.stats().accepted_tokens
    assert tiny.assert_logits_are_stocks(llm, model, [ROWS[0] + first], 4)[0].num_cached_tokens == 48


@pytest.mark.parametrize(
    "changes", [{"vocab_size": 100}, {"vocab_size": 400}, {"family": "gpt2", "max_position_embeddings": 40}], ids=str
)
def test_a_draft_model_with_other_limits_changes_nothing(changes):
    model, rows = tiny.model(), [[5, 6, 7], *ROWS]
    llm = LLM(model, speculative_config={"model": tiny.model(**changes)})
    assert [a.token_ids for a in answers(llm, rows, tiny.greedy(30))] == [tiny.solo(model, row, 30) for row in rows]


def test_penalised_padding_may_lie_outside_the_draft_models_vocabulary():
    model = pagedllm.enable(tiny.model(), speculative_config={"model": tiny.model(vocab_size=tiny.VOCAB - 1)})
    inputs = {"input_ids": torch.tensor([[tiny.VOCAB - 1, 5, 6]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=12, repetition_penalty=1.3)
    assert pagedllm.stats(model).draft_tokens > 0


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_draft_model_may_be_converted_between_calls(device):
    model, draft = tiny.model(device=device), tiny.model(device=device)
    llm, expected = LLM(model, speculative_config={"model": draft}), tiny.solo(model, ROWS[1], 20)
    for cached in (0, 32):
        (output,) = llm.generate(tiny.as_prompts(ROWS[1:]), tiny.greedy(20))
        assert (output.outputs[0].token_ids, output.num_cached_tokens) == (expected, cached)
    draft.half()
    before = llm.stats().accepted_tokens
    assert answers(llm, ROWS[1:], tiny.greedy(20))[0].token_ids == expected
    assert llm.stats().accepted_tokens > before + 8


def drafted(prompt, answer):
    """How many tokens prompt lookup drafts, step by step, while `answer` comes one token at a time."""
    lookup, request = PromptLookup(12, 0.3, 7, 1, 8), Request(array("i", prompt), Spec(10**6))
    counts = []
    for token in answer:
        request.tokens.append(token)
        request.planned = len(request.tokens) - 1
        counts.append(list(lookup.propose([request]).get(request, [])))
    return counts


def test_lookup_quotes_at_length_and_backs_off_where_matches_mislead():
    text = random.Random(0).sample(range(10**5), 300)
    assert drafted(text, text[100:130])[-1] == text[130:137]
    noise = random.Random(0).choices(range(12), k=1200)
    assert sum(map(len, drafted(noise[:1000], noise[1000:]))) < 30


def test_lookup_does_not_match_across_the_bytes_of_two_tokens():
    assert drafted([256, 512, 0, 9], [1, 2]) == [[], []]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("ngram", "a dict"),
        ({"method": "eagle"}, "eagle"),
        ({"method": "draft_model"}, "with a model"),
        ({"tokens": 3}, "no key tokens"),
        ({"model": "name", "prompt_lookup_max": 3}, "no key prompt_lookup_max"),
        ({"num_speculative_tokens": 0}, "from 1 to 15"),
        ({"model": torch.nn.Linear(1, 1)}, "draft model"),
    ],
)
def test_bad_settings_are_refused(config, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        LLM(tiny.model(), speculative_config=config)
