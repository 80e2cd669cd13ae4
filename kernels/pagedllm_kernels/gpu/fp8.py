"""Reading and writing caches, whose bytes may be fp8."""

import triton
import triton.language as tl


@triton.jit
def load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """In `dtype`, which is the cache's own unless that is fp8. Zero outside the mask."""
    loaded = tl.load(pointers, mask=mask, other=0.0)
    if pointers.dtype.element_ty == tl.uint8:
        if NATIVE:
            loaded = loaded.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
        else:
            # A code's bits, moved to their places in fp16, are its number over 256, even if that is subnormal.
            bits = (loaded.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
            # Only NaN, which is all ones, carries into the exponent's top bit.
            bits |= (bits + 0x80) & 0x4000
            loaded = (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return loaded


@triton.jit
def store_cached(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """`values` are fp32. In fp8 they saturate, but infinity becomes NaN."""
    if pointers.dtype.element_ty == tl.uint8:
        size = tl.abs(values)
        bits = size.to(tl.int32, bitcast=True)
        # To the nearest, and to even on a tie. The exponent's bias goes from 127 to 7.
        normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        # The last place of 2^14 is worth the least subnormal, so this sum rounds to a count of those.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True)
        codes = tl.where(size < 1 / 64, subnormal, tl.minimum(normal, 0x7E))
        codes = tl.where(size < float("inf"), codes, 0x7F) | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)
        tl.store(pointers, codes.to(tl.uint8), mask=mask)
    else:
        tl.store(pointers, values, mask=mask)
