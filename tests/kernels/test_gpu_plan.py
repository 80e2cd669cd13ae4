"""How attention's work is dealt out, for Llama-3-8B's heads on an H100."""

import itertools
import random

import pytest
import torch

from kernel_cases import IMPLEMENTATIONS, int32_views, load_implementation
from pagedllm_kernels import AttentionBatch, SharedPrefixes

HEADS, KV_HEADS, HEAD_DIM, ROWS = 32, 8, 128, 64
GROUP, WAVE = HEADS // KV_HEADS, 2 * 132 // KV_HEADS
LONG = 32768


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def deal(request):
    """A function from each request's tokens and context to the plan, and each owner's parts. It audits the plan."""
    _, device = load_implementation(request.param)
    from pagedllm_kernels.gpu.plan import Demand, make_plan

    def deal(requests, graph_tokens=None, window=2**30, groups=()):
        """`groups` are each a prefix's length and its members."""
        counts, lengths = map(list, zip(*requests, strict=True))
        starts, prefixes = [0, *itertools.accumulate(counts)], torch.zeros(len(counts))
        for length, members in groups:
            prefixes[members] = length
        sizes, members = [len(members) for _, members in groups], [i for _, members in groups for i in members]
        columns = starts, lengths, lengths, prefixes.tolist(), members, [0, *itertools.accumulate(sizes)]
        views = int32_views(*map(torch.tensor, columns), device=device)
        shared = SharedPrefixes(*views[3:]) if groups else None
        batch = AttentionBatch(*views[:3], views[2][:, None], graph_tokens or max(counts), shared)
        plan = make_plan(batch, graph_tokens or starts[-1], Demand(GROUP, ROWS, WAVE, window, False, bool(groups)))
        return plan, audit(plan, counts + sizes, starts, groups)

    return deal


def audit(plan, counts, starts, groups):
    """Each part of each tile has one task, no two results have the same place, and merges read what was written."""
    tasks = [task for task in plan.tasks.tolist() if task[0] >= 0]
    parts, first_places = ({task[0]: task[field] for task in tasks} for field in (3, 4))
    assert sorted(tasks) == [
        [owner, row, part, parts[owner], first_places[owner]]
        for owner, count in enumerate(counts)
        for row in range(0, count * GROUP, ROWS)
        for part in range(parts[owner])
    ]
    requests, members = len(starts) - 1, {member for _, members in groups for member in members}
    placed = [owner for owner in parts if parts[owner] > 1 or owner in members or owner >= requests]
    assert placed == [owner for owner in parts if first_places[owner] >= 0]
    places = [first_places[owner] + index for owner in placed for index in range(counts[owner] * parts[owner])]
    assert len(set(places)) == len(places)
    assert set(places) <= set(range(plan.places))
    assert sorted(merge for merge in plan.merges.tolist() if merge[0] >= 0) == sorted(
        [starts[owner] + i, first_places[owner] + i * parts[owner], parts[owner], owner if owner in members else -1]
        for owner in placed
        if owner < requests
        for i in range(counts[owner])
    )
    for owner, (_, members) in enumerate(groups, requests):
        expected = [[first_places[owner] + i * parts[owner], parts[owner]] for i in range(len(members))]
        assert plan.prefixes[members].tolist() == expected
    return [parts.get(owner, 0) for owner in range(len(counts))]


def scratch_bytes(plan):
    return plan.places * HEADS * HEAD_DIM * 4


def test_one_long_context_among_short_ones_is_cut_and_starts_first(deal):
    requests = [(1, 500)] * 100 + [(1, LONG)] + [(1, 500)] * 155

    plan, parts = deal(requests)

    assert parts[:100] + parts[101:] == [1] * 255
    assert 500 <= LONG / parts[100] <= 3 * 500
    assert plan.tasks[: parts[100], 0].tolist() == [100] * parts[100]
    assert scratch_bytes(plan) < 3 * 2**20


@pytest.mark.parametrize(("requests", "each"), [(1, 33), (3, 11), (16, 2), (64, 1)])
def test_equal_contexts_are_cut_only_until_they_fill_the_chip(deal, requests, each):
    assert deal([(1, LONG)] * requests)[1] == [each] * requests


def test_a_short_context_or_a_narrow_window_is_not_cut(deal):
    assert deal([(1, 200)])[1] == deal([(1, LONG)], window=200)[1] == [1]


@pytest.mark.parametrize(("tokens", "requests"), [(16, 16), (512, 256)])
def test_drafts_in_a_padded_graph_fill_the_chip_and_empty_requests_get_nothing(deal, tokens, requests):
    plan, parts = deal([(5, LONG)] + [(0, 0)] * (requests - 1), graph_tokens=tokens)

    assert parts[0] >= WAVE
    assert not any(parts[1:])
    assert scratch_bytes(plan) < 9 * 2**20


def test_a_long_decode_is_cut_beside_a_large_prompt(deal):
    plan, (decode, prompt) = deal([(1, LONG), (4096, 4096)])

    assert prompt == 1
    assert LONG / decode <= 1.25 * 4096
    assert scratch_bytes(plan) < 9 * 2**20


def test_a_long_shared_prefix_is_cut_and_a_short_one_is_not(deal):
    requests = [(1, LONG + 9)] * 2 + [(1, 300)] * 38

    *own, long, short = deal(requests, groups=[(LONG, [1, 0]), (160, list(range(2, 40)))])[1]

    assert long >= WAVE
    assert [*own, short] == [1] * 41


def test_more_requests_and_tiles_than_the_planner_takes_at_once(deal):
    parts = deal([(1, 10 * LONG), *[(1, 9)] * 256, (4200, 4200), (2, 10 * LONG)])[1]

    assert parts[0] == parts[-1] > 10


@pytest.mark.parametrize("seed", range(20))
def test_the_budgets_hold_for_any_lengths(deal, seed):
    pick = random.Random(seed)
    counts = [pick.choice([1, 1, 1, 2, 16, 17, 100]) for _ in range(pick.randint(1, 8))]
    requests = [(count, count + pick.choice([512, 3000, LONG, 2**20])) for count in counts]
    members = [index for index, count in enumerate(counts) if count == 1]

    deal(requests, groups=[(512, members)] if members and seed % 2 else ())
