"""A program, step by step, with every value in fp32."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pagedllm_kernels.contract import Layout
from pagedllm_kernels.program import (
    Attend,
    Call,
    Context,
    Convolve,
    DeltaRule,
    ExpertProduct,
    Product,
    Program,
    Rowwise,
    Step,
    Value,
    reads,
    writes,
)
from pagedllm_kernels.reference.attention import paged_attention
from pagedllm_kernels.reference.cache import write_kv
from pagedllm_kernels.reference.experts import expert_linear
from pagedllm_kernels.reference.linear import linear
from pagedllm_kernels.reference.recurrent import convolve, delta_rule
from pagedllm_kernels.reference.rowwise import compute

Pages = Iterator[tuple[Layout, tuple[Tensor, Tensor]]]


class Decoder:
    def __init__(self, program: Program, invariant: bool = False) -> None:
        self._program = program

    def pays(self, hidden: Tensor) -> bool:
        return True

    def run(self, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        values = {value: given.float() for value, given in zip(self._program.inputs, inputs, strict=True)}
        pages = zip(context.layouts, context.caches, strict=True)
        for step in self._program.steps:
            if isinstance(step, Rowwise):
                for op in step.ops:
                    values[op.out] = compute(op, values, inputs[0])
            else:
                results = _results(step, values, pages, context)
                values |= {out: result.flatten(1).float() for out, result in zip(writes(step), results, strict=True)}
        return [values[value].to(value.dtype).contiguous() for value in self._program.outputs]


def _results(step: Step, values: dict[Value, Tensor], pages: Pages, context: Context) -> Sequence[Tensor]:
    given, batch = [values[value].contiguous() for value in reads(step)], context.requests.batch
    match step:
        case Product(_, _, parts):
            return [linear(given[0], part, adapters=context.adapters) for part in parts]
        case ExpertProduct(_, _, _, part):
            return [expert_linear(given[0].unflatten(1, (-1, part.shape[2])), given[1].long(), part)]
        case Convolve(_, _, weight, bias, state):
            return [convolve(given[0], weight, bias, context.states(state), batch)]
        case DeltaRule():
            query, key, value, decay, rate = given
            return [delta_rule(query, key, value, decay, rate, context.states(step.state), batch)]
        case Call(_, inputs, function, _):
            return function(*(values[value].to(value.dtype, copy=True).contiguous() for value in inputs))
    assert isinstance(step, Attend)
    return [_attend(step, given, *next(pages))]


def _attend(step: Attend, given: list[Tensor], layout: Layout, cache: tuple[Tensor, Tensor]) -> Tensor:
    if step.key is not None:
        key, value = (each.unflatten(1, (cache[0].shape[1], -1)) for each in given[1:])
        write_kv(key, value, *cache, layout.slots)
    sinks, slopes = (None if each is None else each.float() for each in (step.sinks, step.slopes))
    query, batch = given[0].unflatten(1, (step.heads, -1)), layout.batch
    return paged_attention(
        query, *cache, batch, step.scale, step.window, step.softcap, chunked=step.chunked, sinks=sinks, slopes=slopes
    )
