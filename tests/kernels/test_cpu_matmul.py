import os
import subprocess
import sys

import pytest
import torch

from pagedllm_kernels import DTYPES, Linear, cpu

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("columns", "depth"), [(1, 16), (7, 48), (64, 576), (131, 1552), (4100, 32)])
def test_linear_equals_torch(dtype, columns, depth):
    torch.manual_seed(0)
    # One element in, as a weight that is mapped from a file may lie.
    weight = torch.randn(columns * depth + 1).to(dtype)[1:].view(columns, depth)
    for rows in (*range(15), 19, 33, 64, 120, 121, 300):
        x = torch.randn(1, depth, rows).transpose(1, 2)
        expected = (x.double() @ weight.double().T).float()
        torch.testing.assert_close(cpu.linear(x, Linear(weight, None), True), expected, atol=3e-4, rtol=1e-5)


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
