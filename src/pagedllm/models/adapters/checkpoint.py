"""Reading a LoRA adapter that PEFT has saved. PEFT itself is not needed."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from pagedllm.errors import InvalidRequestError
from pagedllm.models.adapters import saved_names

FILES = ("adapter_config.json", "adapter_model.safetensors")

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# These settings are followed, or bear only on training or on which tensors were saved. Any other must be off.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("lora_dropout", "eva_config", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
}
# With any other way to start, such as PiSSA's, PEFT also changes the base weights when it loads the adapter.
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_ADVICE = "Load it with PEFT, and pass that model."


class Factors(NamedTuple):
    down: Tensor  # [rank, depth]
    up: Tensor  # [columns, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Checkpoint:
    key: bytes  # a digest of all that it computes with
    factors: Mapping[str, Factors]  # by the linear's name


def read(folder: Path, model: Any, title: str) -> Checkpoint:
    """`title` names it in errors."""
    try:
        config, raw = json.loads((folder / FILES[0]).read_bytes()), (folder / FILES[1]).read_bytes()
        tensors = safetensors.torch.load(raw)
    except (OSError, ValueError, KeyError, RecursionError, safetensors.SafetensorError) as error:
        raise InvalidRequestError(f"{title} cannot be read: {error}") from error
    if not isinstance(config, dict) or "peft_type" not in config:
        raise InvalidRequestError(f"{title} has an {FILES[0]} that is not PEFT's.")
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise InvalidRequestError(
                f"{title} has {name}={value!r}, but lora_request takes only plain LoRA. {_ADVICE}"
            )

    own_name = saved_names.translator(model)
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in sorted(tensors.items()):
        if match := _FACTOR.fullmatch(key := key.removeprefix(_PREFIX)):
            pairs.setdefault(match[1], {})[match[2]] = tensor
        elif not _is_models_own(model, own_name, key, tensor):
            raise InvalidRequestError(
                f"{title} holds {key}, which is neither a LoRA matrix of a linear layer nor equal to this "
                f"model's own. {_ADVICE}"
            )
    if not pairs:
        raise InvalidRequestError(f"{title} holds no LoRA matrices.")
    factors = {own_name(name): _factors(name, pair, config, title) for name, pair in pairs.items()}
    if len(factors) < len(pairs):
        raise InvalidRequestError(f"{title} holds matrices for one linear under two names.")
    for name in pairs:
        if not saved_names.is_targeted(config, name, title):
            raise InvalidRequestError(
                f"{title} holds matrices for {name}, which its config does not target, so PEFT would ignore them. "
                f"{_ADVICE}"
            )
    # Training on text alone leaves a vision tower's B at zero, and then it changes nothing.
    factors = {name: each for name, each in factors.items() if each.up.ne(0).any()} or factors
    digest = hashlib.sha256(raw)
    digest.update(repr([each.scale for each in factors.values()]).encode())
    return Checkpoint(digest.digest(), factors)


def _factors(name: str, pair: Mapping[str, Tensor], config: Mapping[str, Any], title: str) -> Factors:
    try:
        rank = _by_pattern(config.get("rank_pattern"), name, config.get("r", 8))
        alpha = _by_pattern(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
    except (re.error, AttributeError) as error:
        raise InvalidRequestError(f"{title} has a rank_pattern or alpha_pattern that is not valid: {error}") from error
    if len(pair) < 2 or not all(tensor.ndim == 2 and tensor.is_floating_point() for tensor in pair.values()):
        raise InvalidRequestError(f"{title} needs two matrices of floats for {name}, lora_A and lora_B.")
    down, up = pair["A"], pair["B"]
    if not (len(down) == up.shape[1] == rank and len(down) and isinstance(alpha, int | float) and abs(alpha) < 1e30):
        raise InvalidRequestError(
            f"{title} has matrices of {list(down.shape)} and {list(up.shape)} for {name}, but its config gives "
            f"r={rank!r} and lora_alpha={alpha!r}."
        )
    return Factors(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _by_pattern(patterns: Any, name: str, default: Any) -> Any:
    """As in PEFT, the first key that matches the end of the name counts."""
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def _is_models_own(model: Any, own_name: Callable[[str], str], key: str, tensor: Tensor) -> bool:
    """With an adapter on the head, PEFT saves the head's own weight too."""
    path, _, name = key.replace(".base_layer.", ".").rpartition(".")
    try:
        module = model.get_submodule(own_name(path))
    except AttributeError:
        return False
    own = getattr(getattr(module, "base_layer", module), name, None)
    if own is None or type(own) not in (Tensor, nn.Parameter):  # a quantised one cannot be compared
        return False
    return own.shape == tensor.shape and torch.equal(own, tensor.to(own.device, own.dtype))
