"""Products of bf16 inputs, on each unit for them that this CPU has."""

import pytest
import torch

import made_up_weights
from pagedllm_kernels import Experts, Linear, cpu, reference
from pagedllm_kernels.cpu import products, units
from pagedllm_kernels.cpu.launches import Launches
from pagedllm_kernels.cpu.operands import OneCall
from pagedllm_kernels.reference.linear import dense_weight

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(params=units.PAIR_UNITS, ids=lambda unit: unit.name)
def unit(request, monkeypatch):
    if request.param not in units.PRESENT_PAIR_UNITS:
        pytest.skip(f"this CPU lacks {request.param.name}")
    monkeypatch.setattr(products, "PRESENT_PAIR_UNITS", [request.param])
    torch.manual_seed(0)
    return request.param


def unrounded(x, part):
    """The sums as a program keeps them. Rounding them to bf16 would hide most faults of order."""
    wide, call = x.float().contiguous(), OneCall(len(x))
    out = torch.full((len(x), part.shape[0]), torch.nan)
    operands = wide.data_ptr(), torch.bfloat16, [out.data_ptr()], len(x), 2, 0
    Launches(products.linear_stages([part], *operands, call.place, call.space)).run(())
    return out


def assert_right_and_invariant(part, unit):
    assert products.pair_unit(part, torch.bfloat16) == unit
    x = torch.randn(300, part.shape[1])
    x[280] = torch.nan  # a row that no other may see
    whole = unrounded(x, part)
    expected = (x.bfloat16().double() @ dense_weight(part).bfloat16().double().T + part.bias).float()
    torch.testing.assert_close(whole, expected, atol=2e-5 * expected[0].std().item(), rtol=1e-5, equal_nan=True)
    for rows in (0, 1, 2, 3, 15, 16, 17, 31, 32, 33, 49, 257):
        torch.testing.assert_close(
            unrounded(x[300 - rows :], part), whole[300 - rows :], atol=0, rtol=0, equal_nan=True
        )


@pytest.mark.parametrize(("columns", "depth"), [(32, 32), (33, 96), (131, 1568), (4100, 64), (70, 4512), (700, 3360)])
def test_dense_weights(unit, columns, depth):
    # One element in, as a weight that is mapped from a file may lie.
    weight = torch.randn(columns * depth + 1).bfloat16()[1:].view(columns, depth)
    assert_right_and_invariant(Linear(weight, torch.randn(columns).bfloat16()), unit)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [each for each in units.PAIR_UNITS if each.unpacks], indirect=True, ids=["AMX"])
@pytest.mark.parametrize("kind", [*made_up_weights.KINDS, "transposed"])
def test_weights_that_are_copied_first(unit, kind):
    # Groups that end inside a piece of the depth, that span pieces, and blocks that pass the last column.
    for columns, depth, group in ((48, 64, 32), (2064, 160, 32), (144, 1632, 96), (32, 2816, 704), (48, 1568, 1568)):
        bias = torch.randn(columns).bfloat16()
        if kind == "transposed":
            part = Linear(torch.randn(depth, columns).bfloat16(), bias, transposed=True)
        else:
            part = made_up_weights.quantised(kind, columns, depth, group, 5 if kind == "fp8" else 1, bias)
        assert_right_and_invariant(part, unit)


@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_experts(unit, transposed):
    weight = torch.randn(5, 96, 160).div(12).bfloat16()
    part = Experts(weight.mT.contiguous() if transposed else weight, torch.randn(5, 96).bfloat16(), transposed)
    x, choices = torch.randn(70, 1, 160).bfloat16(), torch.randint(4, (70, 2))
    whole = cpu.expert_linear(x, choices, part)
    torch.testing.assert_close(whole, reference.expert_linear(x, choices, part))
    for rows in (1, 2, 9):
        assert torch.equal(cpu.expert_linear(x[-rows:], choices[-rows:], part), whole[-rows:])


@pytest.mark.parametrize(("columns", "depth"), [(5, 64), (64, 48)])
def test_shapes_that_a_unit_may_not_fit(unit, columns, depth):
    x, part = torch.randn(19, depth).bfloat16(), Linear(torch.randn(columns, depth).bfloat16(), None)
    torch.testing.assert_close(cpu.linear(x, part), reference.linear(x, part))


def test_inputs_that_stock_keeps_in_fp32_are_not_rounded(unit):
    x, part = torch.randn(19, 64), Linear(torch.randn(64, 64).bfloat16(), None)
    torch.testing.assert_close(cpu.linear(x, part), reference.linear(x, part), atol=1e-5, rtol=1e-5)
