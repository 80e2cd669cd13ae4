"""Running a few tokens through a shadow beside stock, to learn its layers and to catch a wrong answer."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.errors import UnsupportedError
from pagedllm.models import mixers, quantised, rope
from pagedllm.models.attention import PackedRow, Past
from pagedllm.models.changes import autocast_dtype
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.recorder import RecordingStep
from pagedllm.models.shadow import make_shadow
from pagedllm.models.support import check_layers, is_recurrent, refuse
from pagedllm_kernels import AttentionBatch, Kernels, Layout
from pagedllm_kernels.causes import cause_of
from pagedllm_kernels.selfcheck.needs import AttentionShape, Logits

# Two sequences with a page each. The first step prefills both; the second decodes one and continues the other.
_LENGTH = 8
_PAGE_SIZE = 16
_STEPS = (((0, 7), (0, 4)), ((7, 8), (4, 8)))

# The root mean square of the difference in logits, as a share of their spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


class Probe:
    def __init__(self, model: Any, paged: PagedModel) -> None:
        """Takes stock's logits. `discover` and `check` raise `UnsupportedError` unless a shadow's are the same."""
        self._model = model
        self.shapes: list[AttentionShape] = []  # of each call of attention, once they are discovered
        self.logits: Logits | None = None
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(paged.vocab_size, (2, _LENGTH), generator=generator, device="cpu").to(paged.device)
        self._rows = [_row(tokens, spans) for spans in _STEPS]
        if paged.paging.rope is not None and paged.paging.rope.threshold < _LENGTH:
            raise refuse(model, f"its RoPE changes at a length under {_LENGTH}")
        # A shadow here too: the model itself may be in train mode, and must stay so.
        with self._trial(), paged.precision():
            positions = torch.arange(_LENGTH, device=paged.device).repeat(2, 1)
            stock = make_shadow(model)
            rope.detach(stock)
            self._expected = stock(input_ids=tokens, position_ids=positions, use_cache=False).logits

    def discover(self, paged: PagedModel) -> PagedModel:
        """`paged`, with its layers filled in."""
        kernels, shapes = paged.kernels, list[AttentionShape]()
        paged = dataclasses.replace(paged, kernels=_noting(kernels, shapes))
        with self._trial():
            row = self._rows[0]
            if is_recurrent(self._model):
                with paged.precision():
                    paged = dataclasses.replace(paged, mixers=mixers.discover(self._model))
                mixers.install(paged.shadow, paged.mixers)
            step = RecordingStep(self._model, row, paged.kernels, _blank(paged), 2, _PAGE_SIZE)
            early = paged.run(step)
            self.shapes, self.logits = shapes.copy(), Logits(early.device, early.dtype, early.shape[-1])
            check_layers(self._model, step.layers, paged.mixers)
            counts_gaps = any(layer.window for layer in step.layers) or bool(paged.mixers) or step.has_slopes
            paged = dataclasses.replace(paged, layers=tuple(step.layers), counts_gaps=counts_gaps)
            self._check_states(paged, early)
            self._refuse_if(self._distance(paged, early, step.past))
            # In half precision, the wrong positions can hide within the tolerance.
            exact = self._precision(paged) == torch.float32
            if not exact and not (paged.extrapolates or paged.mixers or step.has_slopes):
                stretched = dataclasses.replace(row, positions=2 * row.positions)
                if torch.equal(paged.forward(stretched, step.past), early):
                    raise refuse(self._model, "it ignores position_ids")
        return dataclasses.replace(paged, kernels=kernels)

    def check(self, paged: PagedModel) -> None:
        """For a shadow whose layers are known."""
        with self._trial():
            self._refuse_if(self._run(paged))

    def fault(self, paged: PagedModel) -> str:
        """What is wrong with a faster shadow of a model that has passed, if anything."""
        try:
            with torch.no_grad():
                return self._run(paged)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return cause_of(error)

    def _run(self, paged: PagedModel) -> str:
        layers = [dataclasses.replace(layer, table=0, cache_dtype=None) for layer in paged.layers]
        paged = dataclasses.replace(paged, layers=layers)
        past = _blank(paged)
        return self._distance(paged, paged.forward(self._rows[0], past), past)

    def _refuse_if(self, distance: str) -> None:
        if distance:
            raise refuse(
                self._model,
                f"{distance}. It may mix tokens outside attention, ignore position_ids, or have a hook that depends "
                "on the batch's shape",
            )

    @contextmanager
    def _trial(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except (UnsupportedError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise refuse(self._model, f"a trial run failed with {type(error).__name__}: {error}") from error

    def _precision(self, paged: PagedModel) -> torch.dtype:
        return torch.bfloat16 if quantised.rounds_activations(self._model) else paged.layers[0].dtype

    def _check_states(self, paged: PagedModel, early: Tensor) -> None:
        """In half precision, a state that is dropped between chunks can hide within the tolerance."""
        for kind in {spec.kind for mixer in paged.mixers for spec in mixer.states}:
            if torch.equal(paged.forward(self._rows[0], _blank(paged, kind)), early):
                raise refuse(self._model, "its recurrent layers cannot go on from a state with several tokens")

    def _distance(self, paged: PagedModel, early: Tensor, past: Past) -> str:
        """How far the logits are from stock's, if that is too far."""
        order = torch.cat([row.layouts[0].slots for row in self._rows]).argsort()
        actual = torch.cat((early, paged.forward(self._rows[1], past)))[order].view(2, _LENGTH, -1).float()
        expected = self._expected.to(actual)
        dtype = self._precision(paged)
        if dtype == torch.float32 and is_gpu(paged.device) and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtype = torch.float16  # as many digits as TF32
        # Some models mask tokens out with the lowest number that the dtype has.
        compared = expected.abs() < 6e4
        if not compared.any():
            raise refuse(self._model, "its logits are NaN or infinite on stock transformers")
        counts = compared.sum(-1, keepdim=True)
        means = expected.where(compared, 0).sum(-1, keepdim=True) / counts.clamp(min=1)
        errors, spreads = ((other - expected).where(compared, 0).norm(dim=-1).flatten() for other in (actual, means))
        error, spread = errors.norm(), spreads.norm()
        routes = any("expert" in name or "router" in name for name, _ in self._model.named_parameters())
        if routes and dtype != torch.float32 and error.isfinite() and not paged.runs_user_code:
            # Rounding sends a few tokens to other experts. A fault spoils a whole sequence.
            error = errors.topk(len(errors) * 3 // 4, largest=False).values.norm()
        if error <= _TOLERANCE[dtype] * spread:
            return ""
        return f"in a trial run its paged logits were {error / spread:.1%} off stock's"


def _noting(kernels: Kernels, shapes: list[AttentionShape]) -> Kernels:
    """`kernels`, adding each call of attention to `shapes`."""

    def paged_attention(query: Tensor, keys: Tensor, values: Tensor, *arguments: Any, **named: Any) -> Tensor:
        (_, heads, query_dim), (_, kv_heads, page_size, key_dim) = query.shape, keys.shape
        _, _, window, softcap = arguments
        sizes = heads, kv_heads, query_dim, key_dim, values.shape[3], page_size
        shape = AttentionShape(query.device, query.dtype, *sizes, windowed=bool(window), capped=softcap is not None)
        shapes.append(shape._replace(chunked="chunked" in named, sinks="sinks" in named, slopes="slopes" in named))
        # Autocast would round the reference's scores, which may be in the thousands.
        with torch.autocast(query.device.type, enabled=False) if autocast_dtype(query.device) else nullcontext():
            return kernels.paged_attention(query, keys, values, *arguments, **named)

    return SimpleNamespace(**vars(kernels) | {"paged_attention": paged_attention})


def _blank(paged: PagedModel, ones: str = "") -> Past:
    """The states of the kind `ones` hold ones."""
    past = Past([], {each.name: [spec.zeros(2) + (spec.kind == ones) for spec in each.states] for each in paged.mixers})
    for layer in paged.layers:
        source = layer.source
        past.caches.append(layer.new_cache(paged.kernels, 2, _PAGE_SIZE) if source is None else past.caches[source])
    return past


def _row(tokens: Tensor, spans: tuple[tuple[int, int], ...]) -> PackedRow:
    def tensor(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=tokens.device)

    owners = tensor([owner for owner, span in enumerate(spans) for _ in range(*span)])
    positions = tensor([position for span in spans for position in range(*span)])
    counts = [end - start for start, end in spans]
    starts, lengths = tensor([0, counts[0], sum(counts)]), tensor([end for _, end in spans])
    everywhere = torch.arange(sum(counts), device=tokens.device)
    batch = AttentionBatch(starts, lengths, tensor([0, 1]), tensor([[0], [1]]), max(counts))
    layouts, runs = [Layout(owners * _PAGE_SIZE + positions, batch)], [(1, count) for count in counts]
    return PackedRow(tokens[owners, positions], positions.long(), everywhere, layouts, runs=runs, stretch=0 * owners)
