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
