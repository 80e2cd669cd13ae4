"""`LLM.beam_search`, against a plain search on stock's forward."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import architectures
import loras
import seeing
import tiny
from gate import gate
from pagedllm import LLM, BeamSearchParams, EngineError, InvalidRequestError


def plain_search(logprobs_after, prompt, params, end):
    def score(beam):
        return beam[1] / (len(beam[0]) - (beam[0][-1] == end)) ** params.length_penalty

    beams, ended, width = [(prompt, 0.0)], [], params.beam_width
    for _ in range(params.max_tokens):
        longer = [
            ([*tokens, token], total + logprob)
            for tokens, total in beams
            for logprob, token in zip(*(x.tolist() for x in logprobs_after(tokens).topk(2 * width)), strict=True)
        ]
        stop = None if params.ignore_eos else end
        ended += [beam for beam in longer if beam[0][-1] == stop]
        beams = sorted((beam for beam in longer if beam[0][-1] != stop), key=score, reverse=True)[:width]
    return sorted(ended + beams, key=score, reverse=True)[:width]


def assert_found(output, model, prompt, params, end=None, logprobs_after=None):
    expected = plain_search(logprobs_after or (lambda x: tiny.stock_logprobs(model, x)[-1]), prompt, params, end)
    assert [beam.tokens for beam in output.sequences] == [tokens for tokens, _ in expected]
    assert [beam.cum_logprob for beam in output.sequences] == pytest.approx([total for _, total in expected], abs=1e-3)


@pytest.mark.parametrize("more", [{}, {"length_penalty": 9.0}, {"ignore_eos": True}], ids=str)
def test_beams_are_scored_as_in_vllm_and_share_steps(more):
    model, tokenizer, rows = tiny.model(), tiny.tokenizer(), tiny.prompts(3, 30, 17)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end := tiny.solo(model, rows[0], 2)[-1])
    llm, params = LLM(model, tokenizer), BeamSearchParams(3, 6, **more)
    outputs = llm.beam_search(rows, params)

    for row, output in zip(rows, outputs, strict=True):
        assert_found(output, model, row, params, end)
    beam = outputs[0].sequences[0]
    assert beam.text == tokenizer.decode(beam.tokens, skip_special_tokens=True)
    assert sum(x[token].logprob for x, token in zip(beam.logprobs, beam.tokens[3:], strict=True)) == beam.cum_logprob
    assert more or ("stop", end) in [(each.finish_reason, each.tokens[-1]) for each in outputs[0].sequences]
    stats = llm.stats()
    assert (stats.steps, stats.prompt_tokens, stats.pages_in_use) == (6, 50, 0)


@pytest.mark.parametrize(
    "options", [{"kv_cache_memory_bytes": 4 * tiny.PAGE_BYTES}, {"max_num_seqs": 2}, {"max_model_len": 33}], ids=str
)
def test_limits_change_no_beam(options):
    model, rows = tiny.model(), tiny.prompts(30, 29)
    outputs = LLM(model, **options).beam_search(rows, BeamSearchParams(3, 5))
    for row, output in zip(rows, outputs, strict=True):
        assert_found(output, model, row, BeamSearchParams(3, min(5, options.get("max_model_len", 99) - len(row))))


def test_a_recurrent_state_follows_its_beam():
    model, (row,) = architectures.build("lfm2"), tiny.prompts(20)
    params = BeamSearchParams(3, 4, ignore_eos=True)
    assert_found(LLM(model).beam_search([row], params)[0], model, row, params)


def test_each_prompt_has_its_adapter(tmp_path):
    (lora, adapted), (row,), params = loras.saved(tmp_path), tiny.prompts(20), BeamSearchParams(2, 4)
    first, second = LLM(tiny.model()).beam_search([row, row], params, [lora, None])
    assert_found(first, adapted, row, params)
    assert_found(second, tiny.model(), row, params)
    assert first.sequences[0].lora_request == lora


def test_beams_see_the_prompts_image():
    (model, processor), image, params = seeing.build(), seeing.picture(0), BeamSearchParams(2, 4, ignore_eos=True)
    inputs = processor(text="<image>Hi", images=[image], return_tensors="pt")

    def logprobs_after(tokens):
        with torch.no_grad():
            return model(torch.tensor([tokens]), pixel_values=inputs["pixel_values"]).logits[0, -1].log_softmax(-1)

    (output,) = LLM(model, processor).beam_search({"prompt": "<image>Hi", "multi_modal_data": {"image": image}}, params)
    assert_found(output, model, inputs["input_ids"][0].tolist(), params, tiny.EOS, logprobs_after)


def test_a_mistake_is_refused_and_close_ends_a_search():
    llm, rows = LLM(tiny.model()), tiny.prompts(20)
    for call, message in (
        (lambda: llm.beam_search(rows, tiny.greedy(2)), "params must be"),
        (lambda: llm.beam_search([*rows, [999]], BeamSearchParams(2, 2)), "prompt 1 holds token id 999"),
        (lambda: BeamSearchParams(0, 2), "beam_width must be"),
        (lambda: BeamSearchParams(2, 2, length_penalty=1e9), "length_penalty must be"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            call()
    with gate() as held, ThreadPoolExecutor(1) as thread:
        search = thread.submit(llm.beam_search, rows, BeamSearchParams(2, 50))
        assert held.reached.wait(60)
        llm.close()
        held.opened.set()
    assert isinstance(search.exception(), EngineError)
