"""The sampler's noise, from the same bits as the reference's."""

import triton
import triton.language as tl

from pagedllm_kernels.draws import GAP, ROUNDS

_GAP, _FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, (GAP, ROUNDS[0][1], ROUNDS[1][1]))
_FIRST_SHIFT, _SECOND_SHIFT, _LAST_SHIFT = (tl.constexpr(shift) for shift, _ in ROUNDS)


@triton.jit
def waits(stream: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The exponential variates of these `numbers` in an int64 `stream`. Most cards are very slow in float64."""
    bits = stream + (numbers + 1).to(tl.int64) * _GAP
    bits = (bits ^ _shifted(bits, _FIRST_SHIFT)) * _FIRST_FACTOR
    bits = (bits ^ _shifted(bits, _SECOND_SHIFT)) * _SECOND_FACTOR
    bits = _shifted(bits ^ _shifted(bits, _LAST_SHIFT), 12)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-52
    # The shortest waits let rare tokens win, and a logarithm near one would lose all their digits in fp32.
    rest = (((1 << 52) - 1 - bits).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest / 5))))
    return tl.where(rest < 1 / 16, series, -tl.log(uniform))


@triton.jit
def _shifted(values: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (values.to(tl.uint64) >> BITS).to(tl.int64)
