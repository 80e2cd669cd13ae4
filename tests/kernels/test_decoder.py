"""Every implementation's fused layers against the reference. The tests of fusion hold those to stock."""

import pytest
import torch

from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, load_implementation, nan_filled_cache
from pagedllm_kernels import FP8, AttentionBatch, DecoderLayer, Layout, Linear, Norm, Rotation, reference

pytestmark = pytest.mark.usefixtures("two_threads")

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The root mean square of the error, as a share of the result's.
TOLERANCE = {FP32: 1e-5, FP16: 4e-3, BF16: 3e-2}
WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, WINDOW = 80, 4, 2, 48, 720, 9
STYLES = ["llama", "qwen", "gemma"]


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


def maker(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, scale=1.0: (scale * torch.randn(shape, generator=generator)).to(device, dtype)


def layers(style, random):
    def linear(columns, depth):
        return Linear(random(columns, depth, scale=depth**-0.5), random(columns) if style == "qwen" else None)

    def norm(width):
        return Norm(random(width, scale=0.5), 1e-2, float(style == "gemma"))

    def layer(window):
        made = DecoderLayer(
            *(norm(WIDTH), *(linear(heads * HEAD_DIM, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))),
            *(linear(WIDTH, HEADS * HEAD_DIM), norm(WIDTH), linear(INNER, WIDTH), linear(INNER, WIDTH)),
            *(linear(WIDTH, INNER), HEAD_DIM, 0.2, window),
        )
        if style != "llama":
            made = made._replace(query_norm=norm(HEAD_DIM), key_norm=norm(HEAD_DIM))
        if style == "gemma":
            made = made._replace(softcap=2.0, gelu=True, attention_output_norm=norm(WIDTH), mlp_output_norm=norm(WIDTH))
        return made

    return [layer(None), layer(WINDOW)]


def run(kernels, device, dtype, style, steps, invariant=False, padding=0, fp8=False):
    """Each step gives, for each of three requests, how many more tokens it computes. Returns each one's output."""
    random = maker(dtype, device)
    decoder = kernels.Decoder(layers(style, random), invariant)
    inputs, turns = random(3, 160, WIDTH), random(2, 160, HEAD_DIM // 2).float().repeat(1, 1, 2)
    # Both layers use one pool, through tables of different widths. Page 0 stays NaN.
    cache = nan_filled_cache(kernels, 0, 64, KV_HEADS, 16, HEAD_DIM, HEAD_DIM, FP8 if fp8 else dtype, device)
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
        rotations = [Rotation(turn[positions].cos().to(dtype), turn[positions].sin().to(dtype)) for turn in turns]
        hidden = inputs[owners, positions]
        output = decoder.run(hidden, rotations if style == "gemma" else rotations[:1] * 2, layouts, [cache] * 2)
        assert torch.equal(hidden, inputs[owners, positions])
        for parts, part in zip(outputs, output[: starts[-1]].cpu().split(step.tolist()), strict=True):
            parts.append(part)
    return [torch.cat(parts) for parts in outputs]


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.float() - expected.float()).square().mean().sqrt() <= TOLERANCE[dtype] * expected.float().std()


@pytest.mark.parametrize("style", STYLES)
def test_layers_match_the_reference(implementation, dtype, style):
    keep_short(implementation, (dtype, style), [(FP16, "gemma"), (FP32, "qwen")])
    steps = [(70, 3, 0), (1, 1, 5), (1, 0, 0)]
    expected = run(reference, CPU, dtype, style, steps)
    assert_near(torch.cat(run(*implementation, dtype, style, steps, padding=2)), torch.cat(expected), dtype)


def test_layers_keep_keys_and_values_in_fp8(implementation, dtype):
    keep_short(implementation, dtype, [FP32])
    steps = [(9, 2, 0), (1, 1, 0)]
    expected, unrounded = (torch.cat(run(reference, CPU, dtype, "llama", steps, fp8=fp8)) for fp8 in (True, False))

    actual = torch.cat(run(*implementation, dtype, "llama", steps, padding=1, fp8=True))

    # Where a number lies near a tie, the least difference rounds it the other way.
    share = {FP32: 0.05, FP16: 0.4, BF16: 1.0}[dtype]
    assert (actual - expected).float().norm() < share * (unrounded - expected).float().norm()


@pytest.mark.parametrize("style", ["qwen", "gemma"])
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


def test_rms_norm_matches_the_reference(implementation, dtype):
    kernels, device = implementation
    random = maker(dtype, device)
    x, norm = random(1, 7, 1168, scale=300), Norm(random(1168), 1e-6, 1.0)
    assert_near(kernels.rms_norm(x, norm), reference.rms_norm(x, norm), dtype)
