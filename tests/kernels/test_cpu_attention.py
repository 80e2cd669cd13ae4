"""What the CPU's attention does beyond the contract: a row has the same bits however a step comes to compute it."""

from dataclasses import dataclass, replace

import pytest
import torch

from kernel_cases import CPU, int32_views
from pagedllm_kernels import FP8, AttentionBatch, SharedPrefixes, cpu, reference
from pagedllm_kernels.cpu.prefixes import Plan

HEADS, KV_HEADS = 6, 2
LENGTH = 700


@dataclass(frozen=True)
class Layer:
    dtype: torch.dtype = torch.float32
    key_dim: int = 32
    value_dim: int = 32
    page_size: int = 16
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: bool = False
    slopes: bool = False
    latent: bool = False


LAYERS = {
    "plain": Layer(),
    "bf16-odd-heads": Layer(torch.bfloat16, 20, 77),
    "fp8-long-pages": Layer(FP8, page_size=128),
    "short-window": Layer(window=3),
    "long-window-sinks": Layer(torch.float16, window=300, sinks=True),
    "chunked": Layer(window=270, chunked=True),
    "sinks-slopes-softcap": Layer(sinks=True, slopes=True, softcap=20.0),
    "latent": Layer(torch.float16, key_dim=16, latent=True),
}


class Text:
    """One request's queries for every position, and the pages of its keys and values. Results stay in fp32."""

    def __init__(self, layer, length=LENGTH):
        torch.manual_seed(0)
        pages = -(-length // layer.page_size)
        self.layer, self.table = layer, torch.randperm(pages)[None]
        self.caches = cpu.new_cache(pages, KV_HEADS, layer.page_size, layer.key_dim, layer.value_dim, layer.dtype, CPU)
        for cache in self.caches:
            cache.copy_(torch.randn(cache.shape))
        self.queries = torch.randn(length, HEADS, layer.key_dim + layer.latent * layer.value_dim)

    def batch(self, spans, groups=()):
        """A request for each span of positions. A group is the length of a prefix, and the requests that share it."""
        counts, ends = torch.tensor([(len(span), span.stop) for span in spans]).T
        parts = [torch.tensor([0, *counts.cumsum(0)]), ends, torch.arange(len(spans)), self.table.repeat(len(spans), 1)]
        lengths, members, starts = torch.zeros_like(ends), [], [0]
        for prefix, group in groups:
            lengths[group] = prefix
            members += group
            starts.append(len(members))
        views = int32_views(*parts, lengths, torch.tensor(members), torch.tensor(starts), device=CPU)
        return AttentionBatch(*views[:4], int(counts.max()), SharedPrefixes(*views[4:]) if groups else None)

    def attend(self, spans, batch=None, kernels=cpu):
        layer = self.layer
        return kernels.paged_attention(
            self.queries[positions(spans)],
            *self.caches,
            batch or self.batch(spans),
            0.5,
            layer.window,
            layer.softcap,
            chunked=layer.chunked,
            sinks=torch.linspace(0, 9, HEADS) if layer.sinks else None,
            slopes=torch.logspace(-1, -8, HEADS, base=2) if layer.slopes else None,
        )


def positions(spans):
    return [position for span in spans for position in span]


def decodes(*at):
    return [range(position, position + 1) for position in at]


def has_two_passes(batch):
    return Plan(batch, int(batch.query_starts[-1]), HEADS, KV_HEADS, 128).has_prefixes


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


@pytest.fixture(scope="module", params=LAYERS.values(), ids=LAYERS)
def prompt(request):
    """A text, and its results as one prompt."""
    text = Text(request.param)
    whole = text.attend([range(LENGTH)])
    torch.testing.assert_close(whole, text.attend([range(LENGTH)], kernels=reference), atol=3e-5, rtol=3e-5)
    return text, whole


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(7)
    yield
    torch.set_num_threads(before)


def test_chunks_and_decodes_in_a_batch_have_the_bits_of_one_prompt(prompt):
    text, whole = prompt
    chunks = [range(1, 6), range(6, 131), range(131, 255), range(255, 258), range(258, 513), range(513, LENGTH)]
    spans = [*decodes(0, 63, 64, 255), *chunks, *decodes(256, 299, 300, 511, 512, 555, 699)]

    assert_same_bits(text.attend(spans), whole[positions(spans)])


def test_a_context_that_is_split_among_threads_has_the_bits_of_one_prompt(prompt, many_threads):
    text, whole = prompt
    # The longer ones are drafts being verified.
    for spans in (decodes(256), decodes(511), decodes(699, 0), [range(505, 521), range(65, 70)], [range(548, 560)]):
        assert has_two_passes(text.batch(spans))
        assert_same_bits(text.attend(spans), whole[positions(spans)])


@pytest.mark.parametrize("prefix", [128, 240, 256, 400, 640])
def test_a_group_that_shares_a_prefix_has_the_bits_of_one_prompt(prompt, prefix):
    text, whole = prompt
    prefix -= prefix % text.layer.page_size
    spans = [range(300, 340), *decodes(*range(prefix, prefix + 57, 3), 699, 77, 512, 600)]
    batch = text.batch(spans, [(prefix, [*range(20, 0, -1)]), (512, [22, 23])])

    assert has_two_passes(batch)
    assert_same_bits(text.attend(spans, batch), whole[positions(spans)])


def test_the_longer_segments_of_a_long_context_keep_the_bits_too(many_threads):
    text = Text(Layer(key_dim=16, value_dim=16), 9400)
    spans = decodes(4095, 4096, 4700, 8191, 8192, 9300, 9399)
    together = text.attend(spans)

    torch.testing.assert_close(together, text.attend(spans, kernels=reference))
    assert not has_two_passes(text.batch(spans))
    assert_same_bits(torch.cat([text.attend([span]) for span in spans]), together)
    assert_same_bits(text.attend(spans, text.batch(spans, [(4400, [2, 3]), (8992, [5, 6])])), together)


@pytest.mark.parametrize(("prefix", "shared"), [(640, 640), (624, 576), (240, 192)])
def test_all_but_a_few_pages_of_a_prefix_are_read_through_one_page_table(prefix, shared):
    text, spans = Text(Layer()), decodes(699, 640)
    batch = text.batch(spans, [(prefix, [0, 1])])
    batch.page_table[1, : shared // 16] = text.table[0, -1]

    actual = text.attend(spans, batch)

    assert_same_bits(actual, text.attend(spans))
    assert not torch.allclose(text.attend(spans, replace(batch, shared=None)), actual)
