"""PEFT's LoRA, rsLoRA and DoRA, around any linear that can be read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pagedllm.models.readers import dora
from pagedllm.models.readers.common import Reading, is_class, lies_plainly
from pagedllm.models.watching.user_code import is_plain_or_placed
from pagedllm_kernels import Adapter, Linear

_LORA = "peft.tuners.lora"


def read(module: Any, read_base: Callable[[Any], Reading | None]) -> Reading | None:
    if not is_class(module, _LORA, "Linear", "Linear4bit", "TorchaoLoraLinear"):
        return None
    base = read_base(module.base_layer)
    # A pass through a layer that is merged and disabled unmerges it.
    if base is None or base.part.adapters or (module.disable_adapters and module.merged):
        return None
    if module.disable_adapters or module.merged:
        return base
    part, names = base.part, [name for name in module.active_adapters if name in module.lora_A]
    found = [adapter(module, name, part.shape, part.weight.device, part) for name in names]
    adapters = tuple(each for each in found if each is not None)
    return base._replace(part=base.part._replace(adapters=adapters)) if len(adapters) == len(found) else None


def adapter(
    module: Any, name: str, shape: tuple[int, int], device: torch.device, base: Linear | None
) -> Adapter | None:
    """One of a layer's. DoRA needs the `base` weights."""
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    scale, (columns, depth) = module.scaling[name], shape
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    if not (idle and type(down) is type(up) is nn.Linear and all(map(is_plain_or_placed, (down, up, dropout)))):
        return None
    tensors = [down.weight, up.weight] if up.bias is None else [down.weight, up.weight, up.bias]
    if not all(lies_plainly(tensor) and tensor.device == device for tensor in tensors):
        return None
    rank = len(down.weight)
    fits = (
        rank > 0
        and [tensor.shape for tensor in tensors] == [(rank, depth), (columns, rank), (columns,)][: len(tensors)]
    )
    if not fits or down.bias is not None or not isinstance(scale, int | float):
        return None
    found = Adapter(down.weight, up.weight, float(scale), up.bias)
    if name not in module.lora_variant:
        return found
    if not is_class(module.lora_variant[name], _LORA, "DoraLinearVariant") or up.bias is not None or base is None:
        return None
    norms = module.lora_magnitude_vector[name]
    plain = is_class(norms, _LORA, "DoraLinearLayer") and is_plain_or_placed(norms) and lies_plainly(norms.weight)
    if not plain or norms.weight.shape != (columns,) or norms.fan_in_fan_out != base.transposed:
        return None
    return found._replace(gains=dora.gains_from(dora.Sources(norms.weight, base, found)))
