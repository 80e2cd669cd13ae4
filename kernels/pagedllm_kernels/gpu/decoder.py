"""A run of decoder layers, in at most ten launches each and one to start.

They are: query, key and value; RoPE with the KV write; attention, and its merge if it has parts; output;
norm; gate and up; down; and the next layer's norm. A large step with nothing to merge has room to give
query, key and value to cuBLAS, one by one. Gate and up always stay together, which spares writing both out
and reading them back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import DecoderLayer, Layout, Linear, Rotation
from pagedllm_kernels.gpu.attention import MOST_SPLIT_TOKENS, paged_attention
from pagedllm_kernels.gpu.matmul import gated, products_for, project, suits_library
from pagedllm_kernels.gpu.norm import add_and_norm, rms_norm
from pagedllm_kernels.gpu.rope import rotate_and_write


class Decoder:
    """It holds the weight tensors, not their memory, which it looks up at each launch."""

    def __init__(self, layers: Sequence[DecoderLayer], invariant: bool = False) -> None:
        self._layers = layers
        self._invariant = invariant
        self._dtype = layers[0].query.weight.dtype
        self._next_norms = [layer.attention_norm for layer in (*layers[1:], layers[-1])]
        parts = [part for layer in layers for part in layer if isinstance(part, tuple)]
        self._weights = [tensor for part in parts for tensor in part if isinstance(tensor, Tensor)]
        self._forms = self._current_forms()

    def pays(self, hidden: Tensor) -> bool:
        products = products_for(self._layers[0].query.weight, self._layers[0].query)
        return self._invariant or products.tensor_cores or hidden.shape[0] <= products.few_rows

    def run(
        self,
        hidden: Tensor,
        rotations: Sequence[Rotation],
        layouts: Sequence[Layout],
        caches: Sequence[tuple[Tensor, Tensor]],
    ) -> Tensor:
        if self._current_forms() != self._forms:
            raise RuntimeError(
                "The model's weights were converted or moved while requests were running. "
                "Let them finish before calling to(), half() or the like."
            )
        invariant, dtype = self._invariant, self._dtype
        apart = hidden.shape[0] > MOST_SPLIT_TOKENS and layouts[0].batch.shared is None and not invariant
        hidden = hidden.contiguous()
        x = rms_norm(hidden, self._layers[0].attention_norm, dtype)
        # The last layer's second norm is not used. Leaving it out would take another compiled kernel.
        for layer, next_norm, rotation, (slots, batch), cache in zip(
            self._layers, self._next_norms, rotations, layouts, caches, strict=True
        ):
            parts = layer.query, layer.key, layer.value
            states = [self._product(x, part) for part in parts] if apart else project(x, parts, invariant)
            query = rotate_and_write(states, layer, rotation, cache, slots)
            x = paged_attention(query, *cache, batch, layer.scale, layer.window, layer.softcap, invariant)
            x = self._branch(x.flatten(1), layer.output, layer)
            hidden, x = add_and_norm(hidden, x, layer.attention_output_norm, layer.mlp_norm, dtype)
            x = self._branch(gated(x, layer.gate, layer.up, layer.gelu, invariant), layer.down, layer)
            hidden, x = add_and_norm(hidden, x, layer.mlp_output_norm, next_norm, dtype)
        return hidden

    def _branch(self, x: Tensor, part: Linear, layer: DecoderLayer) -> Tensor:
        # Ranks sum one whole result, where our own kernel would leave several parts in fp32.
        return self._product(x, part) if layer.reduce is None else layer.reduce(functional.linear(x, *part))[None]

    def _product(self, x: Tensor, part: Linear) -> Tensor:
        """`[splits, rows, columns]`."""
        if not self._invariant and suits_library(x, part):
            return functional.linear(x, *part)[None]
        return project(x, [part], self._invariant)[0]

    def _current_forms(self) -> list[tuple[torch.dtype, torch.device, torch.Size, bool]]:
        return [(weight.dtype, weight.device, weight.shape, weight.is_contiguous()) for weight in self._weights]
