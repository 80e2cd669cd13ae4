"""Dealing a step's attention out to programs, on the device, by the length of each context.

An *owner* is a request, or a group of requests reading their shared prefix. Its work is its tiles of rows times
its keys. The host fixes two budgets from shapes: spare programs, and *places*, each of which holds one token's
result for one part of its context. An owner gets the share of both that it has of the step's work, and is cut
into as many parts as that pays for. So the budgets hold for any contexts, and parts are about equally long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch, SharedPrefixes
from pagedllm_kernels.gpu.tiles import tiles_in

_MOST_PARTS = tl.constexpr(128)
# A shorter part would end before its pipeline of loads had filled.
_LEAST_PART_KEYS = tl.constexpr(128)
# A step that fills the chip several times over is cut finer, so that no long part runs on alone at its end.
_MOST_WAVES = 4
# Places suffice for one wave of programs with this many rows each.
_ROWS_WITH_PLACES = 64
_AT_ONCE = tl.constexpr(256)
TASK_FIELDS, MERGE_FIELDS = tl.constexpr(5), tl.constexpr(4)


class Demand(NamedTuple):
    """All that a plan depends on, besides the step's lengths. Layers that agree in it can share a plan."""

    group: int  # query heads for each KV head
    tile_rows: int
    wave: int  # programs for each KV head that fill the chip once; 0 to cut nothing
    window: int
    chunked: bool
    shared: bool


class Plan(NamedTuple):
    """A token's parts have consecutive places, and an owner's tokens follow each other."""

    # [programs for each KV head, 5]: owner, first row, part, parts, and the owner's first place, which is negative
    # if it writes straight to the output. Groups are numbered after the requests. A spare task's owner is negative.
    tasks: Tensor
    # [tokens that may have parts, 4]: token, first place, parts, and its request if it has a shared prefix, else -1.
    # A spare one's token is negative.
    merges: Tensor
    prefixes: Tensor  # [requests, 2]: the first place and the parts of a member's prefix
    places: int


def prefixes_of(batch: AttentionBatch) -> SharedPrefixes:
    # The stand-ins are never read, but None would be compiled anew.
    return batch.shared or SharedPrefixes(*[batch.query_starts] * 3)


def make_plan(batch: AttentionBatch, tokens: int, demand: Demand) -> Plan:
    group, rows, wave = demand.group, demand.tile_rows, demand.wave
    requests, shared = batch.table_rows.shape[0], prefixes_of(batch)
    groups, members = (shared.starts.shape[0] - 1, requests) if demand.shared else (0, 0)
    tiles = _most_tiles(requests, tokens * group, batch.max_query_length * group, rows)
    tiles += _most_tiles(groups, members * group, members * group, rows)
    programs = min(wave * _MOST_WAVES, wave * tiles_in(tiles, max(wave, 1)), tiles * _MOST_PARTS.value)
    places = min(wave * _ROWS_WITH_PLACES // group, programs * max(batch.max_query_length, members))
    tables = (
        # An owner that is cut has a tile among `tiles` already.
        batch.query_starts.new_empty(tiles + max(programs - 1, 0), TASK_FIELDS.value),
        batch.query_starts.new_empty(min(tokens, places // 2 + members), MERGE_FIELDS.value),
        batch.query_starts.new_empty(members, 2),
    )
    with torch.cuda.device_of(batch.query_starts):
        _plan_kernel[(requests + groups,)](
            *tables,
            *(batch.query_starts, batch.context_lengths, *shared),
            *(requests, demand.window, group, rows, programs, places, tables[0].shape[0], tables[1].shape[0]),
            CHUNKED=demand.chunked,
            num_warps=4,
        )
    # Even uncut, a member has one place for its prefix and one for the rest.
    return Plan(*tables, places + 2 * members)


def _most_tiles(owners: int, rows: int, most_rows: int, tile_rows: int) -> int:
    """Each owner may leave one tile part-filled."""
    return min(owners * tiles_in(most_rows, tile_rows), (rows + owners * (tile_rows - 1)) // tile_rows)


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lengths",
        "prefix_lengths",
        "members",
        "group_starts",
        "requests",
        "window",
        "group",
        "tile_rows",
        "programs",
        "places",
        "task_count",
        "merge_count",
    ]
)
def _plan_kernel(
    tasks: tl.tensor,
    merges: tl.tensor,
    prefixes: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    prefix_lengths: tl.tensor,
    members: tl.tensor,
    group_starts: tl.tensor,
    requests: tl.tensor,
    window: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    programs: tl.tensor,
    places: tl.tensor,
    task_count: tl.tensor,
    merge_count: tl.tensor,
    CHUNKED: tl.constexpr,
) -> None:
    """Each program works the whole deal out and writes one owner's entries, so none reads what another wrote."""
    owner, lanes = tl.program_id(0), tl.arange(0, _AT_ONCE)
    zeros = tl.full([_AT_ONCE], 0, tl.int32)
    works = zeros.to(tl.int64)
    for base in range(0, tl.num_programs(0), _AT_ONCE):
        owners = base + lanes
        counts, keys, shared = _measure(
            owners, query_starts, context_lengths, prefix_lengths, members, group_starts, requests, window, CHUNKED
        )
        works += tl.cdiv(counts * group, tile_rows).to(tl.int64) * keys
    work = tl.maximum(tl.sum(works), 1).to(tl.float32)

    own_counts, own_parts, own_shared = zeros, zeros, zeros
    all_tasks, cut_tasks, earlier_tasks, earlier_cut_tasks = zeros, zeros, zeros, zeros
    all_merges, earlier_merges, earlier_places = zeros, zeros, zeros
    for base in range(0, tl.num_programs(0), _AT_ONCE):
        owners = base + lanes
        counts, keys, shared = _measure(
            owners, query_starts, context_lengths, prefix_lengths, members, group_starts, requests, window, CHUNKED
        )
        tiles = tl.cdiv(counts * group, tile_rows)
        # The halves keep rounding from costing a whole part, and are too small to overspend a budget.
        budget = tl.minimum(programs + 0.5, (places + 0.5) * tiles / tl.maximum(counts, 1))
        paid = (keys * budget / work).to(tl.int32)
        parts = tl.maximum(tl.minimum(tl.minimum(paid, keys // _LEAST_PART_KEYS), _MOST_PARTS), 1)
        placed = tl.where((parts > 1) | shared, counts, 0)
        merged, cut = tl.where(owners < requests, placed, 0), tl.where(parts > 1, tiles * parts, 0)
        # The longest programs should start first. So those that were cut lead, and then the last owners: prefixes,
        # and the prompts that follow a step's decoding requests.
        own, earlier = (owners == owner).to(tl.int32), (owners > owner).to(tl.int32)
        own_counts += own * counts
        own_parts += own * parts
        own_shared += own * shared.to(tl.int32)
        all_tasks += tiles * parts
        cut_tasks += cut
        earlier_tasks += earlier * tiles * parts
        earlier_cut_tasks += earlier * cut
        all_merges += merged
        earlier_merges += earlier * merged
        earlier_places += earlier * placed * parts

    if owner == 0:
        _mark_spare(tasks, tl.sum(all_tasks), task_count, TASK_FIELDS)
        _mark_spare(merges, tl.sum(all_merges), merge_count, MERGE_FIELDS)
    count, part_count, is_shared = tl.sum(own_counts), tl.sum(own_parts), tl.sum(own_shared) > 0
    has_places = (part_count > 1) | is_shared
    first_place = tl.where(has_places, tl.sum(earlier_places), -1)
    first_task = tl.sum(tl.where(part_count > 1, earlier_cut_tasks, cut_tasks + earlier_tasks - earlier_cut_tasks))
    first_merge = tl.sum(earlier_merges)

    tile_count = tl.cdiv(count * group, tile_rows)
    for base in range(0, tile_count * part_count, _AT_ONCE):
        numbers = base + lanes
        task, live = tasks + (first_task + numbers) * TASK_FIELDS, numbers < tile_count * part_count
        tl.store(task, owner, mask=live)
        # A request's last tiles see the most keys.
        tl.store(task + 1, (tile_count - 1 - numbers // part_count) * tile_rows, mask=live)
        tl.store(task + 2, numbers % part_count, mask=live)
        tl.store(task + 3, part_count, mask=live)
        tl.store(task + 4, first_place, mask=live)
    for base in range(0, tl.where(has_places, count, 0), _AT_ONCE):
        numbers = base + lanes
        live, token_places = numbers < count, first_place + numbers * part_count
        if owner < requests:
            merge = merges + (first_merge + numbers) * MERGE_FIELDS
            tl.store(merge, tl.load(query_starts + owner) + numbers, mask=live)
            tl.store(merge + 1, token_places, mask=live)
            tl.store(merge + 2, part_count, mask=live)
            tl.store(merge + 3, tl.where(is_shared, owner, -1), mask=live)
        else:
            member = tl.load(members + tl.load(group_starts + owner - requests) + numbers, mask=live, other=0)
            tl.store(prefixes + 2 * member, token_places, mask=live)
            tl.store(prefixes + 2 * member + 1, part_count, mask=live)


@triton.jit
def _measure(
    owners: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    prefix_lengths: tl.tensor,
    members: tl.tensor,
    group_starts: tl.tensor,
    requests: tl.tensor,
    window: tl.tensor,
    CHUNKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each owner's tokens, the keys that its middle token reads, and whether it has to do with a shared prefix."""
    groups = tl.num_programs(0) - requests
    is_request, is_group = owners < requests, (owners >= requests) & (owners < requests + groups)
    counts = tl.load(query_starts + owners + 1, mask=is_request, other=0)
    counts -= tl.load(query_starts + owners, mask=is_request, other=0)
    first_member = tl.load(group_starts + owners - requests, mask=is_group, other=0)
    counts += tl.load(group_starts + owners - requests + 1, mask=is_group, other=0) - first_member
    request = tl.where(is_group, tl.load(members + first_member, mask=is_group & (counts > 0), other=0), owners)
    prefix = tl.load(prefix_lengths + request, mask=tl.minimum(counts, groups) > 0, other=0)
    middle = tl.maximum(tl.load(context_lengths + owners, mask=is_request, other=0) - 1 - counts // 2, 0)
    keys = tl.where(is_group, prefix, tl.minimum(middle + 1, reach(middle, window, CHUNKED)) - prefix)
    return counts, keys, prefix > 0


@triton.jit
def _mark_spare(table: tl.tensor, first: tl.tensor, count: tl.tensor, FIELDS: tl.constexpr) -> None:
    for base in range(first, count, _AT_ONCE):
        numbers = base + tl.arange(0, _AT_ONCE)
        tl.store(table + numbers * FIELDS, -1, mask=numbers < count)


@triton.jit
def reach(positions: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    """How many keys a token sees, its own included, if there are so many."""
    return positions % window + 1 if CHUNKED else window
