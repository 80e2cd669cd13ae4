"""RoPE that depends on the length. Stock takes that from the whole batch, and here each token has its own."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.layers import attention
from pagedllm.models.watching.user_code import forward_slot
from pagedllm.paging import LengthRope

STATIC = {"default", "linear", "llama3", "yarn", "proportional"}
BY_LENGTH = {"dynamic", "longrope"}
# Their `prepare_inputs_for_generation` drops the cache at the threshold.
RESTARTING = ("phi3", "phi4_multimodal", "phimoe")


def settings(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE settings: none, one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [value for value in rope.values() if isinstance(value, dict)]


def by_length(config: Any) -> set[LengthRope]:
    found = set()
    for rope in settings(config):
        if rope.get("rope_type") == "dynamic":
            found.add(LengthRope(config.max_position_embeddings, True, False))
        elif rope.get("rope_type") == "longrope":
            found.add(LengthRope(rope["original_max_position_embeddings"], False, config.model_type in RESTARTING))
    return found


def reach(config: Any) -> int | None:
    """How many positions dynamic RoPE is meant for. With it, `max_position_embeddings` is only where it begins."""
    factors = [rope.get("factor") or 1 for rope in settings(config) if rope.get("rope_type") == "dynamic"]
    return int(config.max_position_embeddings * max(1, min(factors))) if factors else None


def install(shadow: Any) -> bool:
    """Returns whether it found modules to take over, with no code of the user's in their place."""
    found = [module for module in shadow.get_decoder().modules() if _depends_on_length(module)]
    for module in found:
        slot = forward_slot(module)
        if slot == "forward" and slot in vars(module):
            return False
        vars(module)[slot] = _Rotary(_fresh(module))
    return bool(found)


def detach(shadow: nn.Module) -> None:
    """Stock writes to the frequencies as it runs, so a shadow needs its own."""
    for module in shadow.modules():
        if _depends_on_length(module):
            vars(module).update(vars(_fresh(module)))


def scratch(module: nn.Module) -> set[str]:
    """The names of what stock writes to as it runs, and a shadow works out for itself."""
    names = [*vars(module), *module._buffers] if _depends_on_length(module) else []
    found = {name for name in names if name.endswith(("max_seq_len_cached", "long_inv_freq"))}
    return found | {name.replace("original_", "") for name in names if name.endswith("original_inv_freq")}


def _depends_on_length(module: Any) -> bool:
    kinds = getattr(module, "rope_type", None)
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return not BY_LENGTH.isdisjoint(kinds) and any(name.endswith("inv_freq") for name in module._buffers)


def _fresh(module: Any) -> Any:
    """A copy that has seen no sequence yet."""
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    for name in [*vars(twin), *twin._buffers]:
        if name.endswith("max_seq_len_cached"):
            vars(twin)[name] = twin.original_max_seq_len
        elif name.endswith("original_inv_freq"):
            twin._buffers[name.replace("original_", "")] = getattr(twin, name).clone()
    return twin


class _Rotary:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._compute = inspect.unwrap(type(module).forward)  # without the choice of frequencies
        self._settled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, x: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
        row = attention.current_step().row
        assert row.stretch is not None
        stretch, result = row.stretch.to(position_ids.device), None
        for length in (0, *row.stretches):
            # One more position says how long the sequence is.
            last = torch.full_like(position_ids[..., :1], max(length - 1, 0))
            positions = torch.cat((position_ids * (stretch == length), last), -1)
            part = self._compute(self._for_length(length, x, last, more, named), x, positions, *more, **named)
            result = _merged(part, result, stretch == length)
        return result

    def _for_length(self, length: int, x: Tensor, last: Tensor, more: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Choosing waits for the device, so the choices that a graph can meet are kept."""
        key = (length, *more, *named.values())
        if (twin := self._settled.get(key)) is None:
            twin = _fresh(self._module)
            type(twin).forward(twin, x, last, *more, **named)
            if not length or "dynamic" not in str(twin.rope_type):
                self._settled[key] = twin
        return twin


def _merged(part: Any, others: Any, chosen: Tensor) -> Any:
    if isinstance(part, tuple):
        return tuple(map(functools.partial(_merged, chosen=chosen), part, others or [None] * len(part)))
    return part[..., :-1, :] if others is None else torch.where(chosen[:, None], part[..., :-1, :], others)
