"""A run of Llama-style decoder layers as one program."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch, DecoderLayer, Linear, Norm, Rotation
from pagedllm_kernels.cpu.attention import attention_op, batch_arguments
from pagedllm_kernels.cpu.cache import Shape, write_kv_op
from pagedllm_kernels.cpu.matmul import blas_is_faster, linear_op
from pagedllm_kernels.cpu.program import Argument, Op, Program, Variable
from pagedllm_kernels.cpu.rowwise import gate_op, norm_op, rope_op

# What a step gives, in this order. The caches and then the weights follow.
_TOKENS, _THREADS, _HIDDEN, _SLOTS, *_REST = map(Variable, range(14))
_BATCH, (_NORMED, _WIDE, _OTHER_WIDE, _VALUES) = _REST[:6], _REST[6:]
_FIXED = 14


class Decoder:
    """It holds the weight tensors, not their memory, which it looks up at each step."""

    def __init__(self, layers: Sequence[DecoderLayer], invariant: bool = False) -> None:
        self._invariant = invariant
        self._layers = layers
        tensors = itertools.chain.from_iterable(part for layer in layers for part in layer if isinstance(part, tuple))
        self._weights = list({id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values())
        self._sizes = [weight.nbytes for weight in self._weights]
        self._widest = max(size for layer in layers for size in (*layer.query.weight.shape, len(layer.gate.weight)))
        self._programs: dict[tuple[int, torch.dtype], Program] = {}

    def pays(self, hidden: Tensor) -> bool:
        return self._invariant or hidden.dtype == torch.float32 or not blas_is_faster(hidden)

    def run(
        self,
        hidden: Tensor,
        rotations: Sequence[Rotation],
        slots: Tensor,
        batch: AttentionBatch,
        caches: Sequence[tuple[Tensor, Tensor]],
    ) -> Tensor:
        wide = {
            id(pair): [part.float().contiguous() for part in pair] for pair in {id(r): r for r in rotations}.values()
        }
        states = [(*cache, *wide[id(pair)]) for cache, pair in zip(caches, rotations, strict=True)]
        # These aliases keep the memory alive if another thread converts or replaces a weight meanwhile.
        weights = [weight.data for weight in self._weights]
        if [weight.nbytes for weight in weights] != self._sizes or not weights[0].is_cpu:
            raise RuntimeError("The model was converted or moved while requests were running.")
        hidden = hidden.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        inputs = (hidden, slots)
        work = hidden.new_empty(4, len(hidden), self._widest).unbind()

        layout = (caches[0][0].shape[2], caches[0][0].dtype)
        if layout not in self._programs:
            self._programs[layout] = self._record(*layout)
        addresses = map(Tensor.data_ptr, itertools.chain(work, *states, weights))
        self._programs[layout].run(
            [len(hidden), torch.get_num_threads(), *map(Tensor.data_ptr, inputs), *batch_arguments(batch), *addresses]
        )
        return hidden

    def _record(self, page_size: int, dtype: torch.dtype) -> Program:
        first_weight = _FIXED + 4 * len(self._layers)
        places = {id(weight): Variable(first_weight + index) for index, weight in enumerate(self._weights)}

        def linear(part: Linear, x: Argument, out: Argument) -> Op:
            bias = 0 if part.bias is None else places[id(part.bias)]
            return linear_op(x, places[id(part.weight)], bias, out, _TOKENS, part.weight, _THREADS, add=out == _HIDDEN)

        def norm(part: Norm, x: Argument, out: Argument, heads: int = 1) -> Op:
            return norm_op(x, places[id(part.weight)], out, _TOKENS, heads, part, add=out == _HIDDEN)

        def residual(part: Linear, x: Argument, after: Norm | None) -> list[Op]:
            return (
                [linear(part, x, _HIDDEN)]
                if after is None
                else [linear(part, x, _NORMED), norm(after, _NORMED, _HIDDEN)]
            )

        ops = []
        for index, layer in enumerate(self._layers):
            dim, queries, keys = layer.head_dim, _WIDE, _OTHER_WIDE
            shape = Shape(len(layer.query.weight) // dim, dim, len(layer.key.weight) // dim, page_size, dim, dtype)
            key_cache, value_cache, cos, sin = (Variable(_FIXED + 4 * index + part) for part in range(4))
            ops += [norm(layer.attention_norm, _HIDDEN, _NORMED), linear(layer.value, _NORMED, _VALUES)]
            for projection, head_norm, out, heads in (
                (layer.query, layer.query_norm, queries, shape.heads),
                (layer.key, layer.key_norm, keys, shape.kv_heads),
            ):
                ops.append(linear(projection, _NORMED, out))
                if head_norm is not None:
                    ops.append(norm(head_norm, out, out, heads))
                ops.append(rope_op(out, cos, sin, _TOKENS, heads, dim))
            ops += [
                write_kv_op([keys, _VALUES, key_cache, value_cache, _SLOTS], _TOKENS, shape),
                attention_op(
                    queries, key_cache, value_cache, _VALUES, _BATCH, shape, layer.scale, layer.window, layer.softcap
                ),
                *residual(layer.output, _VALUES, layer.attention_output_norm),
                norm(layer.mlp_norm, _HIDDEN, _NORMED),
                linear(layer.gate, _NORMED, _WIDE),
                linear(layer.up, _NORMED, _OTHER_WIDE),
                gate_op(_WIDE, _OTHER_WIDE, _TOKENS, len(layer.gate.weight), layer.gelu),
                *residual(layer.down, _WIDE, layer.mlp_output_norm),
            ]
        return Program(ops)
