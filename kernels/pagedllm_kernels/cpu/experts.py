"""Products with a stack of experts, as one program: sort the rows by expert, multiply, and put them back.

A *pair* is a token and one of its choices. Sorting writes a call of the linear kernel for each expert that was
chosen, and the threads go through these calls without waiting for each other.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.contract import Experts, Linear
from pagedllm_kernels.cpu.launches import Argument, Launches, Op
from pagedllm_kernels.cpu.operands import OneCall, Place, Space, typed
from pagedllm_kernels.cpu.pairs import OVERRUN, pack_op
from pagedllm_kernels.cpu.products import pair_unit, product_op
from pagedllm_kernels.cpu.simd import FP32, INT64, LANES, advance, load, pointer, splat, store
from pagedllm_kernels.cpu.threads import call_kernel, claim, compile_kernel

# Every stage takes the same arguments, at these places. The last five are work space.
_X, _CHOICES, _WEIGHT, _BIAS, _OUT, _TOKENS, _SHARING, _EXPERTS, _COLUMNS, _DEPTH, _THREADS = range(1, 12)
_INPUTS, _RESULTS, _PLACES, _CALLS, _PACKED = range(12, 17)
# Then come constants: the bytes of a weight, the bias's dtype, the choices of a token, the depth as the product
# counts it, and `PairUnit.interleaved` or zero. The last two say which kernel a stage calls, with which half of a call.
_ITEM_SIZE, _BIAS_DTYPE, _CHOSEN, _COUNTED_DEPTH, _INTERLEAVED, _KERNEL, _HALF = range(17, 24)
# A call has a task counter and arguments for the product, and then for `pack_op`, in cache lines of their own.
_PACK, _CALL = 16, 24
_PAIRS_A_TASK = 16


def expert_linear(x: Tensor, choices: Tensor, part: Experts) -> Tensor:
    part = Experts(part.weight.data, None if part.bias is None else part.bias.data, part.transposed)
    (_, columns, depth), (tokens, chosen), (weight, bias, _) = part.shape, choices.shape, part
    fits = x.shape in ((tokens, 1, depth), (tokens, chosen, depth)) and (bias is None or bias.dtype == weight.dtype)
    if not (fits and x.is_cpu and choices.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot multiply {list(x.shape)} on {x.device} by {list(weight.shape)} on {weight.device}.")
    wide, numbers, work = x.float().contiguous(), choices.float().contiguous(), OneCall(tokens)
    out, threads = wide.new_empty(tokens, chosen, columns), torch.get_num_threads()
    operands = wide.data_ptr(), x.dtype, x.shape[1] * depth, numbers.data_ptr(), chosen, out.data_ptr()
    Launches(expert_stages(part, *operands, tokens, threads, work.place, work.space)).run(())
    return out.to(x.dtype)


def expert_stages(
    part: Experts,
    x: Argument,
    dtype: torch.dtype,
    x_width: int,
    choices: Argument,
    chosen: int,
    out: Argument,
    rows: Argument,
    threads: Argument,
    place: Place,
    space: Space,
) -> list[list[Op]]:
    """`expert_linear` for plain fp32 `x`, `[rows, x_width]`, and `choices` held as fp32 numbers."""
    count, columns, depth = part.shape
    one = Linear(part.weight.data[0], None, part.transposed)
    unit = pair_unit(one, dtype)
    work = (
        space(chosen * depth),
        space(chosen * columns),
        space(2 * chosen, 2 * count),
        space(0, 2 * (1 + count) * _CALL),
        space(chosen * depth // 2, OVERRUN) if unit else 0,
    )
    product = product_op(one, unit)(one, 0, 0, 0, 0, lambda _: 0)
    bias, bias_dtype = typed(part.bias, place)
    sizes = rows, chosen * depth // x_width, count, columns, depth, threads
    constants = part.weight.dtype.itemsize, bias_dtype, chosen, product.arguments[6], unit.interleaved if unit else 0
    arguments = (x, choices, place(part.weight), bias, out, *sizes, *work, *constants)
    sort, gather, call_each, scatter = _stages()
    called = [(pack_op(unit, 0, 0, 0, 0), _PACK)] if unit else []
    calls = [Op(call_each, (*arguments, op.kernel.address, half)) for op, half in (*called, (product, 0))]
    return [[op] for op in (Op(sort, arguments), Op(gather, arguments), *calls, Op(scatter, arguments))]


@functools.cache
def _stages() -> list[Any]:
    def sort(args: Any) -> None:
        """Give each pair its row, or -1, and write the calls after their number."""
        if claim(args):
            return
        choices, places, calls = (
            pointer(args[_CHOICES], FP32),
            pointer(args[_PLACES], INT64),
            pointer(args[_CALLS], INT64),
        )
        pairs, experts, columns, depth = args[_TOKENS] * args[_CHOSEN], args[_EXPERTS], args[_COLUMNS], args[_DEPTH]
        counts = advance(places, pairs)
        for expert in range(experts):
            counts[expert] = 0
        for pair in range(pairs):
            if 0 <= choices[pair] < experts:
                counts[int(choices[pair])] += 1
        calls[0], top = 0, 0
        for expert in range(experts):
            rows, counts[expert] = counts[expert], top
            if rows:
                calls[0] += 1
                call, offset = advance(calls, calls[0] * _CALL), expert * columns * args[_ITEM_SIZE]
                call[0], call[1], call[2] = 0, args[_INPUTS] + 4 * top * depth, args[_WEIGHT] + offset * depth
                call[3], call[4] = args[_BIAS] + offset if args[_BIAS] else 0, args[_RESULTS] + 4 * top * columns
                call[5], call[6], call[7], call[9] = rows, columns, args[_COUNTED_DEPTH], args[_BIAS_DTYPE]
                if args[_INTERLEAVED]:
                    pack = advance(call, _PACK)
                    pack[0], pack[1], pack[2] = 0, call[1], args[_PACKED] + 2 * top * depth
                    pack[3], pack[4], pack[5], call[1] = rows, depth, args[_INTERLEAVED], pack[2]
                top += rows
        for number in range(1, calls[0] + 1):
            # The threads that a call is to find tasks for. Among many calls, its longest tasks are short enough.
            calls[number * _CALL + 8] = max(1, min(args[_THREADS], 2 * args[_THREADS] // calls[0]))
        for pair in range(pairs):
            places[pair] = -1
            if 0 <= choices[pair] < experts:
                places[pair] = counts[int(choices[pair])]
                counts[int(choices[pair])] += 1

    def gather(args: Any) -> None:
        places, inputs, depth = pointer(args[_PLACES], INT64), pointer(args[_INPUTS], FP32), args[_DEPTH]
        first = claim(args) * _PAIRS_A_TASK
        while first < args[_TOKENS] * args[_CHOSEN]:
            for pair in range(first, min(first + _PAIRS_A_TASK, args[_TOKENS] * args[_CHOSEN])):
                source, row = advance(pointer(args[_X], FP32), pair // args[_SHARING] * depth), places[pair]
                for index in range(0, depth if row >= 0 else 0, LANES):
                    store(inputs, row * depth + index, load(source, index))
            first = claim(args) * _PAIRS_A_TASK

    def call_each(args: Any) -> None:
        calls = pointer(args[_CALLS], INT64)
        for number in range(1, calls[0] + 1):
            call_kernel(args[_KERNEL], advance(calls, number * _CALL + args[_HALF]))

    def scatter(args: Any) -> None:
        places, results, columns = pointer(args[_PLACES], INT64), pointer(args[_RESULTS], FP32), args[_COLUMNS]
        first = claim(args) * _PAIRS_A_TASK
        while first < args[_TOKENS] * args[_CHOSEN]:
            for pair in range(first, min(first + _PAIRS_A_TASK, args[_TOKENS] * args[_CHOSEN])):
                target, row = advance(pointer(args[_OUT], FP32), pair * columns), places[pair]
                for index in range(0, columns, LANES):
                    store(target, index, load(results, row * columns + index) if row >= 0 else splat(0))
            first = claim(args) * _PAIRS_A_TASK

    return [compile_kernel(stage) for stage in (sort, gather, call_each, scatter)]
