"""What the CPU's attention does beyond the contract: splitting contexts among threads, and reading prefixes once."""

from dataclasses import replace

import pytest
import torch

from kernel_cases import CPU, int32_views
from pagedllm_kernels import AttentionBatch, SharedPrefixes, cpu, reference
from pagedllm_kernels.cpu.prefixes import Plan

HEADS, KV_HEADS, DIM, PAGES = 6, 2, 32, 50


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(7)
    yield
    torch.set_num_threads(before)


def inputs(query_lengths, lengths):
    torch.manual_seed(0)
    caches = [cache.normal_() for cache in cpu.new_cache(2 * PAGES, KV_HEADS, 16, DIM, DIM, torch.float32, CPU)]
    starts = torch.tensor([0, *query_lengths]).cumsum(0)
    views = int32_views(
        starts, torch.tensor(lengths), torch.arange(2), torch.randperm(2 * PAGES).view(2, -1), device=CPU
    )
    return torch.randn(sum(query_lengths), HEADS, DIM), caches, AttentionBatch(*views, max(query_lengths))


@pytest.mark.parametrize("window", [None, 3, 300])
@pytest.mark.parametrize(("query_lengths", "lengths"), [((1, 1), (790, 1)), ((16, 5), (601, 70))])
def test_a_long_context_is_split_among_threads_unless_invariant(many_threads, query_lengths, lengths, window):
    query, caches, batch = inputs(query_lengths, lengths)

    actual = cpu.paged_attention(query, *caches, batch, 0.4, window)

    torch.testing.assert_close(actual, reference.paged_attention(query, *caches, batch, 0.4, window))
    assert Plan(batch, len(query), HEADS, KV_HEADS, DIM, invariant=False).has_prefixes
    assert not Plan(batch, len(query), HEADS, KV_HEADS, DIM, invariant=True).has_prefixes


def test_a_shared_prefix_is_read_through_one_page_table(many_threads):
    query, caches, batch = inputs((1, 1), (700, 641))
    own_pages = batch.page_table[1].clone()
    batch.page_table[1, :40] = batch.page_table[0, :40]
    expected = reference.paged_attention(query, *caches, batch, 0.4)
    batch.page_table[1] = own_pages
    shared = SharedPrefixes(*int32_views(*map(torch.tensor, ([640, 640], [0, 1], [0, 2])), device=CPU))

    actual = cpu.paged_attention(query, *caches, replace(batch, shared=shared), 0.4)

    torch.testing.assert_close(actual, expected)
    assert not Plan(replace(batch, shared=shared), 2, HEADS, KV_HEADS, DIM, invariant=True).has_prefixes
