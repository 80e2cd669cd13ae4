"""Every implementation's ops on rows against the reference, at widths that fit no vector and no tile."""

import math
import random

import pytest
import torch

from handmade import Builder
from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, load_implementation, maker
from pagedllm_kernels import AttentionBatch, Layout, reference
from pagedllm_kernels.program import BINARY, UNARY, Context, Map

FP32, FP16 = torch.float32, torch.float16
TOKENS = 5
EXTREMES = [0.0, 1.0, -1.0, 1e-4, -0.24, 0.26, -2.7, -2.9, 19.0, -19.0, 100.0, -100.0, math.inf, -math.inf, math.nan]


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return load_implementation(request.param)


def check(implementation, build, *inputs, atol=2e-5):
    """`build` gets a builder and a value for each of `inputs`, and returns the outputs."""
    results = []
    for kernels, device in (implementation, (reference, CPU)):
        builder = Builder(maker(FP32, device), FP32)
        program = builder.program(*build(builder, *(builder.input(each.shape[1], each.dtype) for each in inputs)))
        none, one = int32_views(torch.zeros(0), torch.zeros(1), device=device)
        context = Context([], [], Layout(none, AttentionBatch(one, none, none, none.view(0, 0), 0)), None)
        given = [each.to(device, copy=True) for each in inputs]
        results.append([each.cpu() for each in kernels.Decoder(program, False).run(given, context)])
        torch.testing.assert_close([each.cpu() for each in given], list(inputs), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(*results, rtol=2e-5, atol=atol, equal_nan=True)


def normal(*widths):
    made = maker(FP32, CPU)
    return [made(TOKENS, width) for width in widths]


@pytest.mark.parametrize("name", UNARY)
def test_a_function_is_right_near_zero_and_at_the_extremes(implementation, name):
    x = torch.cat([torch.tensor([EXTREMES]), torch.linspace(-6, 6, 6 * len(EXTREMES)).view(6, -1)])
    if name in ("silu", "gelu", "gelu_tanh"):
        x = x.where(x.abs() != math.inf, 0)  # these may multiply infinity by zero
    check(implementation, lambda b, x: [b.map(name, x)], x, atol=2e-6 if "gelu" in name else 1e-30)


def test_arithmetic_on_values_and_constants(implementation):
    def build(b, x, y):
        pairs = [b.map(name, *pair) for name in BINARY for pair in ((x, y), (x, 0.26), (-1.0, y))]
        return [*pairs, b.map("where", x, y, 2.0), b.add(Map(b.value(3), "sub", (1.0, 3.0)))]

    x = torch.tensor(EXTREMES).expand(len(EXTREMES), -1)
    check(implementation, build, x, x.T)


def test_a_whole_quotient_has_the_right_floor(implementation):
    divisors = torch.arange(1.0, 101).expand(TOKENS, -1)
    multiples = divisors * torch.tensor([[1], [3], [7], [41], [97]])
    check(implementation, lambda b, x, y: [b.map("floor", b.map("div", x, y))], multiples, divisors)


def test_values_come_and_go_in_any_dtype(implementation):
    def build(b, halves, counts, flags):
        total = b.map("add", b.map("where", flags, halves, counts), b.load(b.random(3).half()))
        return [total, b.map("mul", counts, 3.0, dtype=torch.int64), b.map("less", total, 1.0, dtype=torch.bool)]

    (x,) = normal(3)
    check(implementation, build, x.half(), (x * 1000).long(), x.flip(0) > 0)


@pytest.mark.parametrize("width", [3, 24, 100, 700])
def test_picks_of_every_pattern(implementation, width):
    def build(b, x, y):
        total, order = b.map("add", x, y), random.Random(0).sample(range(width), width)
        shuffled = b.pick([total, x], [(column % 2, column, 0, 1) for column in order])
        return [
            shuffled,
            b.part(shuffled, 1, 1, 2, width // 2),
            b.join([x, total, y], width),
            b.join([b.repeat(x, 2), b.spread(total, 3), b.load(b.random(5))]),
            b.pick([total], [(0, width - 1, -1, width)]),
        ]

    check(implementation, build, *normal(width, width))


@pytest.mark.parametrize(("groups", "length"), [(1, 3), (3, 1), (24, 3), (3, 100), (100, 24), (1, 9000), (2, 5000)])
def test_sums_and_maxima_are_used_in_their_groups_and_across_them(implementation, groups, length):
    def build(b, x, spoiled):
        means = b.map("mul", b.reduce("sum", x, groups), 1 / length)
        across = b.map("sub", x, b.repeat(means, length))
        return [b.norm(x, groups), b.norm(across), means, b.reduce("max", spoiled, groups)]

    x, spoiled = normal(groups * length, groups * length)
    spoiled[0, 1], spoiled[1] = math.nan, -math.inf
    check(implementation, build, x, spoiled - 5)


@pytest.mark.parametrize(("groups", "length"), [(1, 9000), (100, 24), (2, 5000)])
def test_a_wide_row_is_cut_into_tiles(implementation, groups, length):
    def build(b, x):
        return [b.norm(x, groups) if groups > 1 else b.map("silu", x), b.part(x, groups, 1, 1, 7)]

    check(implementation, build, *normal(groups * length))


@pytest.mark.parametrize(("groups", "length", "count"), [(1, 3, 3), (1, 100, 8), (3, 24, 2), (200, 24, 1)])
def test_the_largest_are_found_among_ties_and_nan(implementation, groups, length, count, monkeypatch):
    if implementation[0].__name__.endswith(".cpu"):  # they rank equals as torch does there
        monkeypatch.setattr(torch.Tensor, "argsort", lambda scores, **_: scores.topk(count).indices)

    def build(b, x):
        places = b.top(x, count, groups)
        taken = b.take(b.map("mul", x, 2.0), places, groups)
        return [places, taken, b.put(x, places, taken, groups), b.take(b.load(b.random(x.width)), places, groups)]

    (x,) = normal(groups * length)
    x[0], x[1], x[2, ::2], x[3, 1] = x[0].round(), math.nan, -math.inf, math.inf
    x[2, 1] = math.nan
    check(implementation, build, x)


def test_places_outside_a_group_reach_nothing_outside(implementation):
    places = torch.tensor(
        [[0, 0, 23, 24], [-1, 2, 1e9, 2], [math.nan, 1, math.inf, -math.inf], [5, 4, 3, 3], [-1e9] * 4]
    )
    x, values = normal(48, 4)
    check(implementation, lambda b, x, p, v: [b.take(x, p, 2), b.put(x, p, v, 2)], x, places, values)


def test_a_chain_of_picks_does_not_double_the_work_at_each_link(implementation):
    def build(b, x):
        for link in range(11):
            order = random.Random(link).sample(range(24), 24)
            x = b.map("mul", b.map("sub", x, b.pick([x], [(0, column, 0, 1) for column in order])), 0.7)
        return [x]

    check(implementation, build, *normal(24))


def test_a_call_may_write_to_its_inputs_and_return_any_strides(implementation):
    def spoil(*given):
        assert all(each.is_contiguous() for each in given)
        return [each.add_(n).T.contiguous().T for n, each in enumerate(given, 1)]

    def build(b, x):
        doubled, last = b.map("mul", x, 2.0), b.map("floor", x, dtype=FP16)
        results = b.call(spoil, x, doubled, last, last)
        return [*results, *b.call(spoil, results[0]), doubled]

    check(implementation, build, normal(TOKENS)[0].T[:, :3])


def random_ops(b, seed, *values):
    rng, values = random.Random(seed), list(values)
    for _ in range(12):
        x = rng.choice(values[-3:])
        groups = rng.choice([n for n in range(1, x.width + 1) if x.width % n == 0])
        length, other = x.width // groups, rng.choice(values)
        match rng.randrange(6):
            case 0:
                values.append(b.map("tanh", b.reduce(rng.choice(["sum", "max"]), x, groups)))
            case 1:
                values.append(b.norm(x, groups))
            case 2 if x.width < 400:
                values.append(rng.choice([b.spread, b.repeat])(x, rng.choice([2, 3, 16])))
            case 3:
                values.append(b.pick([x], [(0, n, length, groups) for n in range(length)]))
            case 4:
                values.append(b.join([b.part(x, groups, length // 3, 1, length - length // 3), other]))
            case _:
                fitted = b.part(b.repeat(other, -(-x.width // other.width)), 1, 0, 1, x.width)
                values.append(b.map(rng.choice(["sub", "maximum"]), x, fitted))
    return [values[-1], rng.choice(values[2:-1])]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(implementation, seed):
    check(implementation, lambda b, *values: random_ops(b, seed, *values), *normal(24, 100), atol=1e-4)
