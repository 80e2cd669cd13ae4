"""A huge offline batch beside an interactive caller."""

import tracemalloc

import pytest

import tiny
from gate import gate
from pagedllm import LLM
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Extension
from simulation import Simulation, assert_right


def steps_until(sim, condition):
    steps = 0
    while not condition():
        sim.step()
        steps += 1
    return steps


@pytest.mark.parametrize("pages", [1000, 40], ids=["no seat", "no page"])
def test_a_new_call_is_answered_at_once_though_a_batch_of_long_answers_fills_the_engine(pages):
    sim = Simulation(pages)
    batch = [sim.add([index % 50, index // 50], 100) for index in range(1000)]
    for _ in range(30):
        sim.step()

    interactive = sim.add([9] * 10, 20, call=1)

    assert steps_until(sim, lambda: interactive.ended) <= 23
    assert_right(interactive)
    steps_until(sim, lambda: batch[20].ended)
    for request in batch[:21]:
        assert_right(request)


@pytest.mark.parametrize("limit", [{"pages": 150}, {"seats": 2}], ids=["pages", "seats"])
def test_a_stalled_caller_does_not_keep_a_new_call_waiting_behind_a_long_answer(limit):
    sim = Simulation(**limit)
    stalled = sim.add([1] * 360, 0, extension=Extension())
    steps_until(sim, lambda: stalled.ended)
    long = sim.add([2], 200, call=1)
    sim.step()

    new = sim.add([3] * 300, 2, call=2)

    assert steps_until(sim, lambda: new.ended) < 120
    assert_right(new)
    assert long.status is Status.LIVE


def test_calls_take_turns():
    sim = Simulation(seats=1)
    requests = [sim.add([call], 1, call) for call in (0, 0, 0, 1, 1, 2)]
    order = []
    while sim.scheduler.has_work:
        sim.step()
        order += [request for request in requests if request.ended and request not in order]
    assert [request.call for request in order] == [0, 1, 2, 0, 1, 0]


def test_a_callers_own_loop_keeps_its_seat_between_tokens():
    sim = Simulation()
    last = sim.add([1, 2], 0, call=1, extension=Extension())
    for index in range(100):
        sim.add([index], 200)
    for call in range(2, 20):
        assert steps_until(sim, lambda: last.ended) == 1  # noqa: B023
        sim.step()
        last.extension.heirs = 1
        last = sim.add([*last.tokens, 3], 0, call, extension=Extension(last, len(last.tokens)))
    assert sim.counters.preemptions == 0


def test_a_waiting_prompt_takes_little_more_memory_than_its_text():
    llm, count = LLM(tiny.model(), tiny.tokenizer(), max_num_seqs=4), 3000
    params = tiny.greedy(500, ignore_eos=False, structured_outputs={"regex": "[a-z]+"}, stop="zz")
    llm.generate("warm", tiny.greedy(1, structured_outputs={"regex": "a"}))
    taken = []

    def measure():
        assert held.reached.wait(60)
        taken.extend((tracemalloc.get_traced_memory()[0], llm.stats()))
        llm.close()

    tracemalloc.start()
    try:
        with gate() as held, tiny.meanwhile(measure, held.opened.set):
            llm.generate([f"prompt {index}" for index in range(count)], params, return_exceptions=True)
    finally:
        tracemalloc.stop()

    assert taken[0] / count < 3000
    assert (taken[1].waiting, taken[1].pages_in_use) == (count - 4, 4)
