"""The trials of the head and of experts. Their weights are too large to make up, so these read the model's own."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.contract import Experts, Linear, Norm
from pagedllm_kernels.gpu.matmul import products_for, suits_library
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import EXPERTS, HEAD, Inputs, Judge, Trial, is_interpreted

_CONVERTED_AT_ONCE = 2**24


@dataclass(frozen=True)
class HeadTrial(Trial):
    head: Linear = field(repr=False, compare=False)
    form: tuple[object, ...]
    invariant: bool
    KERNELS = (HEAD,)

    @classmethod
    def of(cls, head: Linear, invariant: bool) -> "HeadTrial":
        return cls(head.weight.device, head, form_of(head), invariant)

    def run(self, judge: Judge) -> None:
        inputs, weight = Inputs(self.device), self.head.weight
        for rows in row_counts(self.head):
            x = inputs.normal(rows, weight.shape[1], dtype=weight.dtype)
            if self.invariant or not suits_library(x, self.head):
                judge.hold(
                    HEAD,
                    functools.partial(gpu.linear, x, self.head, self.invariant),
                    functools.partial(exact_product, x, self.head),
                    functools.partial(difference, dtype=x.dtype),
                )


@dataclass(frozen=True)
class ExpertsTrial(Trial):
    part: Experts = field(repr=False, compare=False)
    form: tuple[object, ...]
    dtype: torch.dtype
    KERNELS = (EXPERTS,)

    @classmethod
    def of(cls, part: Experts, dtype: torch.dtype) -> "ExpertsTrial":
        return cls(part.weight.device, part, (*form_of(part), part.transposed), dtype)

    def run(self, judge: Judge) -> None:
        inputs, (count, _, depth) = Inputs(self.device), self.part.shape
        products = products_for(torch.empty(0, dtype=self.dtype, device=self.device), Linear(*self.part[:2]))
        # Tiles go by the mean rows of an expert. With two choices a token, these fill half a tile, or a whole one.
        filling = [count * products.short[0].rows // 2, count * products.medium[0].rows // 2]
        for number, tokens in enumerate(
            [3] if is_interpreted() else [1, count * products.short[0].rows // 4, *filling]
        ):
            x = inputs.normal(tokens, 1 + number % 2, depth, dtype=self.dtype)
            choices = inputs.integers(tokens, 2, high=count)
            choices[-1, -1] = count  # it names no expert
            judge.hold(
                EXPERTS,
                functools.partial(gpu.expert_linear, x, choices, self.part),
                functools.partial(reference.expert_linear, x, choices, self.part),
                functools.partial(difference, dtype=self.dtype),
            )


def form_of(part: Linear | Experts | Norm) -> tuple[object, ...]:
    return tuple((tuple(each.shape), each.dtype) if isinstance(each, Tensor) else None for each in part)


def row_counts(part: Linear) -> list[int]:
    """Those on both sides of each change of tiles, and of the last whose depth is split."""
    if is_interpreted():
        return [3]
    products = products_for(part.weight, part)
    edges = products.short[0].rows, products.medium[0].rows, products.few_rows
    return sorted({1, *(edge + more for edge in edges for more in (0, 1))} - {0})


def exact_product(x: Tensor, part: Linear) -> Tensor:
    """In fp32, with no more than a slice of the weight converted at a time."""
    columns, x = max(1, _CONVERTED_AT_ONCE // x.shape[1]), x.float()
    product = torch.cat([reference.linear(x, Linear(weight, None)) for weight in part.weight.split(columns)], 1)
    return product if part.bias is None else product.add_(part.bias)
