"""The trials of the head and of experts, and what every trial of a product needs.

Those two have weights too large to make up, so they read the model's own.
"""

import functools
import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.contract import DTYPES, Adapter, Experts, Linear, Quantisation, ScaleCodes
from pagedllm_kernels.gpu.library import library_project
from pagedllm_kernels.gpu.matmul import suits_library
from pagedllm_kernels.gpu.product_tiles import products_for
from pagedllm_kernels.gpu.tiles import chip_of, tiles_in
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import EXPERTS, HEAD, Inputs, Judge, Trial, is_interpreted

# The size of a random code's number.
_TYPICAL_NUMBERS = {"int8": 80, "uint8": 80, "fp8": 100, "uint4": 5, "table4": 1}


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
        inputs, dtypes = Inputs(self.device), [self.head.weight.dtype]
        if self.head.quantisation is not None:
            # Codes do not show the dtype of their inputs. The interpreter has no arithmetic in bf16.
            dtypes = [dtype for dtype in DTYPES if dtype != torch.bfloat16 or not is_interpreted()]
        for dtype, rows in itertools.product(dtypes, row_counts(self.head)):
            x = inputs.normal(rows, self.head.shape[1], dtype=dtype)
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
        return cls(part.weight.device, part, form_of(part), dtype)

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


def form_of(part: object) -> tuple[object, ...]:
    """All that its kernels are compiled for: a weight's shapes, dtypes and kind, without its numbers."""
    if isinstance(part, Tensor):
        return tuple(part.shape), part.dtype
    if isinstance(part, tuple):
        return type(part).__name__, *map(form_of, part)
    return () if isinstance(part, float) else (part,)


def random_like(part: Linear, inputs: Inputs) -> Linear:
    """One of the same form. A verdict is kept for any such model, so it must not rest on, say, a bias of zero."""

    def like(tensor: Tensor, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        return inputs.normal(*tensor.shape, dtype=tensor.dtype, mean=mean, spread=spread)

    def adapter_like(adapter: Adapter) -> Adapter:
        return adapter._replace(
            down=like(adapter.down, spread=depth**-0.5),
            up=like(adapter.up, spread=len(adapter.down) ** -0.5),
            scale=0.75,
            bias=None if adapter.bias is None else like(adapter.bias),
            gains=None if adapter.gains is None else like(adapter.gains, 1.0, 0.3),
        )

    depth = part.shape[1]
    if part.quantisation is None:
        part = part._replace(weight=like(part.weight, spread=depth**-0.5))
    else:
        part = _random_codes(part, part.quantisation, inputs)
    return part._replace(
        bias=None if part.bias is None else like(part.bias),
        adapters=tuple(map(adapter_like, part.adapters)),
    )


def _random_codes(part: Linear, kind: Quantisation, inputs: Inputs) -> Linear:
    def octets(count: int) -> Tensor:
        return inputs.integers(tiles_in(count, 8), low=-(2**63), high=2**63 - 1).view(torch.uint8)[:count]

    def bits_like(tensor: Tensor) -> Tensor:
        return octets(tensor.nbytes).view(tensor.dtype).view(tensor.shape)

    def near(size: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return inputs.normal(*shape, dtype=dtype, mean=size, spread=size / 3)

    codes = octets(kind.columns * kind.depth * kind.bits // 8)
    if kind.codes == "fp8":
        codes.masked_fill_(codes & 0x7F == 0x7F, 0)  # NaN
    scale = kind.depth**-0.5 / _TYPICAL_NUMBERS[kind.codes]
    if (coded := kind.scale_codes) is None:
        scales = near(scale, *kind.scales.shape, dtype=kind.scales.dtype)
    else:
        scales, steps = bits_like(kind.scales), inputs.normal(256, dtype=torch.float32)
        coded = ScaleCodes(steps, near(scale / 3, *coded.factors.shape), near(scale, *coded.offset.shape))
    zeros = None if kind.zeros is None else bits_like(kind.zeros)
    table = None if kind.table is None else inputs.normal(16, dtype=torch.float32)
    kind = kind._replace(scales=scales, zeros=zeros, table=table, scale_codes=coded)
    return part._replace(weight=codes.view(part.weight.dtype).view(part.weight.shape), quantisation=kind)


def row_counts(part: Linear) -> list[int]:
    """Those on both sides of each change of tiles, and of the last whose depth is split."""
    if is_interpreted():
        return [3]
    # A quantised weight's tiles go by its inputs, which may be in any precision.
    tables = chip_of(part.weight.device).products
    edges = set()
    for products in tables.values() if part.quantisation else [products_for(part.weight, part)]:
        edges |= {products.short[0].rows, products.medium[0].rows, products.few_rows}
        if part.quantisation and products.packed:
            edges.add(products.packed.rows)
    return sorted({1, *(edge + more for edge in edges for more in (0, 1))} - {0})


def exact_product(x: Tensor, part: Linear, adapters: Tensor | None = None) -> Tensor:
    """In fp32, with no more than a slice of the weight converted at a time."""
    return library_project(x.float(), [part], False, adapters=adapters)[0][0]
