"""The attention function that a shadow's layers call.

The step reaches it through a context variable, because some models drop keyword arguments on the way down.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from pagedllm.models.layers.spans import PlacedSpan, Weighing, attend_within
from pagedllm_kernels import AttentionBatch, Kernels, Layout, SharedPrefixes
from pagedllm_kernels.program import Context

NAME = "pagedllm"
_DETOUR = "_pagedllm_detour"

LayerCache = tuple[Tensor, Tensor]  # keys and values
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


@dataclass(slots=True)
class Extras:
    """What sets a pass apart from one over plain tokens."""

    inputs: Mapping[str, Tensor]  # the columns, each `[tokens, ...]`
    spans: Sequence[PlacedSpan] = ()
    hidden: Any = False  # the value of `output_hidden_states`
    hidden_states: tuple[Any, ...] = ()  # which the pass leaves here


@dataclass(frozen=True, slots=True)
class PackedRow:
    """The tokens of one step, from all its requests, end to end."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    logit_rows: Tensor  # the places in the row whose logits are wanted
    layouts: Sequence[Layout]  # one for each of a request's page tables
    extras: Extras | None = None
    padded: bool = False  # it may end in rows of no request, whose slots are negative
    runs: Sequence[tuple[int, int]] = ()  # for recurrent layers: so many requests in a row, with so many tokens each
    stretch: Tensor | None = None  # [tokens], for RoPE that depends on the length
    stretches: Sequence[int] = ()  # the values other than zero that `stretch` may hold
    adapters: Tensor | None = None  # [tokens], as `Kernels.linear` takes them


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One call of attention, as the probe saw it. A layer may make several, and their shapes may differ."""

    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None
    softcap: float | None
    device: torch.device
    chunked: bool = False  # its window starts at multiples of its length
    source: int | None = None  # an earlier call, whose keys and values it reads
    table: int = 0
    cache_dtype: torch.dtype | None = None  # if not `dtype`

    def scale(self, arguments: Mapping[str, Any]) -> float:
        return float(self.key_dim**-0.5 if arguments.get("scaling") is None else arguments["scaling"])

    def new_cache(self, kernels: Kernels, pages: int, page_size: int, device: torch.device | None = None) -> LayerCache:
        dtype, device = self.cache_dtype or self.dtype, device or self.device
        return kernels.new_cache(pages, self.kv_heads, page_size, self.key_dim, self.value_dim, dtype, device)


@dataclass
class Past:
    """What a model's layers keep from step to step."""

    caches: list[LayerCache] = field(default_factory=list)  # one for each call of attention
    states: Mapping[str, list[Tensor]] = field(default_factory=dict)  # of each recurrent module, `[seats + 1, ...]`


class Step:
    """One forward pass. Attention calls take the caches in turn."""

    def __init__(self, row: PackedRow, kernels: Kernels, layers: Sequence[LayerSpec], past: Past) -> None:
        self.row = row
        self.past = past
        self._kernels = kernels
        self._layers = layers
        self._taken = 0
        self._layouts = {(layout.slots.device, table): layout for table, layout in enumerate(row.layouts)}
        self._padding = row.layouts[0].slots < 0 if row.padded else None
        self.waiting: list[Any] = []  # the arguments of fused layers that have yet to run
        self.adapters = row.adapters  # of the tokens that a module is being given
        self.fuses = True  # otherwise the layers run their own code

    def take(self, count: int) -> tuple[list[Layout], Sequence[LayerCache]]:
        taken = slice(self._taken, self._taken + count)
        self._taken += count
        return [self._layout(layer.device, layer.table) for layer in self._layers[taken]], self.past.caches[taken]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        """From three tensors of `[1, heads, tokens, dim]` to `[tokens, heads, dim]`."""
        layer = self._layers[self._taken]
        ((slots, batch),), (cache,) = self.take(1)
        query, key, value = (tensor[0].transpose(0, 1).to(layer.dtype) for tensor in (query, key, value))
        if layer.source is None:
            self._kernels.write_kv(key, value, *cache, slots)
        more: dict[str, Any] = {"chunked": True} if layer.chunked else {}
        more |= {name: given.to(query.device, torch.float32).contiguous() for name, given in extras(arguments).items()}
        scale = layer.scale(arguments)
        output = self._kernels.paged_attention(query, *cache, batch, scale, layer.window, layer.softcap, **more)
        for placed in () if self.row.extras is None else self.row.extras.spans:
            attend_within(placed, query, cache, batch, Weighing(scale, layer.window, layer.softcap, more), output)
        return self.cleared(output)

    def context(self, attentions: int, device: torch.device) -> Context:
        """For a program that makes the next so many calls of attention."""
        states, adapters = self.past.states, None if self.adapters is None else self.adapters.to(device)
        return Context(*self.take(attentions), self._layout(device, 0), lambda name: states[name[0]][name[1]], adapters)

    def cleared(self, output: Tensor) -> Tensor:
        """The kernels leave junk in rows of padding, and a quantised layer may take one scale from all its rows."""
        if self._padding is not None:
            output.masked_fill_(self._padding.to(output.device).view(-1, *[1] * (output.ndim - 1)), 0)
        return output

    def _layout(self, device: torch.device, table: int) -> Layout:
        """A model may be spread over several devices, and each gets one copy."""
        if (device, table) not in self._layouts:
            slots, batch = self.row.layouts[table]
            moved = AttentionBatch(
                batch.query_starts.to(device),
                batch.context_lengths.to(device),
                torch.arange(len(batch.table_rows), dtype=torch.int32, device=device),
                batch.page_table[batch.table_rows].to(device),
                batch.max_query_length,
                batch.shared and SharedPrefixes(*(part.to(device) for part in batch.shared)),
            )
            self._layouts[device, table] = Layout(slots.to(device), moved)
        return self._layouts[device, table]


def extras(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors among a call's arguments that the kernels take, by the kernels' names."""
    names = {"sinks": "s_aux", "slopes": "alibi_slopes"}
    return {ours: arguments[theirs] for ours, theirs in names.items() if arguments.get(theirs) is not None}


_step: ContextVar[Step] = ContextVar("pagedllm_step")
current_step = _step.get


@contextmanager
def running(step: Step) -> Iterator[None]:
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


def divert(module: nn.Module, detour: Attend) -> None:
    """Give a shadow's module's calls of attention to `detour`, which is to end in `Step.attend`."""
    vars(module)[_DETOUR] = detour


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    arguments["attention_mask"] = attention_mask
    attend = vars(module).get(_DETOUR) or current_step().attend
    return attend(module, query, key, value, arguments)[None], None


def register() -> None:
    AttentionInterface.register(NAME, _attention)
