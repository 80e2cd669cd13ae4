"""Running a few tokens through a shadow beside stock, to learn its layers and to catch a wrong answer."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.errors import UnsupportedError
from pagedllm.interrupts import Result
from pagedllm.models import quantised
from pagedllm.models.adapters import selection
from pagedllm.models.layers import mixers, rope
from pagedllm.models.layers.attention import PackedRow, Past
from pagedllm.models.modes import without_gradients
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.shadow import make_shadow
from pagedllm.models.trials.recorder import RecordingStep
from pagedllm.models.trials.standard import Standard, Terms
from pagedllm.models.trials.support import check_layers, is_recurrent, refuse
from pagedllm.stacks import with_stack
from pagedllm_kernels import AttentionBatch, Kernels, Layout
from pagedllm_kernels.causes import cause_of
from pagedllm_kernels.selfcheck.needs import AttentionShape, Logits

_PAGE_SIZE, _PAGES = 16, 3  # for each sequence
# The sequences of a trial, and their length. The last two are thorough: when the user's code is new, and at each call.
# Code that goes by a place in the row shows only if the packed row reaches that place.
_BRIEF, FIRST, AGAIN = (2, 8), (8, 48), (4, 40)
_DECODED = 2  # the last tokens of a thorough trial come one at a time

Spans = dict[int, tuple[int, int]]  # by sequence


class TrialError(UnsupportedError):
    """A refusal that came from running the model."""


class Probe:
    @without_gradients
    def __init__(self, model: Any, paged: PagedModel, size: tuple[int, int] = _BRIEF) -> None:
        """Takes stock's logits. `discover` and `check` raise `UnsupportedError` unless a shadow's are the same.

        A thorough one is for code that may go by a step's shape, by the cache or by the caller's context.
        """
        (count, length), thorough = size, size != _BRIEF
        self._model, self._thorough, self._count = model, thorough, count
        self.shapes: list[AttentionShape] = []  # of each call of attention, once they are discovered
        self.logits: Logits | None = None
        threshold = length if paged.paging.rope is None else paged.paging.rope.threshold
        if threshold < _BRIEF[1]:
            raise refuse(model, f"its RoPE changes at a length under {_BRIEF[1]}")
        length = min(length, threshold, paged.max_positions or threshold) if thorough else length
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(paged.vocab_size, (count, length), generator=generator, device="cpu").to(paged.device)
        # Every other sequence of a brief trial has no adapter, which shows that rows get their own.
        roster = paged.roster
        active = roster.numbers.get(selection.of(selection.layers_of(model)), 0) if roster.sites else 0
        numbers = [active * (thorough or not sequence % 2) for sequence in range(count)]
        self._rows = [
            _row(tokens, spans, numbers if roster.sites else None) for spans in _spans(count, length, thorough)
        ]
        with self._trial():
            self._standard = Standard(functools.partial(_run_stock, model, paged, tokens, numbers, _DECODED * thorough))

    @without_gradients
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
            step = RecordingStep(
                self._model, row, paged.kernels, _blank(paged, self._count), self._count * _PAGES, _PAGE_SIZE
            )
            early = paged.run(step)
            self.shapes, self.logits = shapes.copy(), Logits(early.device, early.dtype, early.shape[-1])
            check_layers(self._model, step.layers, paged.mixers)
            counts_gaps = any(layer.window for layer in step.layers) or bool(paged.mixers) or step.has_slopes
            paged = dataclasses.replace(paged, layers=tuple(step.layers), counts_gaps=counts_gaps)
            self._check_states(paged, early)
            self._refuse_if(self._distance(paged, self._logits(paged, early, step.past)))
            # In half precision, the wrong positions can hide within the tolerance.
            exact = self._precision(paged) == torch.float32
            if not exact and not (paged.extrapolates or paged.mixers or step.has_slopes):
                stretched = dataclasses.replace(row, positions=2 * row.positions)
                if torch.equal(paged.forward(stretched, step.past), early):
                    raise refuse(self._model, "it ignores position_ids")
        return dataclasses.replace(paged, kernels=kernels)

    @without_gradients
    def check(self, paged: PagedModel) -> None:
        """For a shadow whose layers are known."""
        with self._trial():
            actual = elsewhere(lambda: self._run(paged), paged) if self._thorough else self._run(paged)
            self._refuse_if(self._distance(paged, actual))

    @without_gradients
    def check_independence(self, paged: PagedModel) -> None:
        """Other tokens in one request must leave every bit of another's logits as it was."""
        # Experts round by how many rows each gets, and bitsandbytes picks its outliers across the batch.
        if self._routes() or quantised.rounds_by_batch(self._model):
            return
        row = self._rows[0]
        first = torch.arange(len(row.tokens), device=row.tokens.device) < row.layouts[0].batch.query_starts[1]

        def logits(changed: Tensor) -> Tensor:
            other = dataclasses.replace(row, tokens=(row.tokens + changed) % paged.vocab_size)
            return paged.forward(other, _blank(paged, self._count)).nan_to_num()

        with self._trial():
            before = logits(0 * first)
            leaks = any(not torch.equal(logits(changed)[~changed], before[~changed]) for changed in (first, ~first))
            # Some kernels add in another order each time.
            if leaks and torch.equal(logits(0 * first), before):
                raise refuse(self._model, "it mixes tokens outside attention, so one request would change another")

    @without_gradients
    def fault(self, paged: PagedModel) -> str:
        """What is wrong with a faster shadow of a model that has passed, if anything."""
        try:
            return self._distance(paged, self._run(paged))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return cause_of(error)

    def _run(self, paged: PagedModel) -> Tensor:
        layers = [dataclasses.replace(layer, table=0, cache_dtype=None) for layer in paged.layers]
        paged = dataclasses.replace(paged, layers=layers)
        past = _blank(paged, self._count)
        return self._logits(paged, paged.forward(self._rows[0], past), past)

    def _refuse_if(self, distance: str) -> None:
        if distance and (instability := self._standard.instability):
            raise refuse(
                self._model,
                f"stock's own logits move by {instability:.0%} with rounding, so no trial can show that ours are the "
                "same. Load it in float32, or with other quantisation",
            )
        if distance:
            raise refuse(
                self._model,
                f"{distance}. It may mix tokens outside attention, ignore position_ids, or have code that goes by the "
                "shape of a step or by the caller's context",
            )

    @contextmanager
    def _trial(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except UnsupportedError as error:
            raise TrialError(*error.args) from error.__cause__
        except Exception as error:
            refusal = refuse(self._model, f"a trial run failed with {type(error).__name__}: {error}")
            raise TrialError(*refusal.args) from error

    def _routes(self) -> bool:
        return any("expert" in name or "router" in name for name, _ in self._model.named_parameters())

    def _precision(self, paged: PagedModel) -> torch.dtype:
        return torch.bfloat16 if quantised.rounds_activations(self._model) else paged.layers[0].dtype

    def _check_states(self, paged: PagedModel, early: Tensor) -> None:
        """In half precision, a state that is dropped between chunks can hide within the tolerance."""
        for kind in {spec.kind for mixer in paged.mixers for spec in mixer.states}:
            if torch.equal(paged.forward(self._rows[0], _blank(paged, self._count, kind)), early):
                raise refuse(self._model, "its recurrent layers cannot go on from a state with several tokens")

    def _logits(self, paged: PagedModel, early: Tensor, past: Past) -> Tensor:
        """After the first step, the others. Returns `[sequences, tokens, vocab]`."""
        order = torch.cat([row.layouts[0].slots for row in self._rows]).argsort()
        later = [paged.forward(row, past) for row in self._rows[1:]]
        return torch.cat((early, *later))[order].unflatten(0, (self._count, -1))

    def _distance(self, paged: PagedModel, actual: Tensor) -> str:
        if not self._standard.is_finite:
            raise refuse(self._model, "its logits are NaN or infinite on stock transformers")
        dtype = self._precision(paged)
        if dtype == torch.float32 and is_gpu(paged.device) and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtype = torch.float16  # as many digits as TF32
        terms = Terms(dtype, _DECODED * self._thorough, self._routes(), paged.runs_user_code)
        return self._standard.distance(actual.unbind(), terms)


def _spans(count: int, length: int, thorough: bool) -> list[Spans]:
    """The tokens of the sequences in each step: prompts together, then a decode beside a prompt."""
    half, last = length // 2, length - 1
    if not thorough:
        return [{0: (0, last), 1: (0, half)}, {0: (last, length), 1: (half, length)}]
    # And then decodes together, and one alone. The last sequence is a step behind the others.
    early, late = last - 1, count - 1
    return [
        dict.fromkeys(range(late), (0, early)) | {late: (0, half)},
        dict.fromkeys(range(late), (early, last)) | {late: (half, early)},
        dict.fromkeys(range(late), (last, length)) | {late: (early, last)},
        {late: (last, length)},
    ]


def _run_stock(
    model: Any, paged: PagedModel, tokens: Tensor, numbers: list[int], decoded: int, noise: float, seed: int
) -> list[Tensor]:
    """Each sequence's logits, with the adapter of its number."""
    generator = torch.Generator().manual_seed(seed)

    def disturb(module: Any, arguments: Any, embeddings: Tensor) -> Tensor:
        signs = torch.randint(-1, 2, embeddings.shape, generator=generator, device="cpu").to(embeddings)
        return embeddings + embeddings * signs * noise

    stock: Any = make_shadow(model)  # the model itself may be in train mode, and must stay so
    logits = {}
    rope.detach(stock)
    if noise:
        stock.get_input_embeddings().register_forward_hook(disturb)
    with paged.precision():
        for number in dict.fromkeys(numbers):
            if paged.roster.sites:
                paged.roster.pin(stock, [number])
            logits[number] = _stock_logits(stock, tokens, decoded)
    return [logits[number][sequence] for sequence, number in enumerate(numbers)]


def _stock_logits(stock: Any, tokens: Tensor, decoded: int) -> Tensor:
    """The last `decoded` tokens get a pass each, with a mask and a cache, as in `generate`."""
    length = tokens.shape[1]
    positions = torch.arange(length, device=tokens.device).repeat(len(tokens), 1)
    logits, more = [], {}
    for start, end in itertools.pairwise([0, *range(length - decoded, length + 1)]):
        if decoded:
            more["attention_mask"] = torch.ones_like(tokens[:, :end])
        output = stock(
            input_ids=tokens[:, start:end], position_ids=positions[:, start:end], use_cache=decoded > 0, **more
        )
        logits.append(output.logits)
        more[CACHE_ARGUMENT] = output.get(CACHE_ARGUMENT)
    return torch.cat(logits, 1)


def elsewhere(work: Callable[[], Result], paged: PagedModel) -> Result:
    """On a new thread. Like the engine's, it has none of the caller's context variables or thread-local state."""
    for device in filter(is_gpu, paged.devices):
        torch.cuda.current_stream(device).synchronize()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with torch.no_grad():
                results.append(work())
        except BaseException as error:
            errors.append(error)

    # An executor takes no work once the main thread has ended, though the caller's thread may go on.
    thread = threading.Thread(target=run, name="pagedllm-trial")
    with_stack(thread.start)
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def _noting(kernels: Kernels, shapes: list[AttentionShape]) -> Kernels:
    """`kernels`, adding each call of attention to `shapes`."""

    def paged_attention(query: Tensor, keys: Tensor, values: Tensor, *arguments: Any, **named: Any) -> Tensor:
        (_, heads, query_dim), (_, kv_heads, page_size, key_dim) = query.shape, keys.shape
        _, _, window, softcap = arguments
        sizes = heads, kv_heads, query_dim, key_dim, values.shape[3], page_size
        shape = AttentionShape(query.device, query.dtype, *sizes, windowed=bool(window), capped=softcap is not None)
        shapes.append(shape._replace(chunked="chunked" in named, sinks="sinks" in named, slopes="slopes" in named))
        return kernels.paged_attention(query, keys, values, *arguments, **named)

    return SimpleNamespace(**vars(kernels) | {"paged_attention": paged_attention})


def _blank(paged: PagedModel, count: int, ones: str = "") -> Past:
    """The states of the kind `ones` hold ones."""
    states = {each.name: [spec.zeros(count) + (spec.kind == ones) for spec in each.states] for each in paged.mixers}
    past = Past([], states)
    for layer in paged.layers:
        source = layer.source
        past.caches.append(
            layer.new_cache(paged.kernels, count * _PAGES, _PAGE_SIZE) if source is None else past.caches[source]
        )
    return past


def row_of_decodes(count: int, device: torch.device) -> PackedRow:
    return _row(torch.ones(count, 2, dtype=torch.long, device=device), dict.fromkeys(range(count), (1, 2)))


def row_of_prompt(length: int, device: torch.device) -> PackedRow:
    return _row(torch.arange(1, length + 1, device=device)[None], {0: (0, length)})


def _row(tokens: Tensor, spans: Spans, numbers: list[int] | None = None) -> PackedRow:
    def tensor(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=tokens.device)

    owners = tensor([owner for owner, span in spans.items() for _ in range(*span)])
    positions = tensor([position for span in spans.values() for position in range(*span)])
    counts = [end - start for start, end in spans.values()]
    starts, lengths = tensor([0, *itertools.accumulate(counts)]), tensor([end for _, end in spans.values()])
    everywhere = torch.arange(sum(counts), device=tokens.device)
    tables = tensor(range(len(tokens) * _PAGES)).view(-1, _PAGES)
    batch = AttentionBatch(starts, lengths, tensor(list(spans)), tables, max(counts))
    layouts, runs = [Layout(owners * _PAGES * _PAGE_SIZE + positions, batch)], [(1, count) for count in counts]
    more: dict[str, Any] = {"stretch": 0 * owners, "adapters": None if numbers is None else tensor(numbers)[owners]}
    return PackedRow(tokens[owners, positions], positions.long(), everywhere, layouts, runs=runs, **more)
