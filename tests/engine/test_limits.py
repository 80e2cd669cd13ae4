import itertools
from unittest import mock

import pytest
from transformers import GenerationConfig

import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams, UnsupportedError
from pagedllm.engine.requests import limits
from pagedllm.text import given


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(), tiny.tokenizer())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n": 100_001}, "n must be at most 100,000"),
        ({"stop": ["x"] * 10_001}, "number of stop strings"),
        ({"stop": "x" * 10_001}, "stop string's length"),
        ({"structured_outputs": {"regex": "a" * 4_000_001}}, "may have 4,000,000"),
        ({"structured_outputs": {"json": '{"items":' * 5000 + "{}" + "}" * 5000}}, "cannot be read"),
        ({"cache_salt": ""}, "cache_salt"),
    ],
)
def test_a_setting_past_its_limit_is_refused(llm, settings, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate("Hi", SamplingParams(**settings))


def test_a_huge_text_is_refused_before_it_is_tokenised(llm):
    with mock.patch.object(type(llm.get_tokenizer()), "__call__", side_effect=AssertionError):
        for call, prompt in ((llm.generate, "x" * 10**6), (llm.chat, [{"role": "user", "content": "x" * 10**6}])):
            with pytest.raises(InvalidRequestError, match=r"prompt 0 has 1,000,0\d\d characters"):
                call(prompt)


def test_the_queue_has_a_limit_that_an_endless_generator_meets(llm, monkeypatch):
    for module in (limits, given):
        monkeypatch.setattr(module, "MOST_WAITING", 5)
    with pytest.raises(InvalidRequestError, match="At most 5 requests"):
        llm.generate(itertools.repeat("Hi"))
    chats = itertools.repeat([{"role": "user", "content": "Hi"}], 100)
    with pytest.raises(InvalidRequestError, match="At most 5 requests"):
        llm.chat(chats)
    assert next(chats, None) is not None
    with pytest.raises(InvalidRequestError, match="At most 5 requests"):
        tiny.model().generate(**tiny.padded([[5]] * 6), max_new_tokens=1, backend="paged")


def test_only_prompts_with_the_same_salt_share_pages(llm):
    def cached(salt, **prompt):
        (output,) = llm.generate({"prompt": "x" * 40, **prompt}, tiny.greedy(1, cache_salt=salt))
        return output.num_cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a", None)] == [0, 0, 0, 32, 32]
    assert [cached(None, cache_salt=salt) for salt in ("b", "c")] == [32, 0]
    with pytest.raises(InvalidRequestError, match="different values of cache_salt"):
        cached("a", cache_salt="b")


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_a_salt(beams):
    model, cached = tiny.model(), []
    arguments = {**tiny.padded(tiny.prompts(40)), "max_new_tokens": 2, "num_beams": beams}
    for salt in ("a", "b", None, "a"):
        tiny.assert_paged_is_stock(model, **arguments, cache_salt=salt)
        cached.append(pagedllm.stats(model).cached_tokens)
    assert cached == [0, 0, 0, 32]
    with pytest.raises(UnsupportedError, match="token_healing with cache_salt"):
        model.generate(**arguments, cache_salt="a", token_healing=True, tokenizer=tiny.tokenizer(), backend="paged")


def test_a_salt_in_a_generation_config_counts():
    model, inputs, cached = tiny.model(), tiny.padded(tiny.prompts(40)), []
    for salt in ("a", "b", None):
        config = GenerationConfig(max_new_tokens=2, cache_salt=salt)
        tiny.assert_paged_is_stock(model, **inputs, generation_config=config)
        cached.append(pagedllm.stats(model).cached_tokens)
    for salt in ("c", "a"):
        model.generation_config.cache_salt = salt
        tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=2)
        cached.append(pagedllm.stats(model).cached_tokens)
    assert cached == [0, 0, 0, 0, 32]


def test_an_error_shows_neither_a_huge_value_nor_a_salt(llm):
    with pytest.raises(InvalidRequestError, match="stop must be") as raised:
        SamplingParams(stop=["a"] * 5000 + [""])
    assert len(str(raised.value)) < 300
    with pytest.raises(InvalidRequestError, match="must be SamplingParams") as raised:
        llm.generate("Hi", {"cache_salt": "secret"})
    assert "secret" not in str(raised.value)
