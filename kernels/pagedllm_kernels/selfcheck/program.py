"""The trials of a program: one for each distinct instruction, on made-up inputs and weights.

Attention has trials of its own. A `Call` is torch's work, and may be a collective, so it is never run here.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels import reference
from pagedllm_kernels.contract import FP8, Linear
from pagedllm_kernels.gpu import decoder
from pagedllm_kernels.gpu.attention import MOST_SPLIT_TOKENS
from pagedllm_kernels.gpu.instructions import ExpertProjection, GatedProjection, Projection, Recurrence, Rows
from pagedllm_kernels.gpu.library import activate
from pagedllm_kernels.gpu.lowering import lower
from pagedllm_kernels.gpu.product_tiles import products_for
from pagedllm_kernels.gpu.tiles import chip_of, tiles_in
from pagedllm_kernels.program import Convolve, Load, Program, Value, reads, tensors_of
from pagedllm_kernels.reference import recurrent
from pagedllm_kernels.reference.rowwise import compute
from pagedllm_kernels.selfcheck.attention import Case, any_difference, cache_and_slots, copy_of, make_batch
from pagedllm_kernels.selfcheck.needs import AttentionShape, Needs, StateForm
from pagedllm_kernels.selfcheck.products import ExpertsTrial, exact_product, form_of, random_like, row_counts
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import (
    GATED_PRODUCT,
    PRODUCT,
    RECURRENCE,
    ROWWISE,
    Inputs,
    Judge,
    Trial,
    is_interpreted,
)

_MOST_ROWS = 16384


def trials_of(program: Program, needs: Needs) -> Iterator[Trial]:
    device = (tensors_of(program) or needs.attention)[0].device
    instructions = lower(program).instructions
    writers = {register: place for place, each in enumerate(instructions) for register in each.writes}
    for each, after in zip(instructions, [*instructions[1:], None], strict=True):
        match each:
            case Rows():
                products = [writers[register] if register.split else None for register in each.reads]
                yield from (RowsTrial.of(device, each, products, shape) for shape in _caches(each, after, needs))
            case Projection() | GatedProjection():
                yield ProductTrial.of(device, each, needs.invariant)
            case ExpertProjection():
                yield ExpertsTrial.of(each.step.part, each.reads[0].dtype)
            case Recurrence():
                yield RecurrenceTrial.of(device, each, needs.states[each.step.state])


def _caches(rows: Rows, attention: Any, needs: Needs) -> list[AttentionShape | None]:
    """One shape for each kind of cache that it will write."""
    if (heads := rows.form.heads) is None:
        return [None]
    key_dim, value_dim = heads.key.width // heads.kv_heads, heads.value.width // heads.kv_heads
    own = heads.kv_heads, heads.kv_heads, key_dim, key_dim, value_dim
    pools = dict.fromkeys((shape.page_size, shape.fp8) for shape in needs.attention)
    return [AttentionShape(torch.device("meta"), attention.step.dtype, *own, *pool) for pool in pools]


@dataclass(frozen=True)
class RowsTrial(Trial):
    rows: Rows = field(repr=False, compare=False)
    # They are only arguments, so one layer's will do for all. But a factor of zero could hide a fault.
    constants: list[float] = field(compare=False)
    form: tuple[object, ...]
    products: tuple[int | None, ...]  # for each operand, the first that comes from the same product, if it does
    shape: AttentionShape | None
    KERNELS = (ROWWISE,)

    @classmethod
    def of(cls, device: torch.device, rows: Rows, products: list[int | None], shape: AttentionShape | None) -> Trial:
        weights = [each.dtype for each in rows.settings if isinstance(each, Tensor)]
        form = rows.kernel.digest, *(each.dtype for each in rows.reads), *rows.dtypes, *weights
        firsts = tuple(None if each is None else products.index(each) for each in products)
        return cls(device, rows, [each for each in rows.settings if isinstance(each, float)], form, firsts, shape)

    def run(self, judge: Judge) -> None:
        inputs, rows, tokens = Inputs(self.device), self.rows, 3 if is_interpreted() else 37
        ops = [op._replace(tensor=_like(inputs, op.tensor)) if isinstance(op, Load) else op for op in rows.form.ops]
        form = rows.form._replace(ops=tuple(ops))
        cache, slots = cache_and_slots(inputs, self.shape, tokens) if self.shape else (None, None)
        like = torch.empty(tokens, 0, device=self.device)

        def kernel(operands: list[Tensor]) -> list[Tensor]:
            copy = cache and copy_of(cache)
            outs = rows.kernel.launch(like, operands, list(form.settings().values()), rows.dtypes, copy, slots)
            return [*outs, *(copy or ())]

        def plain(operands: list[Tensor]) -> list[Tensor]:
            values = {value: _summed(each) for value, each in zip(form.operands, operands, strict=True)}
            for op in ops:
                values[op.out] = compute(op, values, like)
            outs = [values[value].to(dtype) for value, dtype in zip(form.stores, rows.dtypes, strict=True)]
            if cache is None or slots is None or form.heads is None:
                return outs
            key, value = (values[each].unflatten(1, (form.heads.kv_heads, -1)) for each in form.heads[:2])
            reference.write_kv(key, value, *(copy := copy_of(cache)), slots)
            return [*outs, *copy]

        # A product's results are in fp32 or not by the size of the step, and each way is compiled apart.
        products = sorted({each for each in self.products if each is not None})
        for split in itertools.product((False, True), repeat=len(products)):
            operands = self._operands(inputs, tokens, set(itertools.compress(products, split)))
            judge.hold(ROWWISE, functools.partial(kernel, operands), functools.partial(plain, operands), _differences)

    def _operands(self, inputs: Inputs, tokens: int, split: set[int]) -> list[Tensor]:
        return [
            inputs.normal(3, tokens, value.width, dtype=torch.float32, spread=0.6)
            if product in split
            else _random(inputs, tokens, value, register.dtype)[None if register.split else ...]
            for value, register, product in zip(self.rows.form.operands, self.rows.reads, self.products, strict=True)
        ]


@dataclass(frozen=True)
class ProductTrial(Trial):
    parts: tuple[Linear, ...] = field(repr=False, compare=False)
    form: tuple[object, ...]
    dtype: torch.dtype
    activation: str | None  # if they are gate and up
    invariant: bool

    @classmethod
    def of(cls, device: torch.device, projection: Projection | GatedProjection, invariant: bool) -> Trial:
        parts, activation = tuple(projection.parts), getattr(projection, "activation", None)
        return cls(device, parts, form_of(parts), projection.reads[0].dtype, activation, invariant)

    @property
    def kernels(self) -> tuple[str, ...]:
        return (GATED_PRODUCT if self.activation else PRODUCT,)

    def run(self, judge: Judge) -> None:
        inputs = Inputs(self.device)
        parts = [random_like(part, inputs) for part in self.parts]
        highest = max((adapter.number for part in parts for adapter in part.adapters), default=0)
        for rows in self._row_counts():
            x = inputs.normal(rows, parts[0].shape[1], dtype=self.dtype)
            for numbers in [None, *[inputs.integers(rows, high=highest + 2).int()] * (highest > 0)]:
                kernel, plain = (functools.partial(each, x, parts, numbers) for each in (self._kernel, self._plain))
                judge.hold(self.kernels[0], kernel, plain, functools.partial(any_difference, dtype=self.dtype))

    def _kernel(self, x: Tensor, parts: list[Linear], numbers: Tensor | None) -> tuple[Tensor, ...]:
        if self.activation:
            return (decoder.gated(x, parts[0], parts[1], self.activation, self.invariant, adapters=numbers),)
        return tuple(map(_summed, decoder.project(x, parts, self.invariant, adapters=numbers)))

    def _plain(self, x: Tensor, parts: list[Linear], numbers: Tensor | None) -> tuple[Tensor, ...]:
        results = [exact_product(x, part, numbers) for part in parts]
        if self.activation:
            results = [activate(results[0], self.activation).mul_(results[1])]
        return tuple(result.to(x.dtype) for result in results)

    def _row_counts(self) -> list[int]:
        counts = row_counts(self.parts[0])
        if is_interpreted():
            return counts
        x = torch.empty(0, dtype=self.dtype, device=self.device)
        large = products_for(x, self.parts[0]).large[bool(self.activation)]
        columns = min(part.shape[0] for part in self.parts)
        # The largest tiles are taken only where there is one for each processor.
        filling = large.rows * tiles_in(chip_of(self.device).processors, tiles_in(columns, large.columns))
        return [*counts, MOST_SPLIT_TOKENS, min(max(filling, MOST_SPLIT_TOKENS) + 3, _MOST_ROWS)]


@dataclass(frozen=True)
class RecurrenceTrial(Trial):
    recurrence: Recurrence = field(repr=False, compare=False)
    form: tuple[object, ...]
    state: StateForm
    KERNELS = (RECURRENCE,)

    @classmethod
    def of(cls, device: torch.device, recurrence: Recurrence, state: StateForm) -> Trial:
        step = recurrence.step
        form = *((value.width, value.dtype) for value in reads(step)), *map(form_of, tensors_of(step))
        return cls(device, recurrence, form, state)

    def run(self, judge: Judge) -> None:
        inputs, step = Inputs(self.device), self.recurrence.step
        counts = (1, 3) if is_interpreted() else (1, 37, 2)
        tokens = sum(counts)
        batch = make_batch(inputs, Case([(count, count) for count in counts], (tokens, len(counts) + 1)), 2, 16)
        state = inputs.normal(len(counts) + 1, *self.state.shape, dtype=self.state.dtype)
        given: list[Tensor | None] = []
        if isinstance(step, Convolve):
            weights = [each if each is None else _like(inputs, each) for each in (step.weight, step.bias)]
            name, given = "convolve", [_random(inputs, tokens, step.x, step.x.dtype), *weights]
        else:
            query, key, value, decay, rate = (_random(inputs, tokens, each, each.dtype) for each in reads(step))
            # With longer keys the state would grow from token to token, and its rounding with it.
            name, given = (
                "delta_rule",
                [query, key / self.state.shape[1] ** 0.5, value, decay.sigmoid(), rate.sigmoid()],
            )

        def stepped(function: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
            return function(*given, after := state.clone(), batch), after

        kernel, plain = (functools.partial(stepped, getattr(module, name)) for module in (decoder, recurrent))
        coarsest = max(self.state.dtype, self.recurrence.writes[0].dtype, key=lambda dtype: torch.finfo(dtype).eps)
        judge.hold(RECURRENCE, kernel, plain, functools.partial(any_difference, dtype=coarsest))


def _like(inputs: Inputs, tensor: Tensor) -> Tensor:
    return inputs.normal(*tensor.shape, dtype=tensor.dtype, mean=0.5, spread=0.5)


def _random(inputs: Inputs, tokens: int, value: Value, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return inputs.normal(tokens, value.width, dtype=dtype)
    return inputs.integers(tokens, value.width, high=4).to(dtype)


def _summed(operand: Tensor) -> Tensor:
    return operand.sum(0, dtype=torch.float32) if operand.ndim == 3 else operand


def _differences(actual: list[Tensor], expected: list[Tensor]) -> str:
    """Each to the rounding of its own dtype. All tokens make one row, since one token may have a single column."""
    found = [""]
    for got, wanted in zip(actual, expected, strict=True):
        dtype = wanted.dtype if wanted.is_floating_point() and wanted.dtype != FP8 else torch.float32
        found.append(difference(got.reshape(1, -1), wanted.reshape(1, -1), dtype))
    return max(found)
