"""What lies between a decoder layer's linears. Activations are contiguous fp32, in rows of whole vectors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.contract import Norm
from pagedllm_kernels.cpu.program import Argument, Op, launch
from pagedllm_kernels.cpu.simd import ELEMENTS, FP32, LANES, advance, exp, lane, load, pointer, splat, store, total
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, weight = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True), norm.weight.data
    if x.shape[-1] != len(weight) or not (x.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot normalise {list(x.shape)} on {x.device} by {len(weight)} on {weight.device}.")
    place = out.data_ptr()
    launch(norm_op(place, weight.data_ptr(), place, x.numel() // len(weight), 1, norm._replace(weight=weight)))
    return out.to(x.dtype)


def norm_op(
    x: Argument, weight: Argument, out: Argument, tokens: Argument, heads: int, like: Norm, add: bool = False
) -> Op:
    """RMSNorm of `[tokens, heads, width]`. `out` may be `x`."""
    settings = (len(like.weight), float_bits(like.eps), float_bits(like.offset), add)
    return Op(_norm(like.weight.dtype), (x, weight, out, tokens, heads, *settings))


def rope_op(x: Argument, cos: Argument, sin: Argument, tokens: Argument, heads: int, head_dim: int) -> Op:
    """Rotate the two halves of each head in place. `cos` and `sin` are `[tokens, head_dim]`."""
    return Op(_rope(), (x, cos, sin, tokens, heads, head_dim))


def gate_op(gate: Argument, up: Argument, tokens: Argument, width: int, gelu: bool) -> Op:
    """`gate = silu(gate) * up`."""
    return Op(_gate(), (gate, up, tokens, width, gelu))


@functools.cache
def _norm(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def norm(args: Any) -> None:
        x, weight, out = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], FP32)
        tokens, heads, width, eps = args[4], args[5], args[6], as_float(args[7])
        token = claim(args)
        while token < tokens:
            for start in range(token * heads * width, (token + 1) * heads * width, width):
                squares = splat(0)
                for index in range(start, start + width, LANES):
                    squares = squares + load(x, index) * load(x, index)
                scale = splat(1 / math.sqrt(lane(total(squares), 0) / width + eps))
                for index in range(0, width, LANES):
                    value = load(x, start + index) * scale * (load(weight, index) + splat(as_float(args[8])))
                    store(out, start + index, value + load(out, start + index) if args[9] else value)
            token = claim(args)

    return compile_kernel(norm, dtype)


@functools.cache
def _rope() -> Any:
    def rope(args: Any) -> None:
        tokens, heads, head_dim = args[4], args[5], args[6]
        token = claim(args)
        while token < tokens:
            cos = advance(pointer(args[2], FP32), token * head_dim)
            sin = advance(pointer(args[3], FP32), token * head_dim)
            for head in range(heads):
                x = advance(pointer(args[1], FP32), (token * heads + head) * head_dim)
                for low in range(head_dim // 2):
                    high = low + head_dim // 2
                    x[low], x[high] = x[low] * cos[low] - x[high] * sin[low], x[high] * cos[high] + x[low] * sin[high]
            token = claim(args)

    return compile_kernel(rope)


@functools.cache
def _gate() -> Any:
    def gate(args: Any) -> None:
        gates, ups, tokens, width = pointer(args[1], FP32), pointer(args[2], FP32), args[3], args[4]
        token = claim(args)
        while token < tokens:
            for index in range(token * width, (token + 1) * width, LANES):
                value = load(gates, index)
                slope = splat(1.5957691216) + splat(0.0713548163) * value * value if args[5] else splat(1)
                store(gates, index, value / (splat(1) + exp(splat(0) - value * slope)) * load(ups, index))
            token = claim(args)

    return compile_kernel(gate)
