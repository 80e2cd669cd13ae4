"""Layers that go by a token's place in the row, and not by `position_ids`: ALiBi and Llama 4's temperature."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm.models.layers import attention
from pagedllm.models.watching.user_code import forward_slot, is_stock


def install(shadow: Any) -> None:
    body = shadow.base_model
    if is_stock(body, "BloomModel"):
        # The second column is one step from the first.
        ramp = body.build_alibi_tensor(torch.ones(1, 2, device=shadow.device), body.num_heads, torch.float32)
        for block in body.h:
            _replace(block.self_attention, "BloomAttention", _bloom, ramp[:, 0, 1].contiguous())
    elif is_stock(body, "MptModel"):
        ramp = body.build_mpt_alibi_tensor(body.num_heads, 2, device=shadow.device)
        for block in body.blocks:
            _replace(block.attn, "MptAttention", _mpt, -ramp[:, 0, 0])
        # It cannot do without a mask, and takes one of four dimensions as it comes.
        vars(body)["forward"] = functools.partial(_with_mask, copy.copy(body).forward, ramp[None, :1, :, :1])
    for module in shadow.modules():
        if is_stock(module, "Llama4TextAttention") and module.attn_temperature_tuning and not module.use_rope:
            module.attn_temperature_tuning = False
            attention.divert(module, _tuned)


def _replace(module: Any, name: str, forward: Any, slopes: Tensor) -> None:
    # With any wrapper but accelerate's, the probe refuses the model.
    slot = forward_slot(module)
    if is_stock(module, name) and (slot != "forward" or slot not in vars(module)):
        module.alibi_slopes = slopes  # a trace takes only tensors that a module holds
        # Of a copy, since a cycle would keep the weights alive after the model is deleted.
        vars(module)[slot] = functools.partial(forward, copy.copy(module), slopes)


def _with_mask(forward: Any, mask: Tensor, *arguments: Any, **named: Any) -> Any:
    return forward(*arguments, **named | {"attention_mask": mask})


def _with_slopes(module: Any, parts: Tensor, scale: float, slopes: Tensor) -> Tensor:
    """From `[3, heads, tokens, dim]` to `[1, tokens, width]`."""
    query, key, value = parts[:, None]
    arguments = {"scaling": scale, "alibi_slopes": slopes}
    return attention.current_step().attend(module, query, key, value, arguments).flatten(1)[None]


def _bloom(module: Any, slopes: Tensor, hidden_states: Tensor, residual: Tensor, **_: Any) -> tuple[Tensor, None]:
    parts = module.query_key_value(hidden_states)[0].unflatten(1, (-1, 3, module.head_dim)).permute(2, 1, 0, 3)
    return residual + module.dense(_with_slopes(module, parts, module.inv_norm_factor, slopes)), None


def _mpt(module: Any, slopes: Tensor, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    parts = module.Wqkv(hidden_states)[0].unflatten(1, (3, -1, module.head_dim)).permute(1, 2, 0, 3)
    if module.clip_qkv:
        parts = parts.clamp(-module.clip_qkv, module.clip_qkv)
    return module.out_proj(_with_slopes(module, parts, module.softmax_scale, slopes)), None


def _tuned(module: Any, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
    step = attention.current_step()
    batch = step.row.layouts[0].batch
    rows = torch.arange(query.shape[2], dtype=torch.int32, device=batch.query_starts.device)
    owners = torch.searchsorted(batch.query_starts[1:-1], rows, right=True)
    places = rows + (batch.context_lengths - batch.query_starts[1:])[owners]
    floors = ((places.to(query.device) + 1.0) / module.floor_scale).floor()
    warmth = 1 + module.attn_scale * floors.log1p()
    return step.attend(module, (query * warmth[:, None]).to(query.dtype), key, value, arguments)
