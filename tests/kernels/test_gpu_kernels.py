"""What the tests of the contract do not reach in the Triton kernels: the paths that depend on the chip."""

import pytest
import torch
from torch.nn import functional

import kernel_cases
from handmade import Builder, Layers
from kernel_cases import IMPLEMENTATIONS, int32_views, load_implementation
from pagedllm_kernels import AttentionBatch, Layout, Linear, SharedPrefixes, reference
from pagedllm_kernels.program import Context, tensors_of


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
        assert_close(result.sum(0), functional.linear(x, part.weight, part.bias))


@pytest.mark.parametrize(("given", "stored"), [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_linear_takes_a_weight_of_another_dtype(implementation, given, stored):
    kernels, device = implementation
    random = maker(device)
    x, part = random(70, 48).to(given), Linear(random(19, 48).to(stored), random(19).to(stored))

    actual = kernels.linear(x, part)

    assert actual.dtype == given
    assert_close(actual, reference.linear(x, part), 8e-3 if given == torch.float16 else 1e-4)


def pretend_chip(monkeypatch, module, device, **changes):
    chip = module.chip_of(device)._replace(**changes)
    monkeypatch.setattr(module, "chip_of", lambda _: chip)


@pytest.mark.parametrize(
    ("lengths", "starts", "tokens", "prefix", "options"),
    [
        ((5000,), (0, 1), 1, 0, {}),
        ((700, 0), (0, 5, 5), 5, 0, {"window": 300}),
        ((610,), (0, 20), 20, 0, {"window": 600, "chunked": True}),
        ((900, 545, 40), (0, 1, 2, 4), 4, 528, {}),
        ((1500, *[0] * 15), (0, *[4] * 16), 16, 0, {}),
        ((30, 1500, 200, 700), (0, 1, 2, 3, 43), 43, 0, {}),
        ((1500, 530), (0, 1, 521), 521, 0, {}),
    ],
    ids=[
        "more-parts-than-one-merge-holds",
        "window",
        "rows-that-miss-a-part",
        "prefix-and-own-parts",
        "drafts-in-a-padded-graph",
        "cut-beside-uncut",
        "decode-beside-a-long-prompt",
    ],
)
def test_attention_in_as_many_parts_as_an_h100_makes(
    implementation, monkeypatch, lengths, starts, tokens, prefix, options
):
    from pagedllm_kernels.gpu import attention

    kernels, device = implementation
    pretend_chip(monkeypatch, attention, device, processors=132)
    # Only half precision has the tall tiles.
    dtype, tolerance = (torch.float16, 2e-3) if tokens > attention.MOST_SPLIT_TOKENS else (torch.float32, 2e-5)
    random, pages = maker(device, dtype), max(lengths) // 16 + 1
    table = torch.arange(len(lengths) * pages).view(-1, pages)
    table[1:2, : prefix // 16] = table[0, : prefix // 16]
    columns = starts, lengths, range(len(lengths)), (prefix, prefix, 0), (1, 0, 0), (0, 2, 2)
    table, *views = int32_views(table, *map(torch.tensor, columns), device=device)
    batch = AttentionBatch(*views[:3], table, tokens, SharedPrefixes(*views[3:]) if prefix else None)
    inputs = random(tokens, 2, 16), random(table.numel(), 1, 16, 16), random(table.numel(), 1, 16, 16)
    plans = {}

    actual = kernels.paged_attention(*inputs, batch, 2.0, plans=plans, **options)

    expected = reference.paged_attention(*inputs, batch, 2.0, **options)
    assert_close(actual[: starts[-1]], expected[: starts[-1]], tolerance)
    (plan,) = plans.values()
    assert plan.tasks[0, 0] >= 0
    assert plan.tasks[0, 3] > 1, "nothing was cut"


def test_layers_of_a_step_share_a_plan_only_if_they_are_of_a_kind(implementation):
    kernels, device = implementation
    random, plans = maker(device), {}
    batch = AttentionBatch(*int32_views(*map(torch.tensor, ((0, 1), (600,), (0,), [range(38)])), device=device), 1)

    for heads, window in (2, None), (2, 20), (2, None), (80, None):
        inputs = random(1, heads, 16), random(38, 1, 16, 16), random(38, 1, 16, 16), batch, 2.0, window
        assert_close(kernels.paged_attention(*inputs, plans=plans), reference.paged_attention(*inputs))

    assert len(plans) == 3


def one_layer(device, width, **more):
    shape = {"width": width, "inner": 144, "heads": 2, "kv_heads": 1, "head_dim": 16, "bias": True} | more
    return Layers(shape, kernel_cases.maker(torch.float32, device), torch.float32).build([None])


def prefill(kernels, program, tokens, device):
    pages, random = tokens // 16 + 1, maker(device)
    columns = range(tokens), (0, tokens), (tokens,), (0,), [range(pages)]
    slots, *views = int32_views(*map(torch.tensor, columns), device=device)
    layout = Layout(slots, AttentionBatch(*views, tokens))
    context = Context([layout], [kernels.new_cache(pages, 1, 16, 16, 16, torch.float32, device)], layout, None)
    return kernels.Decoder(program, False).run([random(tokens, each.width) for each in program.inputs], context)[0]


@pytest.mark.parametrize(
    ("tokens", "width", "more"),
    [
        (3, 784, {}),
        (520, 32, {"ranks": True}),
        (2, 32, {"heads": 160, "gemma": True}),
        (2, 32, {"heads": 160, "olmo": True}),
    ],
    ids=["split-projections", "library-products", "heads-among-programs", "one-sum-for-all-heads"],
)
def test_a_layer_matches_the_reference_at_the_extremes(implementation, tokens, width, more):
    kernels, device = implementation
    program = one_layer(device, width, **more)

    assert_close(prefill(kernels, program, tokens, device), prefill(reference, program, tokens, device))


def test_autocast_reaches_a_call_but_not_the_librarys_products(implementation):
    kernels, device = implementation
    b, seen = Builder(kernel_cases.maker(torch.float32, device), torch.float32), []
    (result,) = b.product(b.input(32), Linear(b.random(16, 32), None))
    program = b.program(*b.call(lambda x: seen.append(torch.is_autocast_enabled(device.type)) or [x], result))
    expected = prefill(kernels, program, 600, device)

    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(prefill(kernels, program, 600, device), expected)
    assert seen == [False, True]


@pytest.mark.parametrize("change", [torch.float16, "meta"], ids=["converted", "moved"])
def test_a_changed_weight_is_refused(implementation, change):
    kernels, device = implementation
    program = one_layer(device, 32)
    decoder, weight = kernels.Decoder(program, False), tensors_of(program)[-2]
    torch.utils.swap_tensors(weight, weight.to(change))

    with pytest.raises(RuntimeError, match="converted or moved"):
        decoder.run([torch.empty(1, 32, device=device)], None)
