"""What the tests of the contract do not reach in the Triton kernels: the paths that depend on the chip."""

import pytest
import torch
from torch.nn import functional

from kernel_cases import IMPLEMENTATIONS, int32_views, load_implementation
from pagedllm_kernels import AttentionBatch, DecoderLayer, Layout, Linear, Norm, Rotation, SharedPrefixes, reference


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def implementation(request):
    return load_implementation(request.param)


def maker(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (torch.randn(shape, generator=generator) / shape[-1] ** 0.25).to(device, dtype)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("rows", "depth", "split"), [(3, 1040, True), (33, 528, True), (1100, 32, False)])
def test_three_weights_in_one_product_with_any_biases(implementation, rows, depth, split):
    from pagedllm_kernels.gpu.matmul import project

    random = maker(implementation[1])
    x = random(rows, depth)
    parts = [
        Linear(random(80, depth), random(80)),
        Linear(random(16, depth), None),
        Linear(random(48, depth), random(48)),
    ]

    results = project(x, parts, invariant=False)

    for result, part in zip(results, parts, strict=True):
        assert (len(result) > 1) == split
        assert_close(result.sum(0), functional.linear(x, *part))


@pytest.mark.parametrize(("given", "stored"), [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_linear_takes_a_weight_of_another_dtype(implementation, given, stored):
    kernels, device = implementation
    random = maker(device)
    x, part = random(70, 48).to(given), Linear(random(19, 48).to(stored), random(19).to(stored))

    actual = kernels.linear(x, part)

    assert actual.dtype == given
    assert_close(actual, reference.linear(x, part), 8e-3 if given == torch.float16 else 1e-4)


@pytest.mark.parametrize(
    ("lengths", "starts", "window", "shared"),
    [((2100,), (0, 1), None, False), ((130, 0), (0, 5, 5), 68, False), ((150, 145, 40), (0, 1, 2, 4), None, True)],
    ids=["every-part", "rows-that-miss-a-part", "prefix-and-own-parts"],
)
def test_attention_in_as_many_parts_as_an_h100_makes(implementation, monkeypatch, lengths, starts, window, shared):
    from pagedllm_kernels.gpu import attention

    kernels, device = implementation
    chip = attention.chip_of(device)._replace(processors=132)
    monkeypatch.setattr(attention, "chip_of", lambda _: chip)
    random, pages = maker(device), max(lengths) // 16 + 1
    table = torch.arange(len(lengths) * pages).view(-1, pages)
    if shared:
        table[1, :9] = table[0, :9]
    columns = starts, lengths, range(len(lengths)), (144, 144, 0), (1, 0, 0), (0, 2, 2)
    table, *views = int32_views(table, *map(torch.tensor, columns), device=device)
    longest = int(torch.tensor(starts).diff().max())
    batch = AttentionBatch(*views[:3], table, longest, SharedPrefixes(*views[3:]) if shared else None)
    inputs = random(starts[-1], 2, 16), random(table.numel(), 1, 16, 16), random(table.numel(), 1, 16, 16)

    actual = kernels.paged_attention(*inputs, batch, 2.0, window)

    assert_close(actual, reference.paged_attention(*inputs, batch, 2.0, window), 2e-5)


def one_layer(random, width, inner):
    def linear(columns, depth):
        return Linear(random(columns, depth) / depth**0.25, random(columns))

    norm = Norm(random(width), 1e-6, 1.0)
    projections = linear(32, width), linear(16, width), linear(16, width), linear(width, 32)
    return DecoderLayer(
        norm, *projections, norm, linear(inner, width), linear(inner, width), linear(width, inner), 16, 1.0
    )


def prefill(kernels, layer, hidden):
    tokens, pages, device = len(hidden), len(hidden) // 16 + 1, hidden.device
    columns = range(tokens), (0, tokens), (tokens,), (0,), [range(pages)]
    slots, *views = int32_views(*map(torch.tensor, columns), device=device)
    turns = maker(device)(tokens, 16)
    cache = kernels.new_cache(pages, 1, 16, 16, 16, hidden.dtype, device)
    rotation, batch = Rotation(turns.cos(), turns.sin()), AttentionBatch(*views, tokens)
    return kernels.Decoder([layer], False).run(hidden, [rotation], [Layout(slots, batch)], [cache])


@pytest.mark.parametrize(("tokens", "width"), [(3, 784), (520, 32)], ids=["split-projections", "library-products"])
def test_a_layer_matches_the_reference_at_either_extreme(implementation, tokens, width):
    kernels, device = implementation
    random = maker(device)
    layer, hidden = one_layer(random, width, 144), random(tokens, width)

    assert_close(prefill(kernels, layer, hidden), prefill(reference, layer, hidden))


@pytest.mark.parametrize("change", [torch.float16, "meta"], ids=["converted", "moved"])
def test_a_changed_weight_is_refused(implementation, change):
    kernels, device = implementation
    layer = one_layer(maker(device), 32, 32)
    decoder = kernels.Decoder([layer], False)
    torch.utils.swap_tensors(layer.down.weight, layer.down.weight.to(change))

    with pytest.raises(RuntimeError, match="converted or moved"):
        decoder.run(torch.empty(1, 32, device=device), [], [], [])


def test_the_nucleus_edge_in_a_wide_vocabulary_and_out_of_reach(implementation):
    kernels, device = implementation
    scores = -maker(device)(2, 9001).abs() * 10
    ordered = scores.sort(descending=True).values
    sums = ordered.double().exp().cumsum(-1)
    wanted = torch.stack((sums[0, 4000:4002].mean(), 2 * sums[1, -1])).float()[:, None]

    edge = kernels.nucleus_edge(scores, ordered[:, :100], wanted)

    assert edge[0] == ordered[0, 4001]
    assert edge[1] <= ordered[1, -1]
