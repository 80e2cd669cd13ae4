import os
import subprocess
import sys

import pytest
import torch

import made_up_weights
from pagedllm_kernels import DTYPES, Experts, Linear, cpu, reference

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("columns", "depth"), [(1, 16), (7, 48), (64, 576), (131, 1552), (4100, 32), (21, 9008), (9, 1040)]
)
def test_linear_equals_torch_and_is_invariant(dtype, columns, depth):
    torch.manual_seed(0)
    # One element in, as a weight that is mapped from a file may lie.
    weight = torch.randn(columns * depth + 1).div(max(1, depth / 1000)).to(dtype)[1:].view(columns, depth)
    part = Linear(weight, torch.randn(columns).to(dtype))
    inputs = torch.randn(1, depth, 300).transpose(1, 2)
    expected = (inputs.double() @ weight.double().T + part.bias).float()
    whole = cpu.linear(inputs, part, invariant=True)
    torch.testing.assert_close(whole, expected, atol=3e-4, rtol=1e-5)
    for rows in (*range(18), 25, 33, 65, 92, 93):
        torch.testing.assert_close(cpu.linear(inputs[:, :rows], part), expected[:, :rows], atol=3e-4, rtol=1e-5)
        assert torch.equal(cpu.linear(inputs[:, 300 - rows :], part, invariant=True), whole[:, 300 - rows :])


def assert_right_and_invariant(part, numbers=None):
    x = torch.randn(70, part.shape[1])
    whole, expected = cpu.linear(x, part, True, numbers), reference.linear(x, part, True, numbers)
    torch.testing.assert_close(whole, expected, atol=1e-5 * expected.std().item(), rtol=1e-5)
    for rows in (*range(1, 12), 33):
        assert torch.equal(
            cpu.linear(x[-rows:], part, True, None if numbers is None else numbers[-rows:]), whole[-rows:]
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", made_up_weights.KINDS)
def test_quantised_weights_are_right_and_invariant(kind):
    torch.manual_seed(0)
    # Groups that end inside a piece of the depth, that span pieces, and tiles that pass the last column.
    for columns, depth, group in ((48, 64, 32), (3, 1536, 64), (131, 1632, 96), (21, 1408, 704)):
        bias = torch.randn(columns).half()
        part = made_up_weights.quantised(kind, columns, depth, group, 5 if kind == "fp8" else 1, bias)
        assert_right_and_invariant(part)


@pytest.mark.slow
def test_one_scale_for_a_whole_column():
    assert_right_and_invariant(made_up_weights.quantised("int8", 37, 1552, 1552, bias=torch.randn(37)))


@pytest.mark.slow
def test_every_fp8_code_has_its_value():
    part = made_up_weights.quantised("fp8", 256, 16, 16)
    part.weight.view(torch.uint8)[:] = torch.arange(256)[:, None]
    x = torch.eye(16)
    torch.testing.assert_close(cpu.linear(x, part), reference.linear(x, part), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("columns", "transposed"), [(3, False), (301, False), (80, True)])
def test_each_row_gets_its_own_adapters(dtype, columns, transposed):
    torch.manual_seed(0)
    settings = [(3, True, False, 0), (16, False, False, 1), (70, True, True, 0), (8, False, True, 1)]
    adapters = tuple(made_up_weights.adapter(columns, 48, rank, dtype, *rest) for rank, *rest in settings)
    weight = torch.randn(columns, 48)
    part = Linear(weight.T.contiguous() if transposed else weight, torch.randn(columns), transposed, adapters)

    assert_right_and_invariant(part)
    assert_right_and_invariant(part, torch.randint(3, (70,), dtype=torch.int32))


def test_a_transposed_weight_wider_than_any_span():
    torch.manual_seed(0)
    assert_right_and_invariant(Linear(torch.randn(48, 9008), torch.randn(9008), transposed=True))


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_are_invariant(transposed):
    torch.manual_seed(0)
    part = Experts(torch.randn(3, 704, 704), torch.randn(3, 704), transposed)
    x, choices = torch.randn(70, 1, 704), torch.randint(3, (70, 2))
    whole = cpu.expert_linear(x, choices, part)
    for rows in (1, 2, 9):
        assert torch.equal(cpu.expert_linear(x[-rows:], choices[-rows:], part), whole[-rows:])


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads(threads):
    x, weight = torch.randn(9, 32), torch.randn(37, 32)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(cpu.linear(x, Linear(weight, None)), x @ weight.T)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.skipif(cpu.simd.LANES != 16, reason="the other tests already run on narrow vectors")
def test_the_kernels_are_right_on_avx2_too(request):
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "not slow and not gpu",
        "-k",
        "cpu",
        str(request.path.parent),
    ]
    done = subprocess.run(command, env=os.environ | features, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


# The kernels take their unit as they are imported, so its module is loaded and changed first.
ON_ANOTHER_UNIT = """
import importlib.util, pathlib, sys, pytest, pagedllm_kernels
path = pathlib.Path(pagedllm_kernels.__file__).parent / "cpu" / "units.py"
spec = importlib.util.spec_from_file_location("pagedllm_kernels.cpu.units", path)
spec.loader.exec_module(units := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
units.UNIT = next(unit for unit in units.UNITS if unit.lanes == 16)._replace(pins=False)
from pagedllm_kernels import cpu
assert cpu.simd.LANES == 16
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.skipif(cpu.simd.LANES == 16, reason="the other tests already run on wide vectors")
def test_the_products_are_right_on_wide_vectors_too(request):
    """LLVM splits each vector into narrower ones."""
    chosen = "uint4-zeros or (own_adapters and dtype0)"
    command = [sys.executable, "-c", ON_ANOTHER_UNIT, "-q", "-k", chosen, str(request.path)]
    cache = {"NUMBA_CACHE_DIR": str(request.config.cache.mkdir("wide-kernels"))}  # Numba cannot tell the two apart
    done = subprocess.run(command, env=os.environ | cache, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
