import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AsyncTextIteratorStreamer, DynamicCache, GenerationConfig, TextIteratorStreamer, TextStreamer

import pagedllm
import tiny
from gate import gate
from pagedllm import EngineError, UnsupportedError

TOKENIZER = tiny.tokenizer()
ROWS = tiny.prompts(3, 17, 33)
INPUTS = tiny.padded(ROWS)
ONE = tiny.padded(ROWS[2:])
SCORED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def model():
    return tiny.model()


def unchanged(input_ids, scores):
    return scores


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_beam_search_equals_stock(family, device):
    tiny.assert_paged_is_stock(
        tiny.model(family, device), **tiny.padded(ROWS, device), num_beams=3, max_new_tokens=20, **SCORED
    )


@pytest.mark.parametrize(
    "arguments", [{"num_beams": 8}, {"do_sample": True, "num_return_sequences": 8, **SCORED}], ids=["beams", "samples"]
)
def test_the_prompt_is_computed_once_and_its_pages_are_shared(model, arguments):
    pagedllm.enable(model, enable_prefix_caching=False)
    held = []

    def watch(input_ids, scores):
        held.append(pagedllm.stats(model).pages_in_use)
        return scores

    model.generate(**tiny.padded(tiny.prompts(165)), max_new_tokens=6, logits_processor=[watch], **arguments)
    assert (pagedllm.stats(model).prompt_tokens, pagedllm.stats(model).steps) == (165, 6)
    assert held[0] == 11 < max(held) <= 10 + 8


def test_beams_in_a_pool_that_holds_one_row_equal_stock(model):
    pagedllm.enable(model, kv_cache_memory_bytes=4 * tiny.PAGE_BYTES)
    tiny.assert_paged_is_stock(model, **INPUTS, num_beams=3, max_new_tokens=20, **SCORED)
    assert pagedllm.stats(model).preemptions > 0


def test_the_users_code_sees_what_stock_shows_it_on_the_callers_thread(model):
    def calls(backend):
        seen = []

        def processor(input_ids, scores):
            seen.append((input_ids.clone(), scores.clone(), threading.get_ident(), torch.is_inference(scores)))
            return scores.mul_(2)

        def criterion(input_ids, scores):
            seen.append((input_ids.clone(), scores, threading.get_ident()))
            return input_ids[:, -1] % 7 == 0

        def allowed(row, input_ids):
            seen.append((row, input_ids.clone(), threading.get_ident()))
            return list(range(tiny.VOCAB))

        arguments = {
            "logits_processor": [processor],
            "stopping_criteria": [criterion],
            "prefix_allowed_tokens_fn": allowed,
        }
        model.generate(**INPUTS, max_new_tokens=9, eos_token_id=2, **arguments, **SCORED, backend=backend)
        return seen

    torch.testing.assert_close(calls("paged"), calls("transformers"), atol=2e-4, rtol=0)
    assert pagedllm.stats(model).steps > 1


@pytest.mark.parametrize("beams", [1, 3])
def test_transition_scores(model, beams):
    def transitions(backend):
        output = model.generate(**INPUTS, max_new_tokens=8, num_beams=beams, **SCORED, backend=backend)
        return model.compute_transition_scores(
            output.sequences, output.scores, output.get("beam_indices"), normalize_logits=True
        )

    torch.testing.assert_close(transitions("paged"), transitions("transformers"), atol=2e-4, rtol=0)


def test_streamers(model, capsys):
    def iterated(backend):
        streamer = TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=60)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(model.generate, **ONE, max_new_tokens=30, streamer=streamer, backend=backend)
            return list(streamer)

    async def awaited(backend):
        streamer = AsyncTextIteratorStreamer(TOKENIZER, timeout=60)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(model.generate, **ONE, max_new_tokens=30, streamer=streamer, backend=backend)
            return [text async for text in streamer]

    def printed(backend):
        model.generate(**ONE, max_new_tokens=30, streamer=TextStreamer(TOKENIZER), backend=backend)
        return capsys.readouterr().out

    for stream in (iterated, lambda backend: asyncio.run(awaited(backend)), printed):
        assert stream("paged") == stream("transformers")
    assert pagedllm.stats(model).steps == 90


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_embeddings_in_chunks_beside_another_callers_tokens(family):
    model = pagedllm.enable(tiny.model(family), max_num_batched_tokens=7)
    calls = [
        {
            "inputs_embeds": scale * model.get_input_embeddings()(INPUTS["input_ids"]).detach(),
            "attention_mask": INPUTS["attention_mask"],
        }
        for scale in (1, -1)
    ]
    calls += [INPUTS, calls[0]]
    with gate() as held, ThreadPoolExecutor(4) as threads:
        results = [threads.submit(model.generate, **call, max_new_tokens=20, backend="paged") for call in calls]
        tiny.eventually(lambda: held.submitted == 4)
        held.opened.set()
    for call, result in zip(calls, results, strict=True):
        assert torch.equal(result.result(), model.generate(**call, max_new_tokens=20, backend="transformers"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_position_ids_count_and_share_no_page_with_other_positions(family):
    model = tiny.model(family)
    outputs = [
        tiny.assert_paged_is_stock(model, **ONE, position_ids=step * torch.arange(33)[None], max_new_tokens=9)
        for step in (1, 3)
    ]
    assert not torch.equal(*outputs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_beams": 3, "repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"bad_words_ids": [[row[-1], token] for row in ROWS for token in range(3, 200)], "max_time": 1e9},
        {"logits_processor": [unchanged]},
    ],
    ids=["beams", "bad words", "own processor"],
)
def test_a_right_padded_row_gets_its_solo_answer(model, arguments):
    output = model.generate(**tiny.padded(ROWS, side="right"), max_new_tokens=9, **arguments, backend="paged")
    assert output[:, 33:].tolist() == [tiny.solo(model, row, 9, **arguments) for row in ROWS]


def test_what_cannot_hide_right_padding_is_refused(model):
    with pytest.raises(UnsupportedError, match="guidance_scale on a right-padded batch"):
        model.generate(**tiny.padded(ROWS, side="right"), max_new_tokens=2, guidance_scale=2.0, backend="paged")


@pytest.mark.parametrize("budget", [3, 512])
def test_a_good_draft_saves_steps_even_if_it_is_enabled_too(model, budget):
    draft = pagedllm.enable(copy.deepcopy(model))
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    pagedllm.enable(model, max_num_batched_tokens=budget)
    config = GenerationConfig(backend="paged", max_new_tokens=30, **SCORED)
    tiny.assert_paged_is_stock(model, **ONE, assistant_model=draft, generation_config=config)
    assert pagedllm.stats(draft).steps == 0
    assert budget == 3 or pagedllm.stats(model).steps < 10


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "arguments", [{}, SCORED, {"num_beams": 2}, {"embedded": True}], ids=["free", "scored", "beams", "embedded"]
)
def test_the_returned_cache_is_an_ordinary_one(family, arguments):
    model = tiny.model(family)
    call = {**INPUTS, "max_new_tokens": 5, "return_dict_in_generate": True, **arguments}
    if call.pop("embedded", False):
        call["inputs_embeds"] = 2 * model.get_input_embeddings()(call["input_ids"]).detach()

    def next_logits(cache):
        mask = torch.nn.functional.pad(INPUTS["attention_mask"], (0, 5), value=1).repeat_interleave(
            call.get("num_beams", 1), 0
        )
        return model(torch.full((len(mask), 1), 9), attention_mask=mask, **{tiny.CACHE: cache}).logits

    expected = next_logits(model.generate(**call)[tiny.CACHE])
    for carry in (lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))):
        cache = carry(model.generate(**call, backend="paged")[tiny.CACHE])
        assert cache.get_seq_length() == 33 + 4
        assert type(cache) is DynamicCache
        torch.testing.assert_close(next_logits(cache), expected, atol=2e-4, rtol=0)


def test_lockstep_callers_share_steps(model):
    meeting = threading.Barrier(4)

    def meet(input_ids, scores):
        meeting.wait(60)
        return scores

    rows = tiny.prompts(5, 6, 7, 8)
    with gate() as held, ThreadPoolExecutor(4) as threads:
        calls = [
            threads.submit(
                model.generate, **tiny.padded([row]), max_new_tokens=9, logits_processor=[meet], backend="paged"
            )
            for row in rows
        ]
        tiny.eventually(lambda: held.submitted == 4)
        held.opened.set()
    assert [call.result()[0, -9:].tolist() for call in calls] == [tiny.solo(model, row, 9) for row in rows]
    assert pagedllm.stats(model).peak_running >= 2


def test_a_callback_may_call_generate_on_a_pool_that_its_caller_fills(model):
    pagedllm.enable(model, kv_cache_memory_bytes=3 * tiny.PAGE_BYTES)
    (other,) = tiny.prompts(40, seed=1)

    def nested(input_ids, scores):
        assert model.generate(**tiny.padded([other]), max_new_tokens=2, backend="paged")[0, 40:].tolist() == expected
        return scores

    expected = tiny.solo(model, other, 2)
    tiny.assert_paged_is_stock(model, **ONE, max_new_tokens=5, logits_processor=[nested])


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, UnsupportedError])
def test_a_callback_that_raises_frees_the_pages_and_is_not_run_again_on_stock(model, error):
    calls = []

    def fail(input_ids, scores):
        calls.append(1)
        raise error("mine")

    with pytest.raises(error, match="mine"):
        model.generate(**INPUTS, max_new_tokens=5, logits_processor=[fail], backend="auto")
    assert (len(calls), pagedllm.stats(model).pages_in_use) == (1, 0)


def test_disable_between_two_steps_ends_the_call(model):
    def disable(input_ids, scores):
        pagedllm.disable(model)
        return scores

    with pytest.raises(EngineError, match="disable"):
        model.generate(**ONE, max_new_tokens=5, logits_processor=[disable], backend="paged")


def test_a_model_class_with_its_own_steps_runs_them_and_one_with_its_own_loop_is_refused(model):
    class Reversing(type(model)):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(tiny.VOCAB - 1 - input_ids, **kwargs)

    class Looping(type(model)):
        def _sample(self, *args, **kwargs):
            return super()._sample(*args, **kwargs).flip(-1)

    model.__class__ = Reversing
    tiny.assert_paged_is_stock(model, **INPUTS, max_new_tokens=5)
    model.__class__ = Looping
    with pytest.raises(UnsupportedError, match="its own _sample"):
        model.generate(**INPUTS, max_new_tokens=5, backend="paged")


def test_a_cache_that_is_too_large_to_copy_is_computed_later_but_not_with_other_weights(model):
    pagedllm.enable(model, kv_cache_memory_bytes=4 * tiny.PAGE_BYTES)
    call = {**ONE, "max_new_tokens": 20, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**call, backend=backend)[tiny.CACHE] for backend in ("paged", "transformers"))
    torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys, atol=1e-4, rtol=0)
    output = model.generate(**call, backend="paged")
    model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    with pytest.raises(UnsupportedError, match="changed since the call"):
        output[tiny.CACHE].get_seq_length()
