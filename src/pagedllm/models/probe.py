"""Running a few tokens through the shadow beside stock, to learn its layers and to catch a wrong answer."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names
from pagedllm.models.paged_model import LayerSpec, PackedRow, PagedModel
from pagedllm.models.shadow import make_shadow
from pagedllm.models.support import check_layers, refuse
from pagedllm_kernels import MAX_HEAD_DIM, AttentionBatch

# Two sequences with a page each. The first step prefills both; the second decodes one and continues the other.
_LENGTH = 8
_PAGE_SIZE = 16
_STEPS = (((0, 7), (0, 4)), ((7, 8), (4, 8)))

# The root mean square of the difference in logits, as a share of their spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}

_HONOURED = {"scaling", "sliding_window", "softcap"}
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


def probe(model: Any, paged: PagedModel) -> PagedModel:
    """`paged` with its layers filled in, or `UnsupportedError` unless its logits are `model`'s."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(paged.vocab_size, (2, _LENGTH), generator=generator, device="cpu").to(paged.device)
    recorder = _Recorder(model, paged)
    try:
        with torch.no_grad():
            actual = recorder.logits(tokens)
            # A shadow here too: the model itself may be in train mode, and must stay so.
            with paged.precision():
                positions = torch.arange(_LENGTH, device=paged.device).repeat(2, 1)
                expected = make_shadow(model)(input_ids=tokens, position_ids=positions, use_cache=False).logits
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refuse(model, f"a trial run failed with {type(error).__name__}: {error}") from error

    _compare(model, actual, expected.float(), recorder.layers[0].dtype)
    return dataclasses.replace(paged, layers=tuple(recorder.layers))


def _compare(model: Any, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    if dtype == torch.float32 and model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # as many digits as TF32
    # Some models mask tokens out with the lowest number that the dtype has.
    compared = expected.abs() < 6e4
    if not compared.any():
        raise refuse(model, "its logits are NaN or infinite on stock transformers")
    error = (actual - expected)[compared].square().mean().sqrt()
    spread = (expected - expected.where(compared, torch.nan).nanmean(-1, keepdim=True))[compared].std()
    if not error <= _TOLERANCE[dtype] * spread:
        raise refuse(
            model,
            f"in a trial run its paged logits were {error / spread:.1%} off stock's. It may mix tokens outside "
            "attention, ignore position_ids, or have a hook that depends on the batch's shape",
        )


class _Recorder:
    """Stands in for the runner, making each layer's cache when that layer first calls."""

    def __init__(self, model: Any, paged: PagedModel) -> None:
        self._model = model
        self._paged = paged
        self._caches: list[tuple[Tensor, Tensor]] = []
        self.layers: list[LayerSpec] = []

    def logits(self, tokens: Tensor) -> Tensor:
        """The logits of `tokens`, `[2, length]`, from packed steps."""
        first, second = (self._row(tokens, spans) for spans in _STEPS)
        early = self._paged.run(first, lambda *call: self._record(first, *call))
        check_layers(self._model, self.layers)
        late = dataclasses.replace(self._paged, layers=self.layers).forward(second, self._caches)
        order = torch.cat((first.slots, second.slots)).argsort()
        return torch.cat((early, late))[order].view(2, _LENGTH, -1).float()

    def _row(self, tokens: Tensor, spans: tuple[tuple[int, int], ...]) -> PackedRow:
        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=tokens.device)

        owners = tensor([owner for owner, span in enumerate(spans) for _ in range(*span)])
        positions = tensor([position for span in spans for position in range(*span)])
        counts = [end - start for start, end in spans]
        batch = AttentionBatch(
            tensor([0, counts[0], sum(counts)]),
            tensor([end for _, end in spans]),
            tensor([[0], [1]]),
            max(counts),
        )
        everywhere = torch.arange(sum(counts), device=tokens.device)
        return PackedRow(
            tokens[owners, positions], positions.long(), everywhere, owners * _PAGE_SIZE + positions, batch
        )

    def _record(
        self,
        row: PackedRow,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        arguments: dict[str, Any],
    ) -> Tensor:
        self._check(row, module, query, key, value, arguments)
        device = self._paged.device
        # Where transformers runs a soft-capped model on sdpa, it leaves the cap out, and stock is the standard.
        capped = private_names.attention_implementation(self._model.config.get_text_config(decoder=True)) != "sdpa"
        layer = LayerSpec(
            kv_heads=key.shape[1],
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            dtype=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype,
            window=arguments.get("sliding_window") or None,
            softcap=arguments.get("softcap") if capped else None,
        )
        self.layers.append(layer)
        self._caches.append(layer.new_cache(self._paged.kernels, 2, _PAGE_SIZE, device))
        return self._paged.attend(row, layer, self._caches[-1], query, key, value, arguments)

    def _check(
        self,
        row: PackedRow,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        arguments: dict[str, Any],
    ) -> None:
        causal = arguments.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if causal is None else causal):
            raise refuse(self._model, "its attention is not causal")
        if unknown := {name for name, given in arguments.items() if given is not None} - _HONOURED - _WITHOUT_EFFECT:
            raise refuse(self._model, f"its attention takes {', '.join(sorted(unknown))}, which the kernels lack")
        shapes = {(tensor.ndim, tensor.shape[0], tensor.shape[-2]) for tensor in (query, key, value)}
        heads_match = key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0
        if shapes != {(4, 1, len(row.tokens))} or not heads_match or query.shape[3] != key.shape[3]:
            raise refuse(self._model, "its attention does not take one query, key and value for each token")
        if max(key.shape[3], value.shape[3]) > MAX_HEAD_DIM:
            raise refuse(self._model, f"its attention heads are wider than {MAX_HEAD_DIM}")
