"""The numbers that quantised codes stand for, in few instructions. Codes come as `[columns, runs, any]`.

A chip converts integers to floats at a fraction of its usual rate. So a code is put into the last bits of a float
whose last place is worth one, and the same float with the zero's code in it is subtracted. That is exact.
"""

import triton
import triton.language as tl


@triton.jit
def numbers_of_bytes(codes: tl.tensor, zeros: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """In fp32. The `zeros` are unsigned: 128 more, if the codes are `SIGNED`."""
    return _counted(codes, 0x80 if SIGNED else 0) - _counted(zeros, 0)


@triton.jit
def numbers_of_halves(codes: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of bytes that hold two codes, the low one first."""
    if dtype == tl.float32:
        numbers = _counted(_interleaved(codes & 15, codes >> 4), 0) - _counted(zeros, 0)
    else:
        BASE: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
        # One register holds both, as the tensor cores take them.
        pairs = (codes.to(tl.int32) * 0x1001) & 0x000F000F | BASE * 0x10001
        numbers = _interleaved(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
        numbers -= (zeros | BASE).to(tl.int16).to(dtype, bitcast=True)
    return numbers


@triton.jit
def numbers_of_places(words: tl.tensor, table: tl.tensor, PERMUTES: tl.constexpr) -> tl.tensor:
    """Of int32 that hold eight places in `table`. In each byte, the high one comes first."""
    if PERMUTES and table.dtype != tl.float32:
        # The table is held in registers, as its numbers' low bytes and their high bytes.
        bits = table.to(tl.uint16, bitcast=True).to(tl.int64)
        places, sides = words & 0x77777777, (words >> 1) & 0x44444444 | 0x32103210
        places, sides = _interleaved(places, places >> 16), _interleaved(sides, sides >> 16)
        lows, highs = _looked_up(bits & 0xFF, places, sides), _looked_up(bits >> 8, places, sides)
        pairs = _interleaved(_permute(lows, highs, 0x4051), _permute(lows, highs, 0x6273))
        # Shifts would do, but the assembler does not see that they leave a pair as it was.
        evens, odds = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
        numbers = _interleaved(evens, odds).to(table.dtype, bitcast=True)
    else:
        shorts = _interleaved(words, words >> 16)
        octets = _interleaved(shorts, shorts >> 8)
        places = _interleaved(octets >> 4, octets) & 15
        numbers = tl.gather(table, places.reshape(places.numel), 0).reshape(places.shape)
    return numbers


@triton.jit
def _looked_up(octets: tl.tensor, places: tl.tensor, sides: tl.tensor) -> tl.tensor:
    """Four of these 16 bytes at once. Three bits of a code pick one from either side, and the fourth picks the side."""
    return _permute(_of_eight(octets, 0, places), _of_eight(octets, 1, places), sides)


@triton.jit
def _of_eight(octets: tl.tensor, side: tl.constexpr, places: tl.tensor) -> tl.tensor:
    order = tl.arange(0, 16)
    eight = tl.sum(tl.where(order // 8 == side, octets << order % 8 * 8, 0))
    return _permute(eight.to(tl.int32), (eight >> 32).to(tl.int32), places)


@triton.jit
def _permute(first: tl.tensor, second: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Byte `n` of the result is the one of these eight that is named by the `n`th four bits of `places`."""
    arguments = [first, second, tl.cast(places, tl.int32)]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)


@triton.jit
def _counted(codes: tl.tensor, FLIPPED_BITS: tl.constexpr) -> tl.tensor:
    return (codes.to(tl.int32) ^ (0x4B000000 | FLIPPED_BITS)).to(tl.float32, bitcast=True)


@triton.jit
def _interleaved(evens: tl.tensor, odds: tl.tensor) -> tl.tensor:
    return tl.join(evens, odds).reshape(evens.shape[0], evens.shape[1], 2 * evens.shape[2])
