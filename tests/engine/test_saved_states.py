"""A hybrid model reuses prefixes, from the states that it saves."""

import random
from unittest import mock

import pytest
import torch

import architectures
import pagedllm
import tiny
from pagedllm import LLM
from pagedllm.engine.requests.spec import Wants
from simulation import PAGE, Simulation, assert_right, source_of

CONTEXT = random.Random(0).choices(range(50), k=100 * PAGE)


def questions(count, context=CONTEXT):
    return [[*context, *[100 + index] * 9] for index in range(count)]


@pytest.mark.parametrize("budget", [16, 1000])
def test_questions_that_are_sent_together_compute_their_context_once(budget):
    sim = Simulation(budget=budget, states=9)
    requests = [sim.add(prompt, 1) for prompt in questions(6)]
    sim.finish()
    assert sim.computed == len(CONTEXT) + 6 * 9
    for request in requests:
        assert_right(request)


def test_a_question_that_arrives_while_its_context_is_computed_waits_for_it():
    sim, (first, second) = Simulation(budget=16, states=9), questions(2)
    sim.add(first, 1)
    sim.step()
    assert sim.answer(second).cached_tokens == len(CONTEXT)


def test_of_questions_in_a_row_the_second_reuses_most_of_the_context_and_the_third_all():
    sim = Simulation(pages=200, states=9)
    cached = [sim.answer(prompt).cached_tokens for prompt in questions(4)]
    assert cached == [0, len(CONTEXT) + 8 - 64, len(CONTEXT), len(CONTEXT)]


@pytest.mark.parametrize("answer", [3, 14, 300])
def test_the_next_turn_starts_at_the_last_page_of_the_answer_and_only_one_state_is_kept_for_that(answer):
    sim = Simulation(pages=10_000, states=9)
    first = sim.answer(CONTEXT[:10], answer)
    pages = (10 + answer - 1) // PAGE
    assert len(sim.allocator.cache.idle) == pages + 2 * sim.capacity.state_pages
    assert sim.answer([*first.tokens, 1, 2]).cached_tokens == pages * PAGE
    assert sim.answer([*CONTEXT[:10], 60]).cached_tokens == 8


def test_a_long_answer_that_ends_early_has_a_state_near_its_end():
    sim = Simulation(pages=10_000, states=9)
    request = sim.add(CONTEXT[:10], 10_000)
    while request.generated < 500:
        sim.step()
    sim.scheduler.cancel(request)
    assert sim.answer(request.tokens).cached_tokens > 500 - 64


def test_continuations_that_are_scored_share_their_context():
    sim = Simulation(states=9)
    scored = [sim.add(prompt, 0, wants=Wants(alternatives=0, scored_from=len(CONTEXT))) for prompt in questions(3)]
    with mock.patch("pagedllm.engine.requests.findings.Findings.take"):
        sim.finish()
    assert [request.cached_tokens for request in scored] == [0, len(CONTEXT) - PAGE, len(CONTEXT) - PAGE]


def test_no_state_is_saved_among_tokens_that_see_each_other():
    sim, prompt = Simulation(states=9), CONTEXT[:21]
    (span,) = (source := source_of(prompt, image=4)).columns.spans
    requests = [sim.add(tokens, 1, source=source) for tokens in ([*prompt[: span.end], 60], prompt)]
    sim.finish()
    assert requests[1].cached_tokens == span.start // PAGE * PAGE > 0


def test_states_give_way_and_preempt_nobody():
    sim = Simulation(pages=2 * 10, states=9)
    requests = [sim.add([index] * 9, 32) for index in range(2)]
    sim.finish()
    assert sim.counters.preemptions == 0
    for request in requests:
        assert_right(request)


def test_the_states_of_a_large_batch_take_a_tenth_of_the_limit_at_most():
    sim, most = Simulation(pages=4000, seats=100, budget=1000, states=100), 0
    requests = [sim.add([index] * 5, 12) for index in range(100)]
    while sim.scheduler.has_work:
        sim.step()
        most = max(most, sum(len(sim.scheduler.tables.states.pages_of(request)) for request in requests))
    assert most == 400
    assert sim.allocator.total <= 1024


def test_a_request_that_fills_the_pool_does_without_a_state():
    sim = Simulation(pages=10, states=9)
    sim.answer(CONTEXT[:9])
    assert sim.answer(CONTEXT[:39]).cached_tokens == 0


def logprobs(llm, rows, tokens=4):
    outputs = llm.generate(tiny.as_prompts(rows), tiny.greedy(tokens, logprobs=tiny.VOCAB))
    return torch.cat([tiny.table(output.outputs[0].logprobs) for output in outputs])


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "granitemoehybrid"])
def test_questions_and_turns_give_stocks_logits_from_saved_states(name, device):
    model, rows = architectures.build(name).to(device), tiny.prompts(5, 20, 9, shared=50)
    llm = LLM(model)

    outputs = tiny.assert_logits_are_stocks(llm, model, rows, 30)
    turn = [*rows[1], *outputs[1].outputs[0].token_ids, 5, 6]
    outputs += tiny.assert_logits_are_stocks(llm, model, [turn], 4)

    assert [output.num_cached_tokens for output in outputs] == [0, 48, 48, 96]


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_a_hit_changes_no_bit(name):
    model, rows = architectures.build(name).bfloat16(), tiny.prompts(5, 20, 9, shared=50)
    llm = LLM(model, batch_invariant=True, enable_prefix_caching=False)
    expected = logprobs(llm, rows)
    llm = LLM(model, enable_prefix_caching=True)
    for _ in range(2):
        assert torch.equal(logprobs(llm, rows), expected)
    assert llm.stats().cached_tokens == 4 * 48 + 64


def test_no_state_outlives_an_edit_of_the_weights_or_comes_from_an_edit_that_was_undone():
    model, (row,) = architectures.build("lfm2"), tiny.prompts(40)
    weight, llm = model.model.layers[0].conv.in_proj.weight.data, LLM(model)
    tiny.assert_logits_are_stocks(llm, model, [row], 20)
    weight.neg_()
    assert tiny.assert_logits_are_stocks(llm, model, [row], 2)[0].num_cached_tokens == 0

    stream = llm.stream({"prompt_token_ids": row}, tiny.greedy(80))
    deltas = [next(stream)]
    weight.mul_(2)
    deltas += stream
    weight.div_(2)
    turn = row + [token for delta in deltas for token in delta.outputs[0].token_ids]
    assert tiny.assert_logits_are_stocks(llm, model, [turn], 2)[0].num_cached_tokens <= 32


def test_beams_start_from_a_saved_state():
    model, inputs = architectures.build("lfm2"), tiny.padded(tiny.prompts(40))
    for _ in range(2):
        tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=12, num_beams=3)
    assert pagedllm.stats(model).cached_tokens == 32
