"""Which pages go to the host tier, and when they come back."""

import pytest

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.allocator import PageAllocator
from pagedllm.engine.pages.host_tier import HostTier
from pagedllm.step import Changes
from simulation import PAGE, Simulation, assert_right


def prompt(first, pages=2):
    return [first] * (pages * PAGE + 1)


def test_the_least_recently_used_pages_leave_the_tier_first():
    sim = Simulation(pages=3, host_rows=6)
    for first in (1, 2, 3, 1, 4, 5):
        sim.answer(prompt(first))
    tier = sim.allocator.tier
    assert len(tier) == 6
    assert [sim.answer(prompt(first)).cached_tokens for first in (1, 2)] == [2 * PAGE, 0]


def test_a_page_that_the_tier_still_has_is_not_copied_again():
    sim = Simulation(pages=3, host_rows=100)
    for first in (1, 2) * 5:
        sim.answer(prompt(first))
    assert (sim.counters.offloaded_pages, sim.counters.reloaded_pages) == (4, 16)


def test_a_tier_that_is_too_small_for_a_prompt_keeps_its_start():
    sim = Simulation(pages=11, host_rows=4)
    sim.answer(prompt(1, 10))
    sim.answer(prompt(2, 10))
    assert sim.answer(prompt(1, 10)).cached_tokens == 4 * PAGE


def test_requests_that_hit_together_bring_a_page_back_once():
    sim = Simulation(pages=6, host_rows=100)
    for first in (1, 2, 3):
        sim.answer(prompt(first))
    requests = [sim.add(prompt(1), 1) for _ in range(3)]
    assert sim.step() == [1, 1, 1]
    assert sim.counters.reloaded_pages == 2
    for request in requests:
        assert_right(request)


@pytest.mark.parametrize("states", [0, 9])
def test_a_long_prefix_comes_back_a_part_each_step_while_others_decode(states):
    sim = Simulation(pages=110, budget=8, host_rows=1000, states=states)
    for first in (1, 2):
        sim.answer(prompt(first, 100))
    decoding = sim.add([3], 30)
    sim.step()
    long = sim.add(prompt(1, 100), 1)

    while not long.ended:
        reloaded, drawn = sim.counters.reloaded_pages, decoding.generated
        sim.step()
        assert sim.counters.reloaded_pages - reloaded <= 4 * 8 // PAGE
        assert decoding.generated == drawn + 1

    assert long.cached_tokens == 100 * PAGE
    assert_right(long)


def test_nothing_is_loaded_into_a_page_that_was_evicted_again_before_its_step():
    allocator = PageAllocator(1, tier=HostTier(1, Counters()))
    allocator.publish(b"key", page := allocator.take())
    allocator.release([page])
    allocator.release([allocator.take()])
    allocator.release(allocator.fetch([b"key"]))

    assert allocator.take() == page
    allocator.tier.add_to(changes := Changes(1))
    assert (changes.imports, b"key" in allocator.tier) == ([], True)


def test_forgetting_the_cache_empties_the_tier():
    sim = Simulation(pages=3, host_rows=100)
    for first in (1, 2):
        sim.answer(prompt(first))
    sim.forget()
    assert (len(sim.allocator.tier), sim.answer(prompt(1)).cached_tokens) == (0, 0)
