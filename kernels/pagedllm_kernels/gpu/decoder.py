"""A run of decoder layers, in at most ten launches each and one to start.

They are: query, key and value; RoPE with the KV write; attention, and its merge if it has parts; output;
norm; gate and up; down; and the next layer's norm. A large step with nothing to merge has room to give
query, key and value to cuBLAS, one by one. Gate and up always stay together, which spares writing both out
and reading them back.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.contract import DecoderLayer, Layout, Linear, Rotation
from pagedllm_kernels.gpu.attention import may_merge, paged_attention
from pagedllm_kernels.gpu.matmul import gated, project, suits_library
from pagedllm_kernels.gpu.norm import add_and_norm, rms_norm
from pagedllm_kernels.gpu.rope import rotate_and_write


class Decoder:
    """It holds the weight tensors, not their memory, which it looks up at each launch."""

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        invariant: bool = False,
        replaced: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        """`replaced` has stand-ins for some of its operations, by name."""
        self._layers = layers
        self._replaced = dict(replaced or {})
        self._invariant = invariant
        self._dtype = layers[0].query.weight.dtype
        self._next_norms = [layer.attention_norm for layer in (*layers[1:], layers[-1])]
        parts = [part for layer in layers for part in layer if isinstance(part, tuple)]
        self._weights = [tensor for part in parts for tensor in part if isinstance(tensor, Tensor)]
        self._forms = self._current_forms()

    def pays(self, hidden: Tensor) -> bool:
        return True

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
        invariant, dtype, ops = self._invariant, self._dtype, self._operations()
        apart = not may_merge(layouts[0].batch) and layouts[0].batch.shared is None and not invariant
        plans: dict[int, dict[Any, Any]] = defaultdict(dict)  # of attention, for each batch
        hidden = hidden.contiguous()
        x = ops.rms_norm(hidden, self._layers[0].attention_norm, dtype)
        # The last layer's second norm is not used. Leaving it out would take another compiled kernel.
        for layer, next_norm, rotation, (slots, batch), cache in zip(
            self._layers, self._next_norms, rotations, layouts, caches, strict=True
        ):
            parts = layer.query, layer.key, layer.value
            states = [self._product(ops, x, part) for part in parts] if apart else ops.project(x, parts, invariant)
            query = ops.rotate_and_write(states, layer, rotation, cache, slots)
            x = ops.paged_attention(
                query, *cache, batch, layer.scale, layer.window, layer.softcap, invariant, plans=plans[id(batch)]
            )
            x = self._branch(ops, x.flatten(1), layer.output, layer)
            hidden, x = ops.add_and_norm(hidden, x, layer.attention_output_norm, layer.mlp_norm, dtype)
            x = self._branch(ops, ops.gated(x, layer.gate, layer.up, layer.gelu, invariant), layer.down, layer)
            hidden, x = ops.add_and_norm(hidden, x, layer.mlp_output_norm, next_norm, dtype)
        return hidden

    def _operations(self) -> SimpleNamespace:
        ours = {
            "project": project,
            "gated": gated,
            "rms_norm": rms_norm,
            "add_and_norm": add_and_norm,
            "rotate_and_write": rotate_and_write,
            "paged_attention": paged_attention,
        }
        return SimpleNamespace(**ours | self._replaced)

    def _branch(self, ops: SimpleNamespace, x: Tensor, part: Linear, layer: DecoderLayer) -> Tensor:
        # Ranks sum one whole result, where our own kernel would leave several parts in fp32.
        return self._product(ops, x, part) if layer.reduce is None else layer.reduce(functional.linear(x, *part))[None]

    def _product(self, ops: SimpleNamespace, x: Tensor, part: Linear) -> Tensor:
        """`[splits, rows, columns]`."""
        multiply = library_project if not self._invariant and suits_library(x, part) else ops.project
        return multiply(x, [part], self._invariant)[0]

    def _current_forms(self) -> list[tuple[torch.dtype, torch.device, torch.Size, bool]]:
        return [(weight.dtype, weight.device, weight.shape, weight.is_contiguous()) for weight in self._weights]


def library_project(x: Tensor, parts: Sequence[Linear], invariant: bool) -> list[Tensor]:
    """As `project`, but never invariant."""
    return [functional.linear(x, *part)[None] for part in parts]


def library_gated(x: Tensor, gate: Linear, up: Linear, gelu: bool, invariant: bool) -> Tensor:
    """As `gated`, but never invariant."""
    return activate(functional.linear(x, *gate), gelu).mul_(functional.linear(x, *up))


def activate(gates: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(gates, approximate="tanh") if gelu else functional.silu(gates)
