"""Each implementation's product with experts, against the reference."""

import pytest
import torch

from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm_kernels import Experts, reference

# Tokens, choices of each, experts, columns and depth. Between them they take every size of tile, and its edges.
SHAPES = {
    "one-token": (1, 2, 20, 80, 48),
    "few-rows-each": (23, 2, 5, 144, 144),
    "tens-of-rows-each": (40, 3, 3, 48, 32),
    "more-than-is-sorted-at-once": (530, 2, 2, 592, 16),
}


def make(shape, transposed, bias=True, dtype=torch.float32, shared=True):
    tokens, chosen, count, columns, depth = shape
    torch.manual_seed(0)
    weight = (torch.randn(count, columns, depth) / depth**0.5).to(dtype)
    biases = torch.randn(count, columns).to(dtype) if bias else None
    part = Experts(weight.mT.contiguous() if transposed else weight, biases, transposed)
    return torch.randn(tokens, 1 if shared else chosen, depth).to(dtype), torch.randint(count, (tokens, chosen)), part


def run(implementation, x, choices, part):
    kernels, device = load_implementation(implementation)
    part = part._replace(weight=part.weight.to(device), bias=None if part.bias is None else part.bias.to(device))
    return kernels.expert_linear(x.to(device), choices.to(device), part).cpu()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_reference_takes_each_row_through_its_expert(transposed):
    x, choices, part = make(SHAPES["few-rows-each"], transposed, shared=False)
    product = torch.einsum("tkd,tkdc->tkc" if transposed else "tkd,tkcd->tkc", x, part.weight[choices])
    torch.testing.assert_close(reference.expert_linear(x, choices, part), product + part.bias[choices])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("index", "shape"), list(enumerate(SHAPES.values())), ids=SHAPES)
def test_products_are_the_references(implementation, transposed, index, shape):
    case = make(shape, transposed, bias=index % 2 != transposed, shared=index < 2)
    torch.testing.assert_close(run(implementation, *case), reference.expert_linear(*case))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_half_precision(implementation, transposed):
    # The interpreter cannot multiply bf16.
    dtype = torch.float16 if "interpreted" in implementation else torch.bfloat16
    case = make(SHAPES["few-rows-each"], transposed, dtype=dtype)
    torch.testing.assert_close(run(implementation, *case), reference.expert_linear(*case))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_unknown_experts_give_zeros_and_nan_stays_where_it_is(implementation, transposed):
    x, _, part = make((5, 2, 4, 32, 32), transposed)
    choices = torch.tensor([[0, 2], [-1, 4], [2, 2**32], [0, 2], [2, 0]])
    expected = reference.expert_linear(x, choices, part)
    x[1] = x[3] = expected[3] = part.weight[1] = part.weight[3] = torch.nan

    actual = run(implementation, x, choices, part)

    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not actual[(choices < 0) | (choices > 3)].any()
