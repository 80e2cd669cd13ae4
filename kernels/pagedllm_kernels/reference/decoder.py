"""Decoder layers, op by op. Arithmetic is fp32, and the residual stream has the input's dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import DecoderLayer, Layout, Linear, Norm, Rotation
from pagedllm_kernels.reference.attention import paged_attention
from pagedllm_kernels.reference.cache import write_kv


def linear(x: Tensor, part: Linear, invariant: bool = False) -> Tensor:
    bias = None if part.bias is None else part.bias.float()
    return functional.linear(x.float(), part.weight.float(), bias).to(x.dtype)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    scale = x.float().square().mean(-1, keepdim=True).add(norm.eps).rsqrt()
    return (x * scale * (norm.offset + norm.weight.float())).to(x.dtype)


class Decoder:
    def __init__(self, layers: Sequence[DecoderLayer], invariant: bool = False) -> None:
        self._layers = layers

    def pays(self, hidden: Tensor) -> bool:
        return True

    def run(
        self,
        hidden: Tensor,
        rotations: Sequence[Rotation],
        layouts: Sequence[Layout],
        caches: Sequence[tuple[Tensor, Tensor]],
    ) -> Tensor:
        for layer, rotation, (slots, batch), cache in zip(self._layers, rotations, layouts, caches, strict=True):
            reduce = layer.reduce or (lambda whole: whole)
            x = rms_norm(hidden.float(), layer.attention_norm)
            query, key, value = (
                linear(x, part).unflatten(1, (-1, layer.head_dim)) for part in (layer.query, layer.key, layer.value)
            )
            query, key = (
                _rotate(_normed(query, layer.query_norm), rotation),
                _rotate(_normed(key, layer.key_norm), rotation),
            )
            write_kv(key, value, *cache, slots)
            mixed = paged_attention(query, *cache, batch, layer.scale, layer.window, layer.softcap).flatten(1)
            hidden = (hidden + _normed(reduce(linear(mixed, layer.output)), layer.attention_output_norm)).to(
                hidden.dtype
            )

            x = rms_norm(hidden.float(), layer.mlp_norm)
            gate = linear(x, layer.gate)
            gate = functional.gelu(gate, approximate="tanh") if layer.gelu else functional.silu(gate)
            x = reduce(linear(gate * linear(x, layer.up), layer.down))
            hidden = (hidden + _normed(x, layer.mlp_output_norm)).to(hidden.dtype)
        return hidden


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else rms_norm(x, norm)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * rotation.cos[:, None] + torch.cat((-high, low), -1) * rotation.sin[:, None]
