"""What lies between a decoder layer's linears. Activations are contiguous fp32, in rows of whole vectors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.contract import Norm
from pagedllm_kernels.cpu.launches import ADD, PACK, STORE, Argument, Op, launch
from pagedllm_kernels.cpu.packing import BAND, store_packed
from pagedllm_kernels.cpu.simd import ELEMENTS, FP32, LANES, advance, lane, load, pointer, splat, store, total
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, weight = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True), norm.weight.data
    if x.shape[-1] != len(weight) or not (x.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot normalise {list(x.shape)} on {x.device} by {len(weight)} on {weight.device}.")
    place = out.data_ptr()
    launch(norm_op(place, weight.data_ptr(), place, x.numel() // len(weight), 1, norm._replace(weight=weight)))
    return out.to(x.dtype)


def norm_op(
    x: Argument, weight: Argument, out: Argument, tokens: Argument, heads: int, like: Norm, ending: int = STORE
) -> Op:
    """RMSNorm of `[tokens, heads, width]`. `out` may be `x`, unless it is packed."""
    settings = (len(like.weight), float_bits(like.eps), float_bits(like.offset), ending)
    return Op(_norm(like.weight.dtype), (x, weight, out, tokens, heads, *settings))


def pack_op(x: Argument, out: Argument, tokens: Argument, width: int) -> Op:
    return Op(_pack(), (x, out, tokens, width))


def rope_op(x: Argument, cos: Argument, sin: Argument, tokens: Argument, heads: int, head_dim: int) -> Op:
    """Rotate the two halves of each head in place. `cos` and `sin` are `[tokens, head_dim]`."""
    return Op(_rope(), (x, cos, sin, tokens, heads, head_dim))


@functools.cache
def _norm(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def norm(args: Any) -> None:
        x, weight, out = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], FP32)
        tokens, heads, width, ending = args[4], args[5], args[6], args[9]
        eps, offset = as_float(args[7]), splat(as_float(args[8]))
        first = claim(args) * BAND
        while first < tokens:
            for row in range(first * heads, min(first + BAND, tokens) * heads):
                source, target, squares = advance(x, row * width), advance(out, row * width), splat(0)
                for index in range(0, width, LANES):
                    squares = squares + load(source, index) * load(source, index)
                scale = splat(1 / math.sqrt(lane(total(squares), 0) / width + eps))
                for index in range(0, width, LANES):
                    value = load(source, index) * scale * (load(weight, index) + offset)
                    if ending == PACK:
                        store_packed(out, row, width, index, value)
                    else:
                        store(target, index, value + load(target, index) if ending == ADD else value)
            first = claim(args) * BAND

    return compile_kernel(norm, dtype)


@functools.cache
def _pack() -> Any:
    def pack(args: Any) -> None:
        x, out, tokens, width = pointer(args[1], FP32), pointer(args[2], FP32), args[3], args[4]
        first = claim(args) * BAND
        while first < tokens:
            for row in range(first, first + BAND):
                for index in range(0, width, LANES):
                    store_packed(out, row, width, index, load(x, row * width + index) if row < tokens else splat(0))
            first = claim(args) * BAND

    return compile_kernel(pack)


@functools.cache
def _rope() -> Any:
    def rope(args: Any) -> None:
        tokens, heads, head_dim = args[4], args[5], args[6]
        half = head_dim // 2
        whole = half // LANES * LANES
        first = claim(args) * BAND
        while first < tokens:
            for token in range(first, min(first + BAND, tokens)):
                cos = advance(pointer(args[2], FP32), token * head_dim)
                sin = advance(pointer(args[3], FP32), token * head_dim)
                for head in range(heads):
                    x = advance(pointer(args[1], FP32), (token * heads + head) * head_dim)
                    for low in range(0, whole, LANES):
                        a, b = load(x, low), load(x, low + half)
                        store(x, low, a * load(cos, low) - b * load(sin, low))
                        store(x, low + half, b * load(cos, low + half) + a * load(sin, low + half))
                    for low in range(whole, half):
                        c, d = x[low], x[low + half]
                        x[low], x[low + half] = c * cos[low] - d * sin[low], d * cos[low + half] + c * sin[low + half]
            first = claim(args) * BAND

    return compile_kernel(rope)
