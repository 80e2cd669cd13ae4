"""The two kernels that multiply by weights. `matmul.py` launches them."""

import triton
import triton.language as tl

from pagedllm_kernels.gpu.adapters import adapt, carried_rank, carry, new_low, numbers_of
from pagedllm_kernels.gpu.dealing import add_product, finish_sum, new_sum
from pagedllm_kernels.gpu.parts import add_bias, choose, load_tile
from pagedllm_kernels.gpu.weights import load_table, load_weights, scale_sums

# Programs that run together cover this many tiles of rows, so that they find each other's operands in the cache.
_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["numbers"])
def project_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    slots: tl.tuple,
    numbers: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    SHARES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEAL: tl.constexpr,
) -> None:
    """Each of `biases` is a tuple of one or none, since Triton 3.6 fails on a tuple that holds `None`."""
    dtype: tl.constexpr = x.dtype.element_ty
    rows, tile = _place(row_count, ROWS)
    part, earlier_tiles, earlier_columns = _part_of(tile, weights.columns, COLUMNS)
    column_count = choose(part, weights.columns)
    columns = (tile - earlier_tiles) * COLUMNS + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < row_count, columns < column_count
    numbers = numbers_of(numbers, rows, live_rows)
    rank, table = carried_rank(slots, part, numbers, live_rows), load_table(weights, part, dtype)

    split = tl.program_id(1)
    first, last = split * span, tl.minimum(split * span + span, depth)
    total, low = new_sum(ROWS, COLUMNS, DEAL), new_low(ROWS, RANKS, SHARES)
    for start in range(first, last, DEPTH):
        inputs = load_tile(x, rows, live_rows, start, depth, DEPTH)
        weight = load_weights(weights, part, table, columns, live_columns, start, depth, DEPTH, dtype)
        total = add_product(total, inputs, weight, DEAL)
        low = carry(low, inputs, slots, part, rank, start, depth)
    total = scale_sums(finish_sum(total, DEAL), weights, part, columns, live_columns)
    total = adapt(
        total,
        low,
        slots,
        part,
        numbers,
        x,
        rows,
        live_rows,
        columns,
        live_columns,
        first,
        last,
        depth,
        DEPTH,
        PRECISION,
    )

    biased = tl.where(split == 0, column_count, 0)
    for number in tl.static_range(len(biases)):
        if len(biases[number]) > 0:
            total = add_bias(total, biases[number][0], columns, columns < tl.where(part == number, biased, 0))
    output += earlier_columns.to(tl.int64) * row_count * tl.num_programs(1)
    offsets = (split * row_count + rows).to(tl.int64)[:, None] * column_count + columns[None, :]
    tl.store(output + offsets, total, mask=live_rows[:, None] & live_columns[None, :])


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["numbers"])
def gated_kernel(
    x: tl.tensor,
    gate: tl.tuple,
    gate_bias: tl.tensor,
    gate_slots: tl.tuple,
    up: tl.tuple,
    up_bias: tl.tensor,
    up_slots: tl.tuple,
    numbers: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    SHARES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEAL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    rows, tile = _place(row_count, ROWS)
    column_count = gate.columns[0]
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    live_rows, live = rows < row_count, columns < column_count
    numbers = numbers_of(numbers, rows, live_rows)
    gate_rank, up_rank = carried_rank(gate_slots, 0, numbers, live_rows), carried_rank(up_slots, 0, numbers, live_rows)
    gate_table, up_table = load_table(gate, 0, dtype), load_table(up, 0, dtype)

    gates, gate_low = new_sum(ROWS, COLUMNS, DEAL), new_low(ROWS, RANKS, SHARES)
    ups, up_low = gates, gate_low
    for start in range(0, depth, DEPTH):
        inputs = load_tile(x, rows, live_rows, start, depth, DEPTH)
        gate_tile = load_weights(gate, 0, gate_table, columns, live, start, depth, DEPTH, dtype)
        up_tile = load_weights(up, 0, up_table, columns, live, start, depth, DEPTH, dtype)
        gates, ups = add_product(gates, inputs, gate_tile, DEAL), add_product(ups, inputs, up_tile, DEAL)
        gate_low = carry(gate_low, inputs, gate_slots, 0, gate_rank, start, depth)
        up_low = carry(up_low, inputs, up_slots, 0, up_rank, start, depth)
    gates = scale_sums(finish_sum(gates, DEAL), gate, 0, columns, live)
    ups = scale_sums(finish_sum(ups, DEAL), up, 0, columns, live)
    gates = adapt(
        gates, gate_low, gate_slots, 0, numbers, x, rows, live_rows, columns, live, 0, depth, depth, DEPTH, PRECISION
    )
    ups = adapt(ups, up_low, up_slots, 0, numbers, x, rows, live_rows, columns, live, 0, depth, depth, DEPTH, PRECISION)
    gates, ups = add_bias(gates, gate_bias, columns, live), add_bias(ups, up_bias, columns, live)

    # Both activations are their input times a sigmoid, since (1 + tanh(z)) / 2 is the sigmoid of 2z.
    logits = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates) if GELU else gates
    result = gates / (1 + tl.exp(tl.minimum(-logits, 80.0))) * ups
    offsets = rows.to(tl.int64)[:, None] * column_count + columns[None, :]
    tl.store(output + offsets, result, mask=live_rows[:, None] & live[None, :])


@triton.jit
def _place(row_count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and the number of its tile of columns."""
    row_tiles = tl.cdiv(row_count, ROWS)
    per_band = tl.num_programs(0) // row_tiles * _BAND
    top, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(row_tiles - top, _BAND)
    return (top + within % height) * ROWS + tl.arange(0, ROWS), within // height


@triton.jit
def _part_of(tile: tl.tensor, counts: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The part that has this tile of columns, and the tiles and the columns of those before it."""
    part = tl.zeros_like(tile)
    earlier_tiles, earlier_columns, end = part, part, part
    for number in tl.static_range(len(counts) - 1):
        end += tl.cdiv(counts[number], COLUMNS)
        part += (tile >= end).to(tl.int32)
        earlier_tiles = tl.where(tile >= end, end, earlier_tiles)
        earlier_columns += tl.where(tile >= end, counts[number], 0)
    return part, earlier_tiles, earlier_columns
