"""The recurrent steps, which `program.py` defines, in one launch each. A program takes some columns of one request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch
from pagedllm_kernels.gpu.tiles import padded, tiles_in

_TOKENS, _COLUMNS = 16, 64  # of a convolution's tile
_HELD = 4096  # of the delta rule's state, in a program's registers


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: AttentionBatch) -> Tensor:
    out, (_, width, kept) = torch.empty_like(x), state.shape
    with torch.cuda.device_of(x):
        _convolve_kernel[(len(batch.table_rows), tiles_in(width, _COLUMNS))](
            *(x, weight, bias, state, out, batch.query_starts, batch.table_rows),
            WIDTH=width,
            TAPS=weight.shape[2],
            KEPT=kept,
            AGES=1 << max(kept - 1, 0).bit_length(),
            TOKENS=_TOKENS,
            COLUMNS=_COLUMNS,
            enable_fp_fusion=False,  # so that all rows of a tile round alike
        )
    return out


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor, batch: AttentionBatch
) -> Tensor:
    out, (_, heads, key_dim, value_dim) = torch.empty_like(value), state.shape
    rows = padded(key_dim)
    columns = min(padded(value_dim), tiles_in(_HELD, rows))
    with torch.cuda.device_of(value):
        _delta_rule_kernel[(len(batch.table_rows), heads, tiles_in(value_dim, columns))](
            *(query, key, value, decay, rate, state, out, batch.query_starts, batch.table_rows),
            HEADS=heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            DECAYS=decay.shape[1] // heads,
            ROWS=rows,
            COLUMNS=columns,
            enable_fp_fusion=False,  # so that a step's first token rounds as the others do
        )
    return out


@triton.jit(do_not_specialize=["starts", "seats"])
def _convolve_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    AGES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + request)
    length = tl.load(starts + request + 1) - start
    if length == 0:
        return
    inside = columns < WIDTH
    x += start.to(tl.int64) * WIDTH + columns
    out += start.to(tl.int64) * WIDTH + columns
    state += (tl.load(seats + request).to(tl.int64) * WIDTH + columns) * KEPT
    for first in range(0, length, TOKENS):
        tokens = first + tl.arange(0, TOKENS)[:, None]
        live = inside & (tokens < length)
        sums = tl.zeros([TOKENS, COLUMNS], tl.float32)
        if bias is not None:
            sums += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            factors = tl.load(weight + columns * TAPS + tap, mask=inside, other=0.0).to(tl.float32)
            sums += _inputs(x, state, tokens + (tap + 1 - TAPS), live, WIDTH, KEPT).to(tl.float32) * factors
        tl.store(out + tokens.to(tl.int64) * WIDTH, sums, mask=live)
    ages = tl.arange(0, AGES)[:, None]
    held = inside & (ages < KEPT)
    last = _inputs(x, state, length - KEPT + ages, held, WIDTH, KEPT)
    tl.debug_barrier()  # other threads may still be reading what this one overwrites
    tl.store(state + ages, last, mask=held)


@triton.jit
def _inputs(
    x: tl.tensor, state: tl.tensor, tokens: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Those before the first are the state's. The others are rounded as it would hold them."""
    old = tl.load(state + KEPT + tokens, mask=live & (tokens < 0), other=0.0)
    new = tl.load(x + tokens.to(tl.int64) * WIDTH, mask=live & (tokens >= 0), other=0.0)
    return tl.where(tokens < 0, old, new.to(tl.float32).to(old.dtype))


@triton.jit(do_not_specialize=["starts", "seats"])
def _delta_rule_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + request), tl.load(starts + request + 1)
    if start == end:
        return
    rows, columns = tl.arange(0, ROWS)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_value = rows < KEY_DIM, columns < VALUE_DIM
    state += (tl.load(seats + request).to(tl.int64) * HEADS + head) * (KEY_DIM * VALUE_DIM)
    state += rows * VALUE_DIM + columns
    held = tl.load(state, mask=in_key & in_value, other=0.0)
    place = start.to(tl.int64) * HEADS + head
    for _ in range(start, end):
        queries = tl.load(query + place * KEY_DIM + rows, mask=in_key, other=0.0).to(tl.float32)
        keys = tl.load(key + place * KEY_DIM + rows, mask=in_key, other=0.0).to(tl.float32)
        values = tl.load(value + place * VALUE_DIM + columns, mask=in_value, other=0.0).to(tl.float32)
        if DECAYS == 1:
            kept = tl.load(decay + place).to(tl.float32)
        else:
            kept = tl.load(decay + place * DECAYS + rows, mask=in_key, other=0.0).to(tl.float32)
        exact = held.to(tl.float32) * kept
        deltas = (values - tl.sum(exact * keys, 0)[None, :]) * tl.load(rate + place).to(tl.float32)
        # Rows past the key's are never stored, so they must stay zero even beside an infinity.
        exact = tl.where(in_key, exact + keys * deltas, 0.0)
        tl.store(out + place * VALUE_DIM + columns, tl.sum(exact * queries, 0)[None, :], mask=in_value)
        held = exact.to(held.dtype)
        place += HEADS
    tl.store(state, held, mask=in_key & in_value)
