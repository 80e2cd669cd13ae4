"""Finding the linears whose rows can be matched with a step's tokens, by watching stock run."""

import functools
import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedllm.models.adapters import selection
from pagedllm.models.layers import rope
from pagedllm.models.modes import without_gradients
from pagedllm.models.shadow import make_shadow
from pagedllm.models.watching.user_code import is_stock

_TOKENS, _LOGIT_ROWS = 7, 3


class Place(NamedTuple):
    columns: int
    depth: int
    device: torch.device
    in_head: bool  # it takes a row for each logit row, and otherwise one for each token


@without_gradients
def find(model: Any) -> dict[str, Place]:
    """By name. None lies in a vision tower or an expert, or takes several rows for a token."""
    shadow: Any = make_shadow(model)
    rope.detach(shadow)
    selection.pin(shadow, {})
    seen: dict[str, set[Place | None]] = defaultdict(set)
    for name, module in _linears(shadow).items():
        module.register_forward_hook(functools.partial(_note, seen[name]), with_kwargs=True)
    tokens = torch.arange(_TOKENS, device=model.device)
    keeps = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    more = {"logits_to_keep": tokens[:_LOGIT_ROWS]} if keeps else {}
    try:
        shadow(input_ids=tokens[None] + 1, position_ids=tokens[None], use_cache=False, **more)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the probe will say why
        return {}
    return {name: place for name, found in seen.items() if len(found) == 1 and (place := found.pop())}


def _linears(shadow: Any) -> dict[str, nn.Module]:
    found = {
        name: module
        for name, module in selection.walk(shadow)
        if isinstance(module, nn.Linear) or is_stock(module, "Conv1D") or selection.is_layer(module)
        # An expert that gets every token may still get them in another order.
        if "experts" not in name.split(".")
    }
    if shadow.config.get_text_config(decoder=True) is shadow.config:
        return found
    # What comes before the layers also runs where images are read, which knows nothing of rows' adapters.
    stacks = [module for module in shadow.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    inside = {shadow.get_output_embeddings(), *(inner for stack in stacks for inner in stack.modules())}
    return {name: module for name, module in found.items() if module in inside}


def _note(seen: set[Place | None], _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], out: Any) -> None:
    given = (*arguments, *named.values())
    if len(given) == 1 and isinstance(x := given[0], Tensor) and isinstance(out, Tensor):
        rows = x.shape[:-1].numel()
        if rows in (_TOKENS, _LOGIT_ROWS) and out.shape[:-1] == x.shape[:-1]:
            return seen.add(Place(out.shape[-1], x.shape[-1], out.device, rows == _LOGIT_ROWS))
    return seen.add(None)
