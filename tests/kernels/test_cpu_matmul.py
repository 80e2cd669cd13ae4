import os
import subprocess
import sys

import pytest
import torch

from pagedllm_kernels import DTYPES, Linear, cpu

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("columns", "depth"), [(1, 16), (7, 48), (64, 576), (131, 1552), (4100, 32), (21, 9008), (9, 1040)]
)
def test_linear_equals_torch_and_can_be_invariant(dtype, columns, depth):
    torch.manual_seed(0)
    # One element in, as a weight that is mapped from a file may lie.
    weight = torch.randn(columns * depth + 1).div(max(1, depth / 1000)).to(dtype)[1:].view(columns, depth)
    part = Linear(weight, torch.randn(columns).to(dtype))
    inputs = torch.randn(1, depth, 300).transpose(1, 2)
    expected = (inputs.double() @ weight.double().T + part.bias).float()
    whole = cpu.linear(inputs, part, invariant=True)
    torch.testing.assert_close(whole, expected, atol=3e-4, rtol=1e-5)
    for rows in (*range(18), 25, 33, 64, 132, 133):
        torch.testing.assert_close(cpu.linear(inputs[:, :rows], part), expected[:, :rows], atol=3e-4, rtol=1e-5)
        assert torch.equal(cpu.linear(inputs[:, 300 - rows :], part, invariant=True), whole[:, 300 - rows :])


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
