"""The trial of a fused layer. The real decoder runs it, so each kernel is judged in the very forms that steps take."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.contract import DecoderLayer, Layout, Linear, Norm, Rotation
from pagedllm_kernels.gpu import decoder
from pagedllm_kernels.gpu.attention import MOST_SPLIT_TOKENS
from pagedllm_kernels.gpu.matmul import products_for
from pagedllm_kernels.gpu.tiles import chip_of, tiles_in
from pagedllm_kernels.reference.decoder import _normed, _rotate
from pagedllm_kernels.selfcheck.attention import Cache, Case, any_difference, cache_and_slots, copy_of, make_batch
from pagedllm_kernels.selfcheck.needs import AttentionShape
from pagedllm_kernels.selfcheck.products import exact_product, form_of, row_counts
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import GATED_PRODUCT, NORM, PRODUCT, ROPE, Inputs, Judge, Trial, is_interpreted

_MOST_ROWS = 16384


@dataclass(frozen=True)
class LayerTrial(Trial):
    layer: DecoderLayer = field(repr=False, compare=False)
    form: tuple[object, ...]
    shape: AttentionShape
    invariant: bool
    KERNELS = (PRODUCT, GATED_PRODUCT, ROPE, NORM)

    @classmethod
    def of(cls, layer: DecoderLayer, shape: AttentionShape, invariant: bool) -> "LayerTrial":
        parts = [form_of(part) if isinstance(part, Linear | Norm) else None for part in layer]
        form = (*parts, layer.gelu, layer.reduce is None)
        return cls(shape.device, layer, form, shape._replace(windowed=False, capped=False), invariant)

    def run(self, judge: Judge) -> None:
        inputs, weight = Inputs(self.device), self.layer.query.weight
        layers = [_random_like(self.layer, inputs)]
        judged = gpu.Decoder(layers, self.invariant, _Judged(judge, self.shape.dtype).operations())
        for counts in self._steps():
            rows = sum(counts)
            hidden = inputs.normal(rows, weight.shape[1], dtype=weight.dtype)
            cos, sin = (inputs.normal(rows, self.layer.head_dim, dtype=weight.dtype, spread=0.7) for _ in range(2))
            cache, slots = cache_and_slots(inputs, self.shape, rows)
            batch = make_batch(inputs, Case([(count, count) for count in counts]), 2, self.shape.page_size)
            judged.run(hidden, [Rotation(cos, sin)], [Layout(slots, batch)], [cache])

    def _steps(self) -> list[list[int]]:
        """The tokens of each request in each step."""
        steps = [[rows] for rows in row_counts(self.layer.query)]
        if not is_interpreted():
            layer, large = self.layer, products_for(self.layer.query.weight, self.layer.query).large[0]
            columns = min(
                len(layer.gate.weight), sum(len(part.weight) for part in (layer.query, layer.key, layer.value))
            )
            # The largest tiles are taken only where there is one for each processor.
            filling = large.rows * tiles_in(chip_of(self.device).processors, tiles_in(columns, large.columns))
            rows = min(max(filling, MOST_SPLIT_TOKENS) + 3, _MOST_ROWS)
            steps += [[MOST_SPLIT_TOKENS], [rows], [rows - 1, 1]]
        return steps


def _random_like(layer: DecoderLayer, inputs: Inputs) -> DecoderLayer:
    """The verdict is kept for any model of this shape, so it must not rest on one's weights, such as a bias of zero.

    To save memory the matrices overlap, each starting at an aligned place of its own.
    """
    matrices = [part.weight for part in layer if isinstance(part, Linear)]
    size, spread = max(map(Tensor.numel, matrices)) + 64 * len(layer), layer.query.weight.shape[1] ** -0.5
    pools = {dtype: inputs.normal(size, dtype=dtype, spread=spread) for dtype in {each.dtype for each in matrices}}

    def like(place: int, part: Any) -> Any:
        if isinstance(part, Norm):
            weight = inputs.normal(len(part.weight), dtype=part.weight.dtype, mean=1 - part.offset, spread=0.3)
            return part._replace(weight=weight)
        if isinstance(part, Linear):
            weight = pools[part.weight.dtype][64 * place :][: part.weight.numel()].view(part.weight.shape)
            return Linear(weight, None if part.bias is None else inputs.normal(len(weight), dtype=weight.dtype))
        return part

    # Each rank has trials of its own, so nothing may pass between them.
    alone = layer._replace(reduce=layer.reduce and (lambda whole: whole))
    return DecoderLayer(*(like(place, part) for place, part in enumerate(alone)))


class _Judged:
    """The decoder's operations, each beside plain PyTorch on the same inputs, so that no rounding adds up."""

    def __init__(self, judge: Judge, dtype: torch.dtype) -> None:
        self._hold = judge.hold
        self._dtype = dtype
        self._one = functools.partial(difference, dtype=dtype)
        self._all = functools.partial(any_difference, dtype=dtype)

    def operations(self) -> dict[str, Any]:
        names = ("project", "gated", "rms_norm", "add_and_norm", "rotate_and_write")
        # Attention has its own trial, and its result has the query's shape.
        return {name: getattr(self, name) for name in names} | {"paged_attention": lambda query, *_, **__: query}

    def project(self, x: Tensor, parts: Sequence[Linear], invariant: bool) -> list[Tensor]:
        return self._hold(
            PRODUCT,
            lambda: decoder.project(x, parts, invariant),
            lambda: [exact_product(x, part).to(x.dtype)[None] for part in parts],
            lambda actual, expected: self._all(tuple(map(_summed, actual)), tuple(map(_summed, expected))),
        )

    def gated(self, x: Tensor, gate: Linear, up: Linear, gelu: bool, invariant: bool) -> Tensor:
        return self._hold(
            GATED_PRODUCT,
            lambda: decoder.gated(x, gate, up, gelu, invariant),
            lambda: decoder.activate(exact_product(x, gate), gelu).mul_(exact_product(x, up)).to(x.dtype),
            self._one,
        )

    def rms_norm(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        return self._hold(
            NORM, lambda: decoder.rms_norm(x, norm, dtype), lambda: _normed(x.float(), norm).to(dtype), self._one
        )

    def add_and_norm(
        self, hidden: Tensor, branch: Tensor, branch_norm: Norm | None, norm: Norm, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        def plain() -> tuple[Tensor, Tensor]:
            total = hidden + _normed(_summed(branch), branch_norm)
            return total.to(hidden.dtype), _normed(total, norm).to(dtype)

        return self._hold(
            NORM, lambda: decoder.add_and_norm(hidden, branch, branch_norm, norm, dtype), plain, self._all
        )

    def rotate_and_write(
        self, states: Sequence[Tensor], layer: DecoderLayer, rotation: Rotation, cache: Cache, slots: Tensor
    ) -> Tensor:
        def kernel() -> tuple[Tensor, ...]:
            copy = copy_of(cache)
            return decoder.rotate_and_write(states, layer, rotation, copy, slots), *copy

        def plain() -> tuple[Tensor, ...]:
            query, key, value = (_summed(state).unflatten(1, (-1, layer.head_dim)) for state in states)
            copy = copy_of(cache)
            reference.write_kv(_rotate(_normed(key, layer.key_norm), rotation), value, *copy, slots)
            return _rotate(_normed(query, layer.query_norm), rotation).to(self._dtype), *copy

        return self._hold(ROPE, kernel, plain, self._all)[0]


def _summed(splits: Tensor) -> Tensor:
    return splits.sum(0, dtype=torch.float32)
