"""One kernel for all `Rowwise` steps. It interprets a list of instructions, a token's row at a time.

A row stays in the nearest cache, so a pass for each op costs little beside the products, and nothing is compiled for
a new model. `instructions.py` writes the list.
"""

import functools
import math
from typing import Any

import torch
from numpy import float32

from pagedllm_kernels.cpu.functions import gelu, gelu_tanh, if_equal, if_less, sigmoid, tanh
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT64,
    LANES,
    advance,
    compiled,
    exp,
    lane,
    load,
    pointer,
    read,
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import call_kernel, claim, compile_kernel

NAMES = (
    *("add", "sub", "mul", "div", "maximum", "minimum", "less", "equal", "where"),
    *("copy", "exp", "sigmoid", "silu", "gelu_tanh", "gelu", "tanh"),
    *("log", "sqrt", "rsqrt", "softplus", "floor"),
    *("load_float32", "load_bfloat16", "load_float16", "pick", "sum", "max", "top", "take", "put"),
)
_ADD, _SUB, _MUL, _DIV, _MAXIMUM, _MINIMUM, _LESS, _EQUAL, _WHERE = range(9)
_COPY, _EXP, _SIGMOID, _SILU, _GELU_TANH, _GELU, _TANH = range(9, 16)
_LOG, _SQRT, _RSQRT, _SOFTPLUS, _FLOOR = range(16, 21)
_LOAD_FP32, _LOAD_BF16, _LOAD_FP16, _PICK, _SUM, _MAX, _TOP, _TAKE, _PUT = range(21, 30)
# An instruction is its name's number, the result's width and three more sizes. Then come the result and three operands,
# each as its kind of place, a number, and how many floats lie between two tokens' rows.
OPERANDS, SIZE = 5, 17
# A variable's number; bytes into the thread's own space; an address, of a vector that is full of a constant.
OUTSIDE, OWN, CONSTANT = range(3)
_BF16, _FP16 = ELEMENTS[torch.bfloat16], ELEMENTS[torch.float16]


@functools.cache
def kernel() -> Any:
    """Its arguments: a second counter, the instructions and their count, the variables, the tokens, the threads' space
    and the bytes of it that each has. A `Map` reads and writes whole vectors, and the others exactly their widths.
    """

    def rowwise(args: Any) -> None:
        tokens = args[5]
        share = 1 + min(tokens // 16, 3)
        first = claim(args) * share
        if first >= tokens:
            return
        variables, own = pointer(args[4], INT64), args[6] + claim(advance(args, 1)) * args[7]
        while first < tokens:
            for token in range(first, min(first + share, tokens)):
                for number in range(args[3]):
                    code = advance(pointer(args[2], INT64), number * SIZE)
                    out, a = _address(code, 0, variables, own, token), _address(code, 1, variables, own, token)
                    b, c = _address(code, 2, variables, own, token), _address(code, 3, variables, own, token)
                    _run(code, out, a, pointer(b, FP32), pointer(c, FP32))
            first = claim(args) * share

    return compile_kernel(rowwise)


@compiled
def _address(code: Any, operand: int, variables: Any, own: int, token: int) -> Any:
    place = advance(code, OPERANDS + 3 * operand)
    if place[0] == OUTSIDE:
        return variables[place[1]] + 4 * token * place[2]
    return place[1] + own if place[0] == OWN else place[1]


@compiled
def _mask(code: Any, operand: int) -> int:
    """For an index. A constant has only one vector."""
    return 0 if code[OPERANDS + 3 * operand] == CONSTANT else -1


@compiled
def _run(code: Any, target: int, first: int, b: Any, c: Any) -> None:
    name, width, out, a = code[0], code[1], pointer(target, FP32), pointer(first, FP32)
    ma, mb, mc = _mask(code, 1), _mask(code, 2), _mask(code, 3)
    if name <= _WHERE:
        _combine(name, width, out, a, ma, b, mb, c, mc)
    elif name <= _TANH:
        _apply(name, width, out, a, ma)
    elif name <= _FLOOR:
        _apply_to_each(name, width, out, a, ma)
    elif name == _LOAD_FP32:
        _copy(width, out, a)
    elif name == _LOAD_BF16:
        _copy(width, out, pointer(first, _BF16))
    elif name == _LOAD_FP16:
        _copy(width, out, pointer(first, _FP16))
    elif name == _PICK:
        _pick(pointer(code[2], INT64), code[3], out, a)
    elif name <= _MAX:
        _reduce(name, width, code[2], out, a)
    else:
        for group in range(code[2]):
            size, count = code[3], code[4]
            x, places = advance(a, group * size), advance(b, group * count)
            if name == _TOP:
                if _top(count, size, advance(out, group * count), x):
                    asked = scratch(4, INT64)
                    asked[0], asked[1], asked[2], asked[3] = (
                        first + 4 * group * size,
                        target + 4 * group * count,
                        size,
                        count,
                    )
                    call_kernel(code[OPERANDS + 7], asked)  # the second operand's address
            elif name == _TAKE:
                for index in range(count):
                    out[group * count + index] = x[int(min(places[index], size - 1)) if places[index] > 0 else 0]
            else:
                _copy(size, advance(out, group * size), x)
                for index in range(count):
                    if 0 <= places[index] < size:
                        out[group * size + int(places[index])] = c[group * count + index]


@compiled
def _combine(name: int, width: int, out: Any, a: Any, ma: int, b: Any, mb: int, c: Any, mc: int) -> None:
    if name == _ADD:
        for index in range(0, width, LANES):
            store(out, index, load(a, index & ma) + load(b, index & mb))
    elif name == _MUL:
        for index in range(0, width, LANES):
            store(out, index, load(a, index & ma) * load(b, index & mb))
    else:
        for index in range(0, width, LANES):
            x, y = load(a, index & ma), load(b, index & mb)
            if name == _SUB:
                x = x - y
            elif name == _DIV:
                x = x / y
            elif name == _MAXIMUM:
                x = if_equal(y, y, if_less(x, y, y, x), y)
            elif name == _MINIMUM:
                x = if_equal(y, y, if_less(y, x, y, x), y)
            elif name == _LESS:
                x = if_less(x, y, splat(1), splat(0))
            elif name == _EQUAL:
                x = if_equal(x, y, splat(1), splat(0))
            else:
                x = if_equal(x, splat(0), load(c, index & mc), y)
            store(out, index, x)


@compiled
def _apply(name: int, width: int, out: Any, a: Any, ma: int) -> None:
    for index in range(0, width, LANES):
        x = load(a, index & ma)
        if name == _SILU:
            x = x / (splat(1) + exp(splat(0) - x))
        elif name == _EXP:
            # That function is flat where this one overflows.
            x = exp(x * splat(0.5)) * exp(x * splat(0.5))
        elif name == _SIGMOID:
            x = sigmoid(x)
        elif name == _GELU_TANH:
            x = gelu_tanh(x)
        elif name == _GELU:
            x = gelu(x)
        elif name == _TANH:
            x = tanh(x)
        store(out, index, x)


@compiled
def _apply_to_each(name: int, width: int, out: Any, a: Any, ma: int) -> None:
    """These mostly take one number for each row or head."""
    for index in range(width):
        x = a[index & ma]
        if name == _RSQRT:
            x = float32(1) / math.sqrt(x)
        elif name == _SQRT:
            x = math.sqrt(x)
        elif name == _LOG:
            x = math.log(x)
        elif name == _SOFTPLUS:
            x = x if x > 20 else math.log1p(math.exp(x))
        else:
            x = x // float32(1) if abs(x) < 2**23 else x
        out[index] = x


@compiled
def _copy(width: int, out: Any, source: Any) -> None:
    """It reads and writes exactly so many."""
    whole = width // LANES * LANES
    for index in range(0, whole, LANES):
        store(out, index, load(source, index))
    for index in range(whole, width):
        out[index] = read(source, index)


@compiled
def _pick(runs: Any, count: int, out: Any, a: Any) -> None:
    """A run is its place in `out`, and its start, step and length. It writes exactly."""
    for run in range(0, 4 * count, 4):
        target, source, step, length = advance(out, runs[run]), advance(a, runs[run + 1]), runs[run + 2], runs[run + 3]
        whole = length // LANES * LANES if 0 <= step <= 1 else 0
        for index in range(0, whole, LANES):
            store(target, index, load(source, index) if step else splat(source[0]))
        for index in range(whole, length):
            target[index] = source[index * step]


@compiled
def _reduce(name: int, groups: int, size: int, out: Any, a: Any) -> None:
    whole = size // LANES * LANES if name == _SUM else 0
    for group in range(groups):
        x, sums = advance(a, group * size), splat(0)
        for index in range(0, whole, LANES):
            sums = sums + load(x, index)
        result = x[0] if name == _MAX else lane(total(sums), 0) if whole else float32(0)
        for index in range(whole, size):
            if name == _SUM:
                result += x[index]
            elif x[index] > result or math.isnan(x[index]):
                result = x[index]
        out[group] = result


@compiled
def _top(count: int, size: int, out: Any, x: Any) -> bool:
    """Each pass finds the best of those that rank after the one before. Returns whether a tie mattered."""
    bound, bound_place, tied = float32(math.inf), -1, False
    for rank in range(min(count + 1, size)):
        best, place = float32(0), -1
        for index in range(size):
            value = float32(-math.inf) if math.isnan(x[index]) else x[index]
            if (value < bound or (value == bound and index > bound_place)) and (place < 0 or value > best):
                best, place = value, index
        tied |= rank > 0 and best == bound
        if rank < count:
            out[rank] = place
        bound, bound_place = best, place
    return tied
