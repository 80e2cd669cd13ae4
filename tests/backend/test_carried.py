import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import architectures
import pagedllm
import tiny
from pagedllm import InvalidRequestError, UnsupportedError
from tiny import CACHE

ROWS = tiny.prompts(37, 9, 22)


def build(name):
    return tiny.model(name) if name in tiny.FAMILIES else architectures.build(name)


def empty(model):
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def chat(model, backend, cache, rows, turns=3, **more):
    """transformers' own pattern: the whole text again, and the same cache."""
    inputs, answers = tiny.padded(rows), []
    for turn in range(turns):
        text = model.generate(**inputs, past_key_values=cache, max_new_tokens=7, backend=backend, **more)
        answers.append(text)
        question = torch.tensor(tiny.prompts(*[5] * len(rows), seed=turn))
        ids = torch.cat((text, question), 1)
        mask = inputs["attention_mask"]
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1),
        }
    return answers, inputs


def assert_same_cache(actual, expected, mask):
    assert type(actual) is type(expected)
    width = int(expected.get_seq_length())
    assert int(actual.get_seq_length()) == width
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        for name in ("keys", "values") if getattr(theirs, "keys", None) is not None else ():
            a, b = (getattr(layer, name)[:, :, :width].transpose(1, 2) for layer in (ours, theirs))
            kept = mask[:, :width][:, -b.shape[1] :].bool()
            torch.testing.assert_close(a[kept], b[kept], atol=3e-4, rtol=1e-3)
        for name in ("conv_states", "recurrent_states"):
            torch.testing.assert_close(getattr(ours, name, {}), getattr(theirs, name, {}), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("rows", [ROWS[:1], ROWS], ids=["one", "padded"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "lfm2", "gemma4_text:shared_kv"])
def test_a_chat_that_carries_its_cache_is_stocks_and_computes_each_token_once(name, rows):
    model = build(name)
    expected, inputs = chat(model, "transformers", theirs := empty(model), rows)
    actual, _ = chat(model, "paged", ours := empty(model), rows)

    assert [each.tolist() for each in actual] == [each.tolist() for each in expected]
    assert_same_cache(ours, theirs, inputs["attention_mask"])
    stats = pagedllm.stats(model)
    assert stats.prompt_tokens - stats.cached_tokens == sum(map(len, rows)) + 2 * len(rows) * (5 + 1)
    assert (stats.generated_tokens, stats.pages_in_use) == (3 * 7 * len(rows), 0)


@pytest.mark.parametrize("make", [lambda model: DynamicCache(), lambda model: StaticCache(model.config, 99)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("more", [{}, {"prefix_allowed_tokens_fn": lambda *_: range(3, 200)}], ids=["free", "lockstep"])
def test_other_kinds_of_cache_are_updated_in_place(family, make, more):
    model = tiny.model(family)
    expected, inputs = chat(model, "transformers", theirs := make(model), ROWS, **more)
    actual, _ = chat(model, "paged", ours := make(model), ROWS, **more)
    assert torch.equal(actual[-1], expected[-1])
    assert_same_cache(ours, theirs, inputs["attention_mask"])


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_rows_that_end_early_get_the_keys_of_their_padding(name):
    model = build(name)
    ends = {"eos_token_id": tiny.solo(model, ROWS[1], 3)[-1]}
    expected, inputs = chat(model, "transformers", theirs := empty(model), ROWS, 2, **ends)
    actual, _ = chat(model, "paged", ours := empty(model), ROWS, 2, **ends)
    assert expected[0][1, -1] == tiny.PAD
    assert torch.equal(actual[-1], expected[-1])
    assert_same_cache(ours, theirs, inputs["attention_mask"])


def filled(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=True)[CACHE]


def crop(cache):
    cache.crop(-11)


def steer(cache):
    cache.layers[0].values[:, :, 3] += 5


@pytest.mark.parametrize("edit", [lambda cache: None, crop, steer])
@pytest.mark.parametrize("maker", ["forward", "paged"])
def test_a_cache_is_data_whoever_made_it_and_never_reaches_another_call(maker, edit):
    model, (text, other) = tiny.model(), tiny.prompts(60, 49)
    if maker == "forward":
        cache = filled(model, other)  # not the tokens that it is said to hold
    else:
        output = model.generate(**tiny.padded([other]), max_new_tokens=1, return_dict_in_generate=True, backend="paged")
        cache = output[CACHE]
    edit(cache)
    inputs = {**tiny.padded([text]), "max_new_tokens": 20}
    expected = model.generate(**inputs, past_key_values=copy.deepcopy(cache))
    assert not torch.equal(expected, model.generate(**inputs))

    tiny.assert_paged_is_stock(model, **inputs)  # so that the text's own pages are cached
    assert torch.equal(model.generate(**inputs, past_key_values=copy.deepcopy(cache), backend="paged"), expected)
    tiny.assert_paged_is_stock(model, **inputs)


def test_a_returned_cache_needs_no_forward_pass_and_outlives_a_change():
    model, inputs = tiny.model(), {**tiny.padded(ROWS), "max_new_tokens": 5, "return_dict_in_generate": True}
    expected, actual = model.generate(**inputs), model.generate(**inputs, backend="paged")
    model.model.layers[0].self_attn.k_proj.weight.data.zero_()
    assert_same_cache(actual[CACHE], expected[CACHE], expected.sequences != tiny.PAD)


def test_speculation_guesses_from_the_tokens_in_a_cache():
    model, (row,) = tiny.model(initializer_range=0.02), tiny.prompts(9)  # it soon repeats itself
    text = row + tiny.solo(model, row, 60)
    inputs = {**tiny.padded([text]), "max_new_tokens": 3}
    actual = model.generate(**inputs, past_key_values=filled(model, text[:-1]), backend="paged")
    assert torch.equal(actual, model.generate(**inputs))
    assert pagedllm.stats(model).accepted_tokens


@pytest.mark.parametrize("given", ["new tokens", "embeddings"])
def test_the_input_may_take_stocks_other_forms(given):
    model, (text,) = tiny.model(), tiny.prompts(40)
    cache, inputs = filled(model, text[:25]), tiny.padded([text])
    if given == "embeddings":
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    else:
        inputs["input_ids"] = inputs["input_ids"][:, 25:]
    expected = model.generate(**inputs, past_key_values=copy.deepcopy(cache), max_new_tokens=9)
    assert torch.equal(model.generate(**inputs, past_key_values=cache, max_new_tokens=9, backend="paged"), expected)
    assert cache.get_seq_length() == 48


def test_beams_go_on_from_a_cache_and_leave_theirs_in_it():
    model, (text,) = tiny.model(), tiny.prompts(40)
    ours = filled(model, text[:25])
    ours.batch_repeat_interleave(3)
    theirs, inputs = copy.deepcopy(ours), {**tiny.padded([text]), "max_new_tokens": 8, "num_beams": 3}
    expected = model.generate(**inputs, past_key_values=theirs)
    assert torch.equal(model.generate(**inputs, past_key_values=ours, backend="paged"), expected)
    assert_same_cache(ours, theirs, torch.ones(3, 48))


def test_a_preempted_request_takes_its_cache_in_again():
    model = pagedllm.enable(tiny.model(), kv_cache_memory_bytes=8 * tiny.PAGE_BYTES)
    rows = tiny.prompts(30, 30, 30)
    expected, inputs = chat(model, "transformers", theirs := empty(model), rows, 4)
    actual, _ = chat(model, "paged", ours := empty(model), rows, 4)
    assert torch.equal(actual[-1], expected[-1])
    assert_same_cache(ours, theirs, inputs["attention_mask"])
    assert pagedllm.stats(model).preemptions


@pytest.mark.parametrize(
    "hint",
    [
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "max_cache_len": 99},
        {"prefill_chunk_size": 4},
    ],
)
def test_hints_about_speed_are_accepted(hint):
    tiny.assert_paged_is_stock(tiny.model(), **tiny.padded(ROWS), max_new_tokens=5, **hint)


def test_drafts_with_a_cache_are_refused_on_a_recurrent_model():
    model = build("lfm2")
    call = {**tiny.padded(ROWS[:1]), "max_new_tokens": 3, "prompt_lookup_num_tokens": 2}
    with pytest.raises(UnsupportedError, match="wrong draft"):
        model.generate(**call, past_key_values=StaticCache(model.config, 99), backend="paged")


class Own(DynamicCache):
    pass


def test_a_cache_that_would_drop_keys_or_has_no_place_for_them_is_refused_before_any_work():
    windowed, full, hybrid = tiny.model("mistral"), tiny.model(), build("lfm2")
    inputs = {**tiny.padded(tiny.prompts(12)), "max_new_tokens": 8}
    short, for_two = tiny.model("mistral", sliding_window=14).config, StaticCache(full.config, 40)
    for_two.early_initialization(2, 2, 16, torch.float32, full.device)
    for model, cache, error, cause in (
        (windowed, StaticCache(windowed.config, 18), UnsupportedError, "room for 18 tokens, and the call may need 19"),
        (windowed, DynamicCache(config=short), UnsupportedError, "room for 14"),
        (full, DynamicCache(config=short), UnsupportedError, "room for 14"),
        (full, for_two, InvalidRequestError, "made for 2 rows"),
        (hybrid, DynamicCache(), InvalidRequestError, "cannot hold this model's state"),
    ):
        with pytest.raises(error, match=cause):
            model.generate(**inputs, past_key_values=cache, backend="paged")
        assert cache.get_seq_length() == pagedllm.stats(model).steps == 0
    just_enough = windowed.generate(**inputs, past_key_values=StaticCache(windowed.config, 19), backend="paged")
    assert torch.equal(just_enough, windowed.generate(**inputs, past_key_values=StaticCache(windowed.config, 19)))


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    class Interrupted(tiny.Recorder):
        def put(self, value):
            super().put(value)
            if len(self.calls) == 3:
                raise KeyboardInterrupt

    model, (text,) = tiny.model(), tiny.prompts(20)
    cache, inputs = filled(model, text[:9]), {**tiny.padded([text]), "max_new_tokens": 8, "backend": "paged"}
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, past_key_values=cache, streamer=Interrupted())
    assert cache.get_seq_length() == 9
    assert model.generate(**inputs, past_key_values=cache)[0, 20:].tolist() == tiny.solo(model, text, 8)


def test_a_cache_that_cannot_be_followed_is_refused_and_left_as_it_was():
    model, (text,) = tiny.model(), tiny.prompts(40)
    uneven, whole, inputs = filled(model, text[:25]), filled(model, text), tiny.padded([text])
    uneven.layers[1].crop(-2)
    for cache, cause in (
        (Own(), "Own"),
        (uneven, "same tokens"),
        (whole, "no more"),
        (StaticCache(model.config, 9), "room"),
    ):
        before = cache.get_seq_length()
        with pytest.raises(UnsupportedError, match=cause):
            model.generate(**inputs, past_key_values=cache, max_new_tokens=3, backend="paged")
        assert cache.get_seq_length() == before
    with pytest.raises(InvalidRequestError, match="2 rows"):
        model.generate(
            **tiny.padded([text] * 2), past_key_values=filled(model, text[:9]), max_new_tokens=3, backend="paged"
        )
    with pytest.raises(UnsupportedError, match="changes the answer"):
        model.generate(**inputs, cache_implementation="quantized", max_new_tokens=3, backend="paged")
    with pytest.raises(UnsupportedError, match="not given just what its cache holds"):
        architectures.build("diffllama").generate(
            **inputs, past_key_values=DynamicCache(), max_new_tokens=3, backend="paged"
        )
    assert pagedllm.stats(model).steps == 0
