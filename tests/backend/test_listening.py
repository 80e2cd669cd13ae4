import threading
import time
from unittest import mock

import pytest
import torch

import architectures
import pagedllm
import tiny
from pagedllm.backend.lockstep import LockstepCache

ROWS = tiny.prompts(37, 9, 22)
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def free_running():
    with mock.patch.object(LockstepCache, "extend", side_effect=AssertionError("It ran in lockstep.")):
        yield


def with_an_early_end(model):
    return {**tiny.padded(ROWS), "max_new_tokens": 12, "eos_token_id": tiny.solo(model, ROWS[1], 3)[-1]}


@pytest.mark.usefixtures("free_running")
@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 2, "max_num_batched_tokens": 8}])
def test_a_streamer_is_given_what_stock_gives_it_on_the_callers_thread(options):
    class Streamer(tiny.Recorder):
        def put(self, value):
            assert (threading.current_thread(), value.dtype) == (threading.main_thread(), torch.long)
            assert not torch.is_grad_enabled()
            super().put(value)

        def end(self):
            assert not torch.is_grad_enabled()
            super().end()

    model, ours, theirs = pagedllm.enable(tiny.model(), **options), Streamer(), Streamer()
    inputs = with_an_early_end(model)
    expected = model.generate(**inputs, streamer=theirs, backend="transformers")
    assert torch.equal(model.generate(**inputs, streamer=ours, backend="paged"), expected)
    assert ours.calls == theirs.calls
    assert pagedllm.stats(model).generated_tokens < 3 * 12


@pytest.mark.usefixtures("free_running")
def test_guessed_tokens_are_streamed_and_scored_one_at_a_time():
    model, (row,) = tiny.model(initializer_range=0.02), tiny.prompts(9)  # it soon repeats itself
    inputs, ours, theirs = {**tiny.padded([row]), "max_new_tokens": 60, **DETAILS}, tiny.Recorder(), tiny.Recorder()
    expected = model.generate(**inputs, streamer=theirs)
    tiny.assert_same_output(model.generate(**inputs, streamer=ours, backend="paged"), expected)
    assert ours.calls == theirs.calls
    assert pagedllm.stats(model).accepted_tokens > 10


@pytest.mark.usefixtures("free_running")
@pytest.mark.parametrize("more", [{}, {"use_cache": False}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}])
def test_scores_and_logits_are_stocks_even_after_a_rows_end(more):
    model = tiny.model()
    output = tiny.assert_paged_is_stock(model, **with_an_early_end(model), **DETAILS, **more)
    assert len(output.scores) == len(output.logits) == 12


@pytest.mark.usefixtures("free_running")
def test_a_sample_is_among_the_tokens_that_its_scores_allow():
    model = tiny.model()
    output = model.generate(**tiny.padded(ROWS), max_new_tokens=9, do_sample=True, top_k=3, backend="paged", **DETAILS)
    scores = torch.stack(output.scores, 1)
    assert (scores.isfinite().sum(-1) == 3).all()
    assert scores.gather(2, output.sequences[:, -9:, None]).isfinite().all()


@pytest.mark.usefixtures("free_running")
@pytest.mark.parametrize("with_ids", [False, True])
def test_embeddings_run_free_and_share_the_pages_of_what_they_have_in_common(with_ids):
    model, inputs = tiny.model(), tiny.padded(tiny.prompts(5, 9, 7, shared=40))
    embeddings = 1.5 * model.get_input_embeddings()(inputs["input_ids"] if with_ids else inputs.pop("input_ids"))
    tiny.assert_paged_is_stock(model, **inputs, inputs_embeds=embeddings, max_new_tokens=9)
    assert pagedllm.stats(model).cached_tokens == 2 * 32


@pytest.mark.parametrize("lengths", [(49, 49), (45, 49, 47)])
def test_the_penalty_after_embeddings_is_stocks(lengths):
    model, inputs = tiny.model(), tiny.padded(tiny.prompts(*lengths))
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
    with pytest.warns(UserWarning, match="repetition_penalty"):
        tiny.assert_paged_is_stock(model, **inputs, inputs_embeds=embeddings, max_new_tokens=30, repetition_penalty=3.0)


@pytest.mark.usefixtures("free_running")
def test_positions_run_free():
    model, inputs = tiny.model(), tiny.padded(tiny.prompts(40, 40, seed=3)[:1] * 2)
    positions = torch.stack((torch.arange(40), torch.arange(40) + 7 * (torch.arange(40) > 20)))
    tiny.assert_paged_is_stock(model, **inputs, position_ids=positions, max_new_tokens=9, **DETAILS)
    assert pagedllm.stats(model).cached_tokens == 16


@pytest.mark.usefixtures("free_running")
def test_a_time_limit_stops_all_rows_at_one_length():
    class Slow(tiny.Recorder):
        def put(self, value):
            super().put(value)
            clock.return_value += 1

    model, inputs = tiny.model(), {**tiny.padded(ROWS), "max_new_tokens": 500, "max_time": 4.5, **DETAILS}
    with mock.patch.object(time, "time", return_value=0) as clock:
        actual = model.generate(**inputs, streamer=Slow(), backend="paged")
    expected = model.generate(**inputs | {"max_new_tokens": 4, "max_time": None})
    tiny.assert_same_output(actual, expected)
    torch.testing.assert_close(*(each[tiny.CACHE].layers[1].keys[0] for each in (actual, expected)), atol=1e-4, rtol=0)
    assert pagedllm.stats(model).pages_in_use == 0


@pytest.mark.parametrize("name", ["llama", "qwen3_next", "gemma3n_text", "gemma3"])
@pytest.mark.parametrize("more", [{}, {"num_beams": 2}], ids=["free", "beams"])
def test_hidden_states_are_stocks_wherever_there_is_a_token(name, more):
    model = architectures.build(name)
    pagedllm.enable(model, max_num_batched_tokens=16)
    inputs = with_an_early_end(model) | more | {"return_dict_in_generate": True, "output_hidden_states": True}
    expected = model.generate(**inputs, backend="transformers")
    mask = inputs["attention_mask"].bool().repeat_interleave(more.get("num_beams", 1), 0)
    for _ in range(2):  # the second finds its prompts cached
        actual = model.generate(**inputs, backend="paged")
        assert torch.equal(actual.sequences, expected.sequences)
        torch.testing.assert_close(actual.hidden_states[1:], expected.hidden_states[1:], atol=1e-3, rtol=1e-3)
        for ours, theirs in zip(actual.hidden_states[0], expected.hidden_states[0], strict=True):
            torch.testing.assert_close(ours[..., mask, :], theirs[..., mask, :], atol=1e-3, rtol=1e-3)
