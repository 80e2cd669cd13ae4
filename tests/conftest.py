"""Runs the Triton kernels on a GPU where there is one, and in Triton's interpreter where there is none."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each took every core would spin against each other. Tests of threading set their own count.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

if not HAS_GPU:
    # Triton reads this when a kernel is defined, and it defines some of its own on import.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in", action="store_true", help="Run the CPU twins of the GPU tests on the stand-in for CUDA."
    )


@pytest.fixture(autouse=True)
def on_the_stand_in(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if request.config.getoption("--stand-in") and parameters.get("device") == "cpu":
        import stand_in

        with stand_in.installed(total=2**32):
            yield
    else:
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def audited_pages():
    """Whenever an engine goes idle, every page must be accounted for."""
    from audit import auditing

    with auditing() as faults:
        yield
    assert not faults


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)
