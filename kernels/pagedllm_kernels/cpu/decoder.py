"""A run of Llama-style decoder layers as one program."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm_kernels.contract import DecoderLayer, Layout, Linear, Norm, Rotation
from pagedllm_kernels.cpu.attention import Scoring, attention_ops
from pagedllm_kernels.cpu.cache import Shape, write_kv_op
from pagedllm_kernels.cpu.launches import ADD, GELU, PACK, SILU, STORE, Argument, Launches, Op, Variable
from pagedllm_kernels.cpu.matmul import blas_is_faster, linear_op
from pagedllm_kernels.cpu.packing import whole_bands
from pagedllm_kernels.cpu.prefixes import Plan
from pagedllm_kernels.cpu.rowwise import norm_op, rope_op

# What a step gives, in this order. Each layer's cache, rotation, slots and plan follow, and then the weights.
_FIXED, _FOR_A_LAYER = 9, 5 + Plan.SIZE
# The last two are packed.
_TOKENS, _THREADS, _HIDDEN, _WIDE, _KEYS, _VALUES, _UNNORMED, _INPUTS, _GATED = map(Variable, range(_FIXED))


class _Sum(NamedTuple):
    """A break in the program, for ranks to sum what a linear has left in `_UNNORMED`."""

    reduce: Callable[[Tensor], Tensor]
    is_residual: bool


class Decoder:
    """It holds the weight tensors, not their memory, which it looks up at each step."""

    def __init__(self, layers: Sequence[DecoderLayer], invariant: bool = False) -> None:
        self._invariant = invariant
        self._layers = layers
        tensors = itertools.chain.from_iterable(part for layer in layers for part in layer if isinstance(part, tuple))
        self._weights = list({id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values())
        self._sizes = [weight.nbytes for weight in self._weights]
        self._dtypes = [weight.dtype for weight in self._weights]  # the two half precisions have the same size
        self._heads = max(len(layer.query.weight) // layer.head_dim for layer in layers)
        self._kv_heads = min(len(layer.key.weight) // layer.head_dim for layer in layers)
        self._head_dim = max(layer.head_dim for layer in layers)
        self._work_widths = [max(widths) for widths in zip(*map(_work_widths, layers), strict=True)]
        self._programs: dict[tuple[int, torch.dtype], list[Launches | _Sum]] = {}

    def pays(self, hidden: Tensor) -> bool:
        return self._invariant or hidden.dtype == torch.float32 or not blas_is_faster(hidden)

    def run(
        self,
        hidden: Tensor,
        rotations: Sequence[Rotation],
        layouts: Sequence[Layout],
        caches: Sequence[tuple[Tensor, Tensor]],
    ) -> Tensor:
        # These aliases keep the memory alive if another thread converts or replaces a weight meanwhile.
        weights = [weight.data for weight in self._weights]
        sizes, dtypes = [weight.nbytes for weight in weights], [weight.dtype for weight in weights]
        if sizes != self._sizes or dtypes != self._dtypes or not weights[0].is_cpu:
            raise RuntimeError("The model was converted or moved while requests were running.")
        hidden = hidden.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        tokens = len(hidden)
        rows = whole_bands(tokens)
        work = [hidden.new_empty(rows, width) for width in self._work_widths]
        for packed in work[-2:]:
            packed.zero_()
        distinct = {id(rotation): rotation for rotation in rotations}
        factors = {key: [part.float().contiguous() for part in rotation] for key, rotation in distinct.items()}
        plans = {
            key: Plan(layout.batch, tokens, self._heads, self._kv_heads, self._head_dim, self._invariant)
            for key, layout in {id(layout): layout for layout in layouts}.items()
        }
        values = [tokens, torch.get_num_threads(), *map(Tensor.data_ptr, (hidden, *work))]
        for cache, rotation, layout in zip(caches, rotations, layouts, strict=True):
            values += map(Tensor.data_ptr, (*cache, *factors[id(rotation)], layout.slots))
            values += plans[id(layout)].arguments
        values += map(Tensor.data_ptr, weights)

        form = (caches[0][0].shape[2], caches[0][0].dtype)
        if form not in self._programs:
            self._programs[form] = self._record(*form)
        for piece in self._programs[form]:
            if isinstance(piece, Launches):
                piece.run(values)
            elif piece.is_residual:
                hidden += piece.reduce(work[3][:tokens])
            else:
                piece.reduce(work[3][:tokens])
        return hidden

    def _record(self, page_size: int, dtype: torch.dtype) -> list[Launches | _Sum]:
        first_weight = _FIXED + _FOR_A_LAYER * len(self._layers)
        places = {id(weight): Variable(first_weight + index) for index, weight in enumerate(self._weights)}

        def linear(part: Linear, x: Argument, out: Argument, ending: int = STORE) -> Op:
            weight, bias = places[id(part.weight)], 0 if part.bias is None else places[id(part.bias)]
            return linear_op(x, weight, bias, out, _TOKENS, part.weight, _THREADS, self._invariant, ending, _WIDE)

        def norm(part: Norm | None, x: Argument, out: Argument, ending: int, heads: int = 1) -> list[Op]:
            return [] if part is None else [norm_op(x, places[id(part.weight)], out, _TOKENS, heads, part, ending)]

        def residual(part: Linear, x: Argument, after: Norm | None, layer: DecoderLayer) -> list[list[Op] | _Sum]:
            if after is None and layer.reduce is None:
                return [[linear(part, x, _HIDDEN, ADD)]]
            sums = [] if layer.reduce is None else [_Sum(layer.reduce, after is None)]
            return [[linear(part, x, _UNNORMED)], *sums, norm(after, _UNNORMED, _HIDDEN, ADD)]

        stages: list[list[Op] | _Sum] = []
        for index, layer in enumerate(self._layers):
            dim = layer.head_dim
            heads, kv_heads = len(layer.query.weight) // dim, len(layer.key.weight) // dim
            shape = Shape(heads, dim, kv_heads, page_size, dim, dtype)
            own = (Variable(_FIXED + _FOR_A_LAYER * index + part) for part in range(_FOR_A_LAYER))
            key_cache, value_cache, cos, sin, slots, *plan = own
            scoring = Scoring(layer.scale, layer.window, layer.softcap)
            prefixes, attention = attention_ops(_WIDE, key_cache, value_cache, _INPUTS, plan, shape, scoring, PACK)
            projections = ((layer.query, _WIDE), (layer.key, _KEYS), (layer.value, _VALUES))
            stages += [
                norm(layer.attention_norm, _HIDDEN, _INPUTS, PACK),
                [linear(part, _INPUTS, out) for part, out in projections],
                norm(layer.query_norm, _WIDE, _WIDE, STORE, heads)
                + norm(layer.key_norm, _KEYS, _KEYS, STORE, kv_heads),
                [rope_op(_WIDE, cos, sin, _TOKENS, heads, dim), rope_op(_KEYS, cos, sin, _TOKENS, kv_heads, dim)],
                [write_kv_op([_KEYS, _VALUES, key_cache, value_cache, slots], _TOKENS, shape)],
                [prefixes],
                [attention],
                *residual(layer.output, _INPUTS, layer.attention_output_norm, layer),
                norm(layer.mlp_norm, _HIDDEN, _INPUTS, PACK),
                [linear(layer.gate, _INPUTS, _WIDE)],
                [linear(layer.up, _INPUTS, _GATED, GELU if layer.gelu else SILU)],
                *residual(layer.down, _GATED, layer.mlp_output_norm, layer),
            ]
        pieces: list[Launches | _Sum] = []
        for is_sum, run in itertools.groupby(filter(None, stages), lambda stage: isinstance(stage, _Sum)):
            parts: list[Any] = list(run)
            pieces += parts if is_sum else [Launches(parts)]
        return pieces


def _work_widths(layer: DecoderLayer) -> tuple[int, ...]:
    (queries, width), keys, inner = layer.query.weight.shape, len(layer.key.weight), len(layer.gate.weight)
    return max(queries, inner), keys, keys, width, max(queries, width), inner
