"""Multi-head latent attention, with pages that hold the latent and not the heads that it expands to.

The expansion is linear, so its key half can be applied to the query instead, and its value half to the result.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.layers import attention
from pagedllm.models.watching.user_code import from_library, is_plain_or_placed
from pagedllm_kernels import MAX_HEAD_DIM


def install(shadow: nn.Module) -> None:
    """A layer whose expansion is hooked, adapted or quantised stays as it is, and its pages hold whole heads."""
    for module in shadow.modules():
        expand, up = getattr(type(module), "expand_kv", None), getattr(module, "kv_b_proj", None)
        if expand is None or not from_library(expand) or "expand_kv" in vars(module) or type(up) is not nn.Linear:
            continue
        plain = is_plain_or_placed(up) and up.bias is None and type(up.weight.data) is Tensor
        together = all(weight.device == up.weight.device for weight in module.parameters())
        if plain and together and up.in_features <= MAX_HEAD_DIM:
            vars(module)["expand_kv"] = lambda latent, rotated: (rotated, latent)
            attention.divert(module, _attend)


def _attend(module: Any, query: Tensor, rotated: Tensor, latent: Tensor, arguments: dict[str, Any]) -> Tensor:
    heads, unrotated = query.shape[1], query.shape[3] - rotated.shape[3]
    weight = module.kv_b_proj.weight.view(heads, -1, latent.shape[3])
    if arguments.get("scaling") is None:
        arguments["scaling"] = query.shape[3] ** -0.5
    absorbed = torch.bmm(query[0, ..., :unrotated], weight[:, :unrotated])[None]
    query = torch.cat((query[..., unrotated:].to(absorbed.dtype), absorbed), -1)
    mixed = attention.current_step().attend(module, query, rotated, latent, arguments)
    return torch.bmm(mixed.transpose(0, 1), weight[:, unrotated:].mT).transpose(0, 1).contiguous()
