"""Stand-ins for the parts of a model that other pipeline stages hold.

The model's own `forward` still runs on every stage, so whatever it does around its layers is done as in stock.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models import private_names
from pagedllm.models.split.links import Links


class AbsentLayer(nn.Module):
    """The one before this stage's layers takes in their input, and the one after passes on their output."""

    def __init__(self, layer: nn.Module, links: Links, dtype: torch.dtype, receives: bool, sends: bool) -> None:
        super().__init__()
        # Models read a layer's kind of attention from it.
        vars(self).update({name: value for name, value in vars(layer).items() if isinstance(value, str)})
        self.links, self.dtype, self.receives, self.sends = links, dtype, receives, sends

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.sends:
            self.links.send(hidden_states.to(self.dtype))
        return self.links.receive(hidden_states.to(self.dtype)) if self.receives else hidden_states


class AbsentEmbedding(nn.Module):
    """NaN, so that a model which uses its embeddings past the first layer fails the probe."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width, self.dtype = width, dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.new_full((*tokens.shape, self.width), torch.nan, dtype=self.dtype)


class StageHead(nn.Module):
    """Only the last stage has the head itself."""

    def __init__(self, inner: nn.Module | None, links: Links, vocab: int) -> None:
        super().__init__()
        self.inner, self.links, self.vocab = inner, links, vocab

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = x.new_zeros(()).expand(*x.shape[:-1], self.vocab) if self.inner is None else self.inner(x)
        return self.links.from_last_stage(logits) if self.links.shares_logits else logits


def runs_layers_in_turn(outline: Any) -> bool:
    """Whether each layer runs once, on just what the one before returned, as the stand-ins assume.

    The probe cannot tell, since both of its runs are split. A model that loops over its layers would pass it.
    """
    calls: list[tuple[int, bool]] = []

    def relay(index: int, _module: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
        calls.append((index, not index or bool((hidden == 2 + index).all())))
        return torch.full_like(hidden, 3 + index)

    body: Any = copy.deepcopy(outline.base_model)
    unlinked: Any = None
    try:
        body.embed_tokens, body.norm = AbsentEmbedding(body.config.hidden_size, torch.float32), nn.Identity()
        body.layers = nn.ModuleList(AbsentLayer(layer, unlinked, torch.float32, False, False) for layer in body.layers)
        for index, module in enumerate([*body.layers, body.norm]):
            module.register_forward_hook(functools.partial(relay, index))
        private_names.set_attention_implementation(body.config, "eager")
        body.float().to_empty(device="cpu").eval()
        with torch.no_grad():
            for tensor in (*body.parameters(), *body.buffers()):
                tensor.fill_(1)
            body(input_ids=torch.zeros(1, 2, dtype=torch.long, device="cpu"), use_cache=False)
    except Exception:
        return False  # it needs more of its layers than stand-ins have
    return calls == [(index, True) for index in range(len(body.layers) + 1)]


def stage_links(model: Any) -> Links | None:
    """`None` unless the model is one stage of several."""
    head = model.get_output_embeddings()
    return head.links if isinstance(head, StageHead) else None


def held(model: Any, per_layer: list[Any]) -> list[Any]:
    """The items that belong to this stage's layers."""
    if stage_links(model) is None:
        return per_layer
    pairs = zip(per_layer, model.base_model.layers, strict=True)
    return [item for item, layer in pairs if not isinstance(layer, AbsentLayer)]


@contextmanager
def sharing_logits(model: Any) -> Iterator[None]:
    if (links := stage_links(model)) is None:
        yield
        return
    links.shares_logits = True
    try:
        yield
    finally:
        links.shares_logits = False
