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
from pagedllm_kernels.cpu.products import product_op
from pagedllm_kernels.cpu.simd import FP32, INT64, LANES, advance, load, pointer, splat, store
from pagedllm_kernels.cpu.threads import call_kernel, claim, compile_kernel

# Every stage takes the same arguments, at these places. The last four are work space.
_X, _CHOICES, _WEIGHT, _BIAS, _OUT, _TOKENS, _SHARING, _EXPERTS, _COLUMNS, _DEPTH, _THREADS = range(1, 12)
_INPUTS, _RESULTS, _PLACES, _CALLS = range(12, 16)
# Then come constants: the product's kernel, the bytes of a weight, the bias's dtype, and the choices of a token.
_PRODUCT, _ITEM_SIZE, _BIAS_DTYPE, _CHOSEN = range(16, 20)
# A call is a task counter and the arguments of `product_op`, in cache lines of its own.
_CALL = 16
_PAIRS_A_TASK = 16


def expert_linear(x: Tensor, choices: Tensor, part: Experts) -> Tensor:
    part = Experts(part.weight.data, None if part.bias is None else part.bias.data, part.transposed)
    (_, columns, depth), (tokens, chosen), (weight, bias, _) = part.shape, choices.shape, part
    fits = x.shape in ((tokens, 1, depth), (tokens, chosen, depth)) and (bias is None or bias.dtype == weight.dtype)
    if not (fits and x.is_cpu and choices.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot multiply {list(x.shape)} on {x.device} by {list(weight.shape)} on {weight.device}.")
    wide, numbers, work = x.float().contiguous(), choices.float().contiguous(), OneCall(tokens)
    out, threads = wide.new_empty(tokens, chosen, columns), torch.get_num_threads()
    operands = wide.data_ptr(), x.shape[1] * depth, numbers.data_ptr(), chosen, out.data_ptr()
    Launches(expert_stages(part, *operands, tokens, threads, work.place, work.space)).run(())
    return out.to(x.dtype)


def expert_stages(
    part: Experts,
    x: Argument,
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
    work = (
        space(chosen * depth),
        space(chosen * columns),
        space(2 * chosen, 2 * count),
        space(0, 2 * (1 + count) * _CALL),
    )
    product = product_op(Linear(part.weight.data[0], None, part.transposed), 0, 0, 0, 0, lambda _: 0).kernel
    bias, bias_dtype = typed(part.bias, place)
    sizes = rows, chosen * depth // x_width, count, columns, depth, threads
    constants = product.address, part.weight.dtype.itemsize, bias_dtype, chosen
    arguments = (x, choices, place(part.weight), bias, out, *sizes, *work, *constants)
    return [[Op(kernel, arguments)] for kernel in _stages()]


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
                call[5], call[6], call[7], call[9] = rows, columns, depth, args[_BIAS_DTYPE]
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

    def multiply(args: Any) -> None:
        calls = pointer(args[_CALLS], INT64)
        for number in range(1, calls[0] + 1):
            call_kernel(args[_PRODUCT], advance(calls, number * _CALL))

    def scatter(args: Any) -> None:
        places, results, columns = pointer(args[_PLACES], INT64), pointer(args[_RESULTS], FP32), args[_COLUMNS]
        first = claim(args) * _PAIRS_A_TASK
        while first < args[_TOKENS] * args[_CHOSEN]:
            for pair in range(first, min(first + _PAIRS_A_TASK, args[_TOKENS] * args[_CHOSEN])):
                target, row = advance(pointer(args[_OUT], FP32), pair * columns), places[pair]
                for index in range(0, columns, LANES):
                    store(target, index, load(results, row * columns + index) if row >= 0 else splat(0))
            first = claim(args) * _PAIRS_A_TASK

    return [compile_kernel(stage) for stage in (sort, gather, multiply, scatter)]
