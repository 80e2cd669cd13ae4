"""The recurrent steps equal transformers' own, and their bits depend neither on chunks nor on other requests."""

import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch

from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, load_implementation
from pagedllm_kernels import AttentionBatch
from pagedllm_kernels.reference import recurrent as reference

stock = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# The tokens of each seat's request. Seat 2 is in every step, but owns no row.
LENGTHS = {3: 19, 0: 1, 2: 0, 4: 2}
SEATS = 6
TOLERANCES = {FP32: 1e-5, FP16: 4e-3, BF16: 5e-2}


def on_the_cpu():
    from pagedllm_kernels.cpu import recurrent
    from pagedllm_kernels.cpu.launches import launch

    def run(make_op, tensors, like, batch, *rest):
        out = torch.full_like(like, torch.nan)
        places = [0 if t is None else t.data_ptr() for t in (*tensors, out, batch.query_starts, batch.table_rows)]
        launch(make_op(*places, len(batch.table_rows), *rest))
        return out

    def convolve(x, weight, bias, state, batch):
        return run(recurrent.convolve_op, (x.float(), weight, bias, state), x.float(), batch, weight, state)

    def delta_rule(*arguments):
        *inputs, state, batch = arguments
        inputs = [part.float() for part in inputs]
        return run(recurrent.delta_rule_op, (*inputs, state), inputs[2], batch, inputs[3].shape[1], state)

    return SimpleNamespace(convolve=convolve, delta_rule=delta_rule)


@pytest.fixture(params=["reference", *IMPLEMENTATIONS])
def implementation(request):
    if request.param == "reference":
        return reference, CPU
    _, device = load_implementation(request.param)
    if request.param == "cpu":
        return on_the_cpu(), device
    from pagedllm_kernels.gpu import recurrent

    return recurrent, device


def run_steps(function, inputs, state, device, cuts=()):
    """Each seat's results, and the state. With `cuts`, requests go one at a time, in chunks that end there."""
    steps = [[(seat, slice(length)) for seat, length in LENGTHS.items()]]
    if cuts:
        chunks = [slice(*ends) for ends in itertools.pairwise((0, *cuts, None))]
        steps = [[(seat, rows)] for seat, length in LENGTHS.items() for rows in chunks if rows.start < length]
    state, results = state.to(device, copy=True), {seat: [] for seat in LENGTHS}
    for step in steps:
        parts = [[part[rows] for part in inputs[seat]] for seat, rows in step]
        starts = [0, *itertools.accumulate(len(part[0]) for part in parts)]
        # As under a graph: a last request with no row, in a seat that another uses, and a row of no request.
        parts.append([torch.full_like(part[:1], torch.nan) for part in inputs[0]])
        seats = torch.tensor([*(seat for seat, _ in step), step[0][0]])
        views = int32_views(torch.tensor([*starts, starts[-1]]), seats, device=device)
        batch = AttentionBatch(views[0], None, views[1], None, max(LENGTHS.values()))
        out = function([torch.cat(column).to(device) for column in zip(*parts, strict=True)], state, batch).cpu()
        for (seat, _), start, end in zip(step, starts, starts[1:], strict=False):
            results[seat].append(out[start:end])
    return {seat: torch.cat(found) for seat, found in results.items() if LENGTHS[seat]}, state.cpu()


def check(function, oracle, inputs, state, device):
    results, after = run_steps(function, inputs, state, device)

    tolerance = max(TOLERANCES[state.dtype], TOLERANCES[inputs[0][0].dtype])
    for seat in range(SEATS):
        if seat not in results:
            assert torch.equal(after[seat], state[seat])
            continue
        expected = oracle(*(part.float() for part in inputs[seat]), state[seat, None].to(FP32, copy=True))
        for actual, wanted in zip((results[seat], after[seat]), expected, strict=True):
            torch.testing.assert_close(actual.float(), wanted, atol=tolerance, rtol=tolerance)
    in_chunks = run_steps(function, inputs, state, device, cuts=(1, 3, 18))
    torch.testing.assert_close(in_chunks, (results, after), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("width", "taps", "kept", "has_bias", "dtype", "state_dtype"),
    [
        (139, 4, 4, False, FP32, FP32),
        (24, 3, 2, True, FP32, BF16),
        (70, 2, 5, True, FP16, FP16),
        (16, 4, 3, True, BF16, BF16),
    ],
)
def test_convolution(implementation, width, taps, kept, has_bias, dtype, state_dtype):
    kernels, device = implementation
    torch.manual_seed(0)
    weight, bias = torch.randn(width, 1, taps, dtype=dtype), torch.randn(width, dtype=dtype) if has_bias else None
    inputs = {seat: [torch.randn(length, width, dtype=dtype)] for seat, length in LENGTHS.items()}

    def function(given, state, batch):
        return kernels.convolve(*given, weight.to(device), bias.to(device) if has_bias else None, state, batch)

    def oracle(x, state):
        update = inspect.unwrap(getattr(stock, "torch_causal_conv1d_update", None) or stock.causal_conv1d_update)
        conv = update(x.T[None], state, weight[:, 0].float(), bias.float() if has_bias else None)
        return conv[0].T, state[0]

    check(function, oracle, inputs, torch.randn(SEATS, width, kept, dtype=state_dtype), device)


def delta_inputs(heads, key_dim, value_dim, decays, dtype):
    torch.manual_seed(0)

    def request(length):
        query, key = torch.nn.functional.normalize(torch.randn(2, length, heads, key_dim), dim=3).flatten(2)
        decay, rate = 0.5 + torch.rand(length, heads * decays) / 2, torch.rand(length, heads)
        return [part.to(dtype) for part in (query, key, torch.randn(length, heads * value_dim), decay, rate)]

    return {seat: request(length) for seat, length in LENGTHS.items()}


def stock_delta_rule(query, key, value, decay, rate, state):
    _, heads, key_dim, _ = state.shape
    # It scales the query itself, and takes the decay's logarithm.
    query, key, value = (part.view(1, len(part), heads, -1) for part in (query * key_dim**0.5, key, value))
    rule = inspect.unwrap(stock.torch_recurrent_gated_delta_rule)
    out, state = rule(query, key, value, decay.log()[None], rate[None], state, True)
    return out[0].flatten(1), state[0]


@pytest.mark.parametrize(
    ("heads", "key_dim", "value_dim", "dtype", "state_dtype"),
    [(2, 24, 21, FP32, FP32), (1, 128, 136, FP16, FP32), (2, 16, 16, FP32, FP16), (1, 5, 27, BF16, BF16)],
)
def test_delta_rule(implementation, heads, key_dim, value_dim, dtype, state_dtype):
    kernels, device = implementation
    inputs = delta_inputs(heads, key_dim, value_dim, 1, dtype)
    state = torch.randn(SEATS, heads, key_dim, value_dim, dtype=state_dtype)

    check(lambda given, *rest: kernels.delta_rule(*given, *rest), stock_delta_rule, inputs, state, device)


def test_delta_rule_with_a_decay_for_each_column_of_the_key(implementation):
    kernels, device = implementation
    heads, key_dim, value_dim = 2, 12, 20
    inputs = delta_inputs(heads, key_dim, value_dim, key_dim, FP32)

    def oracle(query, key, value, decay, rate, state):
        outs = []
        for token in zip(*(part.split(1) for part in (query, key, value, decay, rate)), strict=True):
            decayed = state.view(1, heads, key_dim, value_dim) * token[3].view(1, heads, key_dim, 1)
            out, state = stock_delta_rule(*token[:3], torch.ones(1, heads), token[4], decayed)
            outs.append(out)
        return torch.cat(outs), state

    state = torch.randn(SEATS, heads, key_dim, value_dim)
    check(lambda given, *rest: kernels.delta_rule(*given, *rest), oracle, inputs, state, device)
