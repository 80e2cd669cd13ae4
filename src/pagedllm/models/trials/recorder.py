"""Learning a model's attention calls by watching one forward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models import private_names
from pagedllm.models.layers.attention import LayerSpec, PackedRow, Past, Step
from pagedllm.models.trials.support import masked_window, refuse
from pagedllm_kernels import MAX_HEAD_DIM, Kernels

_HONOURED = {"alibi_slopes", "s_aux", "scaling", "sliding_window", "softcap"}
_WITHOUT_EFFECT = {
    "cache_position",
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


class RecordingStep(Step):
    """It checks each call of attention, and makes that call's cache when it comes."""

    def __init__(self, model: Any, row: PackedRow, kernels: Kernels, past: Past, pages: int, page_size: int) -> None:
        self.layers: list[LayerSpec] = []
        self.has_slopes = False
        super().__init__(row, kernels, self.layers, past)
        self.given: list[tuple[Tensor, Tensor]] = []  # held, so that no other tensor comes to have their addresses
        self._model = model
        self._pool = (pages, page_size)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        self._check(module, query, key, value, arguments)
        device = query.device.type
        # Where transformers runs a soft-capped model on sdpa, it leaves the cap out, and stock is the standard.
        capped = private_names.attention_implementation(self._model.config.get_text_config(decoder=True)) != "sdpa"
        window, chunked = masked_window(self._model, module)
        same = (n for n, (keys, values) in enumerate(self.given) if _is_same(keys, key) and _is_same(values, value))
        layer = LayerSpec(
            kv_heads=key.shape[1],
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype,
            window=arguments.get("sliding_window") or window,
            softcap=arguments.get("softcap") if capped else None,
            device=query.device,
            chunked=chunked,
            source=next(same, None),
        )
        self.layers.append(layer)
        self.given.append((key, value))
        self.has_slopes |= "alibi_slopes" in arguments
        caches = self.past.caches
        caches.append(layer.new_cache(self._kernels, *self._pool) if layer.source is None else caches[layer.source])
        return super().attend(module, query, key, value, arguments)

    def _check(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> None:
        causal = arguments.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if causal is None else causal):
            raise refuse(self._model, "its attention is not causal")
        if unknown := {name for name, given in arguments.items() if given is not None} - _HONOURED - _WITHOUT_EFFECT:
            raise refuse(self._model, f"its attention takes {', '.join(sorted(unknown))}, which the kernels lack")
        shapes = {(tensor.ndim, tensor.shape[0], tensor.shape[-2]) for tensor in (query, key, value)}
        heads_match = key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0
        widths = (key.shape[3], key.shape[3] + value.shape[3])  # the second is that of a latent query
        if shapes != {(4, 1, len(self.row.tokens))} or not heads_match or query.shape[3] not in widths:
            raise refuse(self._model, "its attention does not take one query, key and value for each token")
        if max(key.shape[3], value.shape[3]) > MAX_HEAD_DIM:
            raise refuse(self._model, f"its attention heads are wider than {MAX_HEAD_DIM}")
        if (sinks := arguments.get("s_aux")) is not None and sinks.shape != query.shape[1:2]:
            raise refuse(self._model, "it does not have one attention sink for each head")


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.device == second.device and first.is_set_to(second))
