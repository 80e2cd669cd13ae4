"""Every implementation's programs against the reference. The tests of fusion hold those to stock."""

import pytest
import torch

from handmade import Builder, Layers
from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, load_implementation, maker, nan_filled_cache
from pagedllm_kernels import FP8, AttentionBatch, Layout, Linear, reference
from pagedllm_kernels.program import Attend, Context

pytestmark = pytest.mark.usefixtures("two_threads")

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The root mean square of the error, as a share of the result's.
TOLERANCE = {FP32: 1e-5, FP16: 4e-3, BF16: 3e-2}
WIDTH, WINDOW = 80, 9
LLAMA = {"width": WIDTH, "heads": 4, "kv_heads": 2, "head_dim": 48, "inner": 720}
SMALL = {**LLAMA, "heads": 2, "kv_heads": 1, "head_dim": 24, "inner": 48}
STYLES = {
    "llama": LLAMA,
    "qwen": {**LLAMA, "bias": True},
    "gemma": {**LLAMA, "gemma": True, "softcap": 2.0},
    "glm": {**SMALL, "turned": 12, "interleaved": True, "joined": True, "sinks": True},
    "ranks": {**SMALL, "inner": 528, "unturned": True, "ranks": True},
    "lora": {**SMALL, "rank": 3},
    "experts": {**SMALL, "experts": 5, "chosen": 2},
    "hybrid": {**SMALL, "hybrid": (3, 16)},
}


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return load_implementation(request.param)


@pytest.fixture(params=[FP32, FP16, BF16], ids=["fp32", "fp16", "bf16"])
def dtype(request, implementation):
    kernels, device = implementation
    if kernels.__name__.endswith(".gpu") and device == CPU and request.param == BF16:
        pytest.skip("tl.dot is wrong in bf16 in Triton's interpreter")
    return request.param


def keep_short(implementation, case, interpreted):
    """Layers take 20 seconds in Triton's interpreter, so it runs only enough cases to reach every kernel's branches."""
    kernels, device = implementation
    if kernels.__name__.endswith(".gpu") and device == CPU and case not in interpreted:
        pytest.skip("left to a GPU")


def run(kernels, device, dtype, style, steps, invariant=False, padding=0, fp8=False):
    """Each step gives, for each of three requests, how many more tokens it computes. Returns each one's output."""
    random = maker(dtype, device)
    layers = Layers(STYLES[style], random, dtype)
    decoder = kernels.Decoder(layers.build([None, WINDOW]), invariant)
    inputs, turns = random(3, 160, WIDTH), random(160, layers.cos.width).float()
    states = {name: torch.zeros(4, *shape, dtype=kind, device=device) for name, (shape, kind) in layers.states.items()}
    # Both layers use one pool, through tables of different widths. Page 0 stays NaN.
    dims = layers.shape["kv_heads"], 16, *[layers.shape["head_dim"]] * 2
    cache = nan_filled_cache(kernels, 0, 64, *dims, FP8 if fp8 else dtype, device)
    tables = torch.arange(1, 31).view(10, 3).T, torch.arange(31, 64).view(3, 11)
    outputs, done = [[], [], []], torch.zeros(3, dtype=torch.long)
    for step in map(torch.tensor, steps):
        owners = torch.arange(3).repeat_interleave(step)
        positions = torch.cat([torch.arange(start, start + count) for start, count in zip(done, step, strict=True)])
        tables[1][torch.arange(11) < (done[:, None] + 1 - WINDOW) // 16] = 0
        done, live = done + step, step.nonzero()[:, 0]
        starts, layouts = torch.tensor([0, *step[live].cumsum(0)]), []
        for table in tables:
            slots = torch.cat((table[owners, positions // 16] * 16 + positions % 16, torch.full((padding,), -1)))
            slots, *views = int32_views(slots, starts, done[live], live, table, device=device)
            layouts.append(Layout(slots, AttentionBatch(*views, int(step.max()))))
        owners, positions = (torch.nn.functional.pad(index, (0, padding)) for index in (owners, positions))
        given = [inputs[owners, positions], turns[positions].cos().to(dtype), turns[positions].sin().to(dtype)]
        given[0][starts[-1] :] = torch.nan
        (output,) = decoder.run(given, Context(layouts, [cache] * 2, layouts[0], states.get))
        assert torch.equal(given[0][: starts[-1]], inputs[owners, positions][: starts[-1]])
        assert output.dtype == dtype
        for parts, part in zip(outputs, output[: starts[-1]].cpu().split(step.tolist()), strict=True):
            parts.append(part)
    return [torch.cat(parts) for parts in outputs]


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.float() - expected.float()).square().mean().sqrt() <= TOLERANCE[dtype] * expected.float().std()


@pytest.mark.parametrize("style", STYLES)
def test_layers_match_the_reference(implementation, dtype, style):
    small = STYLES[style]["head_dim"] == SMALL["head_dim"]
    keep_short(implementation, (dtype, style), [(FP16, "gemma"), (FP32, "qwen"), *[(FP32, style)] * small])
    if style == "experts" and dtype == BF16:
        pytest.skip("rounding changes the choices")
    steps = [(11, 3, 0), (1, 1, 2)] if small else [(70, 3, 0), (1, 1, 5), (1, 0, 0)]
    expected = run(reference, CPU, dtype, style, steps)
    assert_near(torch.cat(run(*implementation, dtype, style, steps, padding=2)), torch.cat(expected), dtype)


def test_latent_attention_and_a_layer_that_reads_anothers_pages(implementation):
    def attended(kernels, device):
        b = Builder(maker(FP32, device), FP32)
        query, key, value = (b.input(width) for width in (3 * 48, 16, 32))
        first = b.add(Attend(b.value(3 * 32), query, key, b.norm(value), 3, FP32, 0.2))
        slopes = b.random(3).abs()
        second = b.add(Attend(b.value(3 * 32), query, None, None, 3, FP32, 0.1, 4, chunked=True, slopes=slopes))
        slots, *views = int32_views(*map(torch.tensor, (range(7), (0, 7), (7,), (0,), [[0]])), device=device)
        layout, cache = (
            Layout(slots, AttentionBatch(*views, 7)),
            nan_filled_cache(kernels, 0, 1, 1, 16, 16, 32, FP32, device),
        )
        inputs = [b.random(7, each.width) for each in (query, key, value)]
        inputs[2][5, 3] = torch.inf  # which spoils that token and those after it, and no earlier one
        results = kernels.Decoder(b.program(first, second), False).run(
            inputs, Context([layout] * 2, [cache] * 2, layout, None)
        )
        return torch.cat(results, 1).cpu()

    expected = attended(reference, CPU)
    assert expected[:5].isfinite().all()
    torch.testing.assert_close(attended(*implementation), expected, equal_nan=True, atol=1e-5, rtol=1e-5)


def test_layers_keep_keys_and_values_in_fp8(implementation, dtype):
    keep_short(implementation, dtype, [FP32])
    steps = [(9, 2, 0), (1, 1, 0)]
    expected, unrounded = (torch.cat(run(reference, CPU, dtype, "llama", steps, fp8=fp8)) for fp8 in (True, False))

    actual = torch.cat(run(*implementation, dtype, "llama", steps, padding=1, fp8=True))

    # Where a number lies near a tie, the least difference rounds it the other way.
    share = {FP32: 0.05, FP16: 0.4, BF16: 1.0}[dtype]
    assert (actual - expected).float().norm() < share * (unrounded - expected).float().norm()


@pytest.mark.parametrize("style", ["qwen", "gemma", "hybrid"])
def test_invariant_layers_give_the_same_bits_in_any_batch(implementation, dtype, style):
    keep_short(implementation, (dtype, style), [(FP16, "qwen")])
    whole, *_ = run(*implementation, dtype, style, [(72, 0, 0)], invariant=True)
    pieces, *_ = run(*implementation, dtype, style, [(5, 30, 1), (65, 1, 1), (1, 0, 0), (1, 1, 1)], invariant=True)
    assert torch.equal(pieces, whole)


@pytest.mark.parametrize("rows", [1, 5, 17, 200])
def test_linear_matches_the_reference_and_can_be_invariant(implementation, dtype, rows):
    kernels, device = implementation
    random = maker(dtype, device)
    x, part = random(1, rows, 1312), Linear(random(131, 1312), random(131))
    for invariant in (False, True):
        actual = kernels.linear(x, part, invariant)
        assert actual.dtype == dtype
        assert_near(actual, reference.linear(x, part), dtype)
    assert torch.equal(actual[:, -1:], kernels.linear(x[:, -1:], part, True))
