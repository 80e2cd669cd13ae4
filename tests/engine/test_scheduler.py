import random
from array import array
from collections import deque

import pytest

from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Extension
from pagedllm.step import Sampling
from simulation import PAGE, Simulation, assert_right, next_token, source_of, text_of


def test_a_fourth_request_starts_in_the_step_after_the_shortest_ends():
    sim = Simulation(seats=3)
    *_, short, fourth = (sim.add([index] * 5, length) for index, length in enumerate((50, 200, 10, 30)))
    for _ in range(10):
        assert short.status is Status.LIVE
        sim.step()
    assert (short.status, fourth.generated) == (Status.COMPLETE, 0)

    assert len(sim.step()) == 3
    assert fourth.generated == 1


def test_a_long_prompt_is_chunked_into_steps_that_also_decode():
    sim = Simulation(budget=16)
    sim.add([1], 20)
    sim.step()
    sim.add(range(40), 1)

    assert [sim.step() for _ in range(3)] == [[1, 15], [1, 15], [1, 10]]


def test_pages_are_taken_on_demand():
    sim = Simulation()
    request = sim.add(range(PAGE), 500)
    held = [sim.step() and len(request.pages) for _ in range(PAGE + 2)]
    assert held == [1, 2, 2, 2, 2, 3]
    assert sim.allocator.total == 4


@pytest.mark.parametrize("budget", [7, 1000])
def test_a_prefix_that_waiting_requests_share_is_computed_once(budget):
    sim = Simulation(budget=budget)
    requests = [sim.add([*range(40), 100 + index], 1) for index in range(6)]
    sim.finish()
    assert sim.computed == 40 + 6
    for request in requests:
        assert_right(request)


def test_waiting_for_a_prefix_does_not_hold_up_other_prompts():
    sim = Simulation(budget=1000)
    for first in (1, 1, 2, 2):
        sim.add([first] * 9, 5)
    assert [len(sim.step()) for _ in range(2)] == [2, 4]


@pytest.mark.parametrize(("length", "cached"), [(2 * PAGE - 1, PAGE), (2 * PAGE, PAGE), (2 * PAGE + 1, 2 * PAGE)])
def test_a_cached_prompt_still_computes_its_last_token(length, cached):
    sim = Simulation()
    for _ in range(2):
        request = sim.add(range(length), 3)
        sim.finish()
    assert request.cached_tokens == cached
    assert_right(request)


def test_a_page_is_shared_only_after_the_same_tokens_and_salt():
    sim = Simulation()
    sim.add([1] * PAGE + [2] * PAGE + [3], 1)
    sim.finish()
    moved = sim.add([2] * PAGE + [3], 1)
    salted = sim.add([1] * PAGE + [3], 1, salt=b"other")
    sim.finish()
    assert (moved.cached_tokens, salted.cached_tokens) == (0, 0)


def test_cached_pages_grow_the_pool_to_a_tenth_and_the_least_recently_used_go():
    sim = Simulation(pages=100)

    def cached_tokens(first):
        request = sim.add([first] * (PAGE + 1), 1)
        sim.finish()
        return request.cached_tokens

    for first in range(1, 30):
        cached_tokens(first)
        cached_tokens(0)
    assert sim.allocator.total == 10
    assert [cached_tokens(first) for first in (0, 29, 1)] == [PAGE, PAGE, 0]


def test_the_newest_request_is_preempted_and_the_oldest_never_waits():
    sim = Simulation(pages=8)
    oldest, newest = sim.add([1] * 8, 24), sim.add([2] * 8, 24)
    for _ in range(24):
        sim.step()
    assert oldest.status is Status.COMPLETE
    assert sim.counters.preemptions == 1
    sim.finish()
    assert_right(newest)


def test_a_request_cancelled_in_flight_keeps_its_pages_until_the_result():
    sim = Simulation()
    request = sim.add(range(6), 9)
    plan = sim.scheduler.plan({})
    sim.scheduler.cancel(request)
    assert sim.allocator.in_use == 2
    assert sim.scheduler.record(sim.run(plan)) == []
    assert sim.allocator.in_use == 0


def test_a_caller_hears_of_the_end_only_when_the_step_planned_past_it_is_back():
    sim = Simulation()
    request = sim.add([1], 9, stop_tokens=frozenset([next_token([1])]))
    first, second = (sim.run(sim.scheduler.plan({})) for _ in range(2))
    assert (sim.scheduler.record(first), sim.scheduler.record(second)) == ([], [request])
    assert (request.generated, sim.counters.generated_tokens, sim.allocator.in_use) == (1, 1, 0)


def guess(request, rng):
    """A draft that is right at first."""
    tokens = list(request.tokens)
    for _ in range(rng.randint(1, min(6, request.draft_room))):
        tokens.append(next_token(text_of(request, tokens)) if rng.random() < 0.7 else 0)
    return array("i", tokens[len(request.tokens) :])


def under_load(sim, rng, outstanding):
    """Requests come and are cancelled at random. Some go on from an earlier answer."""
    stems = [rng.choices(range(50), k=30) for _ in range(3)]
    requests, results, ended = [], deque(), []
    for _ in range(20_000):
        if len(requests) < 40 and rng.random() < 0.3:
            prompt = [*rng.choice(stems)[: rng.randint(0, 30)], rng.randrange(50)]
            past = rng.random() < 0.2
            kinds = [rng.randint(1, most) * (rng.random() < 0.3) for most in (5, 2, 20)]
            source = source_of(prompt, *kinds[:2], kinds[2] * past)
            if ended and rng.random() < 0.3 and len((last := rng.choice(ended[-3:])).tokens) < 40:
                prompt, source, past = [*last.tokens, 1], last.spec.source, last.spec.wants.past
            sampling = Sampling(repetition_penalty=2.0 if rng.random() < 0.1 else 1.0)
            more = {"sampling": sampling, "stop_tokens": frozenset([7]), "streams": rng.random() < 0.2}
            requests.append(
                sim.add(prompt, rng.randint(1, 61 - max(31, len(prompt))), source=source, past=past, **more)
            )
        if requests and rng.random() < 0.02:
            sim.scheduler.cancel(rng.choice(requests))
        if rng.random() < 0.005:
            sim.forget()
        guessable = () if results or sim.capacity.state_pages else sim.scheduler.running
        guessed = [request for request in guessable if request.draft_room and rng.random() < 0.3]
        plan = sim.scheduler.plan({r: guess(r, rng) for r in guessed}) if sim.scheduler.can_plan_ahead else None
        if plan is not None:
            results.append(sim.run(plan))
        if results and (plan is None or len(results) == outstanding):
            ended += [request for request in sim.record(results.popleft()) if request.ended]
        if len(requests) == 40 and not sim.scheduler.has_work:
            break
    return requests, ended


@pytest.mark.parametrize("outstanding", [1, 2, 3])
@pytest.mark.parametrize("seed", range(36))
def test_any_load_gives_right_answers_and_leaks_nothing(seed, outstanding):
    rng, caching = random.Random(seed), seed % 5 > 0
    windows, states, host_rows = rng.choice([(None,), (None, 6)]), [0, 0, 3, 9][seed // 2 % 4], [0, 5, 200][seed % 3]
    pages = (rng.randint(16, 30) + 30 * (seed % 2)) * len(windows)
    sim = Simulation(pages, rng.randint(2, 8), rng.choice([3, 16, 64]), caching, windows, states, host_rows)

    requests, ended = under_load(sim, rng, outstanding)

    assert sim.counters.reloaded_pages or not (caching and host_rows == 200)
    assert sim.restored or not (caching and states and seed % 2)
    assert sorted(map(id, ended)) == sorted(id(r) for r in requests if r.status is not Status.CANCELLED)
    assert sim.counters.generated_tokens == sum(request.generated for request in requests)
    assert not sim.scheduler.has_work
    assert sim.allocator.in_use == 0
    for request in requests:
        if request.status is not Status.CANCELLED:
            assert_right(request)


@pytest.mark.parametrize("seed", range(30))
def test_forks_of_parked_requests_see_their_own_tokens_whatever_else_runs(seed):
    rng = random.Random(seed)
    sim = Simulation(rng.choice([16, 24, 1000]), rng.randint(2, 6), rng.choice([3, 64]), caching=seed % 3 > 0)
    others, parents = [], [sim.add(rng.choices(range(50), k=9), 0, extension=Extension())]
    for _ in range(25):
        if rng.random() < 0.3:
            others.append(sim.add([*parents[0].tokens[: rng.randint(0, 20)], 1], rng.randint(1, 20)))
        while any(parent.status is Status.LIVE for parent in parents):
            sim.step()
        for parent in parents:
            assert parent.found.logits[-1] == list(parent.tokens)

        children = []
        for parent in rng.choices(parents, k=3):
            inherited = max(1, len(parent.tokens) - rng.choice([0, 0, 0, 1, 5]))
            parent.extension.heirs += 1
            tokens = [*parent.tokens[:inherited], *rng.choices(range(50), k=rng.randint(1, 2))]
            children.append(sim.add(tokens, 0, extension=Extension(parent, inherited)))
        for parent in parents:
            if not parent.extension.heirs:
                sim.scheduler.cancel(parent)
        parents = children

    for parent in parents:
        sim.scheduler.cancel(parent)
    for parked in list(sim.scheduler.parked):
        sim.scheduler.cancel(parked)
    sim.finish()
    for request in others:
        assert_right(request)
