"""Running a plan on a model that is on one device."""

import contextlib
import functools
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.errors import LimitError
from pagedllm.interrupts import Result
from pagedllm.models.layers.attention import Extras
from pagedllm.models.modes import in_inference_mode
from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.runner import memory, parcels, passes
from pagedllm.runner.batch import Packed, Shape, draws_in, pack, unpack
from pagedllm.runner.buckets import Buckets
from pagedllm.runner.graphs import Compare, Graphs
from pagedllm.runner.host_pages import HostPages, rows_in
from pagedllm.runner.pool import Pool, is_out_of_memory, page_bytes, release_cached_memory
from pagedllm.runner.results import start_result
from pagedllm.runner.sampler import SamplerTables
from pagedllm.runner.seats import Seats
from pagedllm.runner.sharing import GroupFinder
from pagedllm.runner.transfer import to_device
from pagedllm.step import (
    MOST_SCORED_TOKENS,
    Changes,
    Chunk,
    Decodes,
    Sampling,
    Scoring,
    Seating,
    StepPlan,
    StepResult,
    Swap,
    Transfer,
)
from pagedllm_kernels.draws import PLACES
from pagedllm_kernels.openmp import make_way

Pending = Callable[[], StepResult]  # waits for a step's result

# Graphs hold the addresses of the page tables and of recurrent states, so on a GPU those start ample.
_AMPLE_SEATS, _AMPLE_TOKENS, _AMPLE_STATES = 256, 2**18, 16


def steps_ahead(model: ModelFacts) -> int:
    """How many steps may be in flight: one for each stage, or one more than a GPU is working on."""
    return model.stages if model.stages > 1 or not is_gpu(model.device) else 2


class Runner:
    """Before its first plan, call `page_limit` or `footprint`, and then `open`."""

    def __init__(self, model: PagedModel, options: Options, compare: Compare | None = None) -> None:
        """With `compare`, other ranks hold the rest of the model."""
        self.model, self._options, self._compare = model, options, compare
        self._gpus = [device for device in model.devices if is_gpu(device)]
        self._step_tokens = options.step_tokens(bool(self._gpus))
        self._longest = min(options.max_model_len or model.max_positions or _AMPLE_TOKENS, _AMPLE_TOKENS)
        self._footprint: memory.Footprint | None = None
        self._most_slots = 0
        self.depth = steps_ahead(model)
        self.pool = Pool(model, options.block_size)
        self._host_pages = HostPages(0, 0, pinned=False)
        # Only a GPU's attention has to give up shared prefixes to be invariant.
        shares = not (model.invariant and self._gpus) and not model.paging.windows[0]
        self._finder = GroupFinder(options.block_size) if shares else None
        ample = max(_AMPLE_SEATS, options.max_num_seqs), -(-self._longest // options.block_size)
        room = ample if self._gpus else (1, 1)
        self._seats = self._on_callers_thread(lambda: Seats(model.device, model.placement.parts, room))
        self._tables = self._on_callers_thread(lambda: SamplerTables(model.vocab_size, model.device))
        # Of the parts, since a cycle would keep the pool alive after the model is deleted.
        self._sample = functools.partial(_sample, model, self._tables, self._seats, self.depth > model.stages)
        self._work = functools.partial(
            _work, model, self.pool, self._seats, None if "sample" in model.kernels.WAITING else self._sample
        )
        buckets = Buckets(model.paging, options.max_num_seqs, self._step_tokens, self._finder is not None)
        warned = any(choice.failed for choice in model.choices)
        self._graphs = Graphs(model.device, self._work, buckets, compare, warned)
        # A graph would replay a hook's first effect for ever, and belongs to one device.
        eager = options.enforce_eager or model.runs_user_code or bool(model.kernels.WAITING - {"sample"})
        if len(self._gpus) != 1 or (eager if compare is None else any(compare(eager))):
            self._graphs.forgo()

    @property
    def kv_bytes(self) -> int:
        return self.pool.bytes

    def page_limit(self, draft: memory.Footprint | None, owned: bool) -> tuple[int, str]:
        return memory.page_limit([self.footprint(), *filter(None, [draft])], self._options, owned)

    def footprint(self) -> memory.Footprint:
        """Measured the first time, by recording the graphs and running the largest step."""
        if self._footprint is None:
            footprint = memory.Footprint(self.model)
            if self._gpus and self._options.kv_cache_memory_bytes is None:
                footprint.graphs = self._on_callers_thread(lambda: memory.growth(self._gpus, self._record_and_tidy))
                footprint.step = self._on_callers_thread(self._measure_step)
                # The marks grow only when a request needs them, but must then find room.
                footprint.step[self.model.device] += self._options.max_num_seqs * 4 * self.model.vocab_size
            self._footprint = footprint
        return self._footprint

    def open(self, pages: int, slots: int, preallocate: bool) -> None:
        """The pool may have so many `pages`, and so many recurrent states."""
        self.pool.limit = pages
        if self._gpus:
            self._most_slots = slots if self.model.mixers else 0
            first = self._most_slots if preallocate else min(self._most_slots, _AMPLE_STATES)
            self._on_callers_thread(lambda: self._grow(Changes(pages if preallocate else 1), first))
            self._on_callers_thread(self._graphs.record)

    def open_host_tier(self) -> tuple[int, int]:
        """Each rank keeps its own part of a page, and the limit is for all of them together."""
        of_ranks, budget = self._compare or (lambda own: [own]), self._options.cpu_offload_kv_bytes
        whole = sum(of_ranks(own := page_bytes(self.model, self._options.block_size)))
        self._host_pages = HostPages(rows := rows_in(budget, whole), own, is_gpu(self.model.device))
        if not all(of_ranks(self._on_callers_thread(self._host_pages.allocate))):
            self._host_pages.free()
            raise LimitError(f"The host cannot spare the {budget:,} bytes of cpu_offload_kv_bytes. Lower it.")
        return rows, whole

    def fence(self) -> Callable[[], None]:
        """Call this on a caller's thread, and its result on the engine's: steps then follow the caller's work."""
        if self.model.device.type == "cpu":
            make_way()
        events = [torch.cuda.current_stream(device).record_event() for device in self._gpus]

        def wait() -> None:
            for device, event in zip(self._gpus, events, strict=True):
                torch.cuda.default_stream(device).wait_event(event)

        return wait

    def run(self, plan: StepPlan) -> Pending:
        """Start a step. On a GPU this does not wait for it, nor for the one before."""
        with self._on_device():
            self._apply(plan.changes)
            plain, others = passes.by_kind(plan.chunks)
            readers = [self._start(plan.decodes, plain, None, replay=True)] if plain or plan.decodes.seats else []
            hidden: dict[int, tuple[Any, ...]] = {}
            for chunks in others:
                extras = passes.extras_of(list(chunks.values()), self.model.device)
                readers.append(self._start(Decodes.none(), chunks, extras, replay=False))
                hidden |= passes.hidden_states(chunks, extras)
            for saved in plan.saves:
                self.pool.save_state(saved)

        def finish() -> StepResult:
            result = StepResult(hidden=hidden)
            with self._on_device():
                for read in readers:
                    read(result)
            return result

        return finish

    def free(self) -> None:
        """It can still run plans, which grow the pool and record the graphs again."""
        self.pool.free()
        self._host_pages.free()
        self._most_slots = 0
        self._graphs.drop()
        self._on_callers_thread(self._tables.empty)

    def _on_device(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch.inference_mode())
        if self._gpus:
            stack.enter_context(torch.cuda.device(self.model.device))
        return stack

    def _on_callers_thread(self, work: Callable[[], Result]) -> Result:
        """The caller may have streams of its own, and all our work belongs on the engine's."""
        with contextlib.ExitStack() as stack:
            if self._gpus:
                self.fence()()
                stack.enter_context(torch.cuda.device(self.model.device))
            for device in reversed(self._gpus):
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
            return in_inference_mode(work)

    def _record_and_tidy(self) -> None:
        self._grow(Changes(1), 1 if self.model.mixers else 0)
        self._graphs.record()
        release_cached_memory()

    def _measure_step(self) -> Counter[torch.device]:
        try:
            return memory.growth(self._gpus, self._run_largest_step)
        except RuntimeError as error:
            if self._compare is not None or not is_out_of_memory(error):  # other ranks would be left in a collective
                raise
            return Counter({device: torch.cuda.mem_get_info(device)[1] for device in self._gpus})

    def _run_largest_step(self) -> None:
        """As many requests as there may be, the longest prompts, and all the logprobs. They all write to one page."""
        shorts = min(self._options.max_num_seqs, self._step_tokens) - 1
        longest = min(self._longest, self.model.max_positions or self._longest)  # a table of positions ends there
        whole, rest = divmod(self._step_tokens - shorts, longest)
        lengths = [*[longest] * whole, *filter(None, [rest]), *[1] * shorts]
        chunks = {n: Chunk(0, 0, array("i", [0]) * length, draws=1) for n, length in enumerate(lengths)}
        chunks[0] = chunks[0]._replace(scoring=Scoring(chunks[0].tokens[:MOST_SCORED_TOKENS], 0))
        self._apply(Changes(1, seatings=[Seating(0, Sampling(logprobs=0), 0, 1, first_pass=lengths[0])]))
        self._start(Decodes.none(), chunks, None, replay=False)(StepResult())

    def _grow(self, changes: Changes, slots: int) -> None:
        if slots > self.pool.slots:
            self._graphs.drop()
        self.pool.apply(changes, slots)

    def _apply(self, changes: Changes) -> None:
        had_graphs, pool = self._graphs.recorded, (self.model, self.pool.past, self._options.block_size)
        for leaving in changes.exports:
            if isinstance(leaving, Swap):
                self._host_pages.store(self.pool, leaving)
            else:
                parcels.export(*pool, leaving)
        # States grow in one go, since that costs the graphs.
        slots = changes.state_slots
        self._grow(changes, max(slots, self._most_slots) if slots > self.pool.slots else 0)
        for arriving in changes.imports:
            if isinstance(arriving, Swap):
                self._host_pages.load(self.pool, arriving)
            elif isinstance(arriving, Transfer):
                parcels.take_in(*pool, arriving)
            else:
                self.pool.restore_state(arriving)
        self._seats.apply(changes, self._graphs.drop)
        if changes.marks and self.model.has_head:
            self._tables.mark(changes.marks)
        if changes.seatings and self._finder is not None:
            self._finder.forget()
        if changes.seatings or had_graphs > self._graphs.recorded:
            self._graphs.record()

    def _start(
        self, decodes: Decodes, chunks: dict[int, Chunk], extras: Extras | None, replay: bool
    ) -> Callable[[StepResult], None]:
        model, listed = self.model, list(chunks.values())
        packed = pack(decodes, listed, self._seats, self._options.block_size, model.paging, self._finder)
        self._tables.allow(listed)
        outputs = self._graphs.run(packed) if replay else None
        if outputs is None:
            outputs = self._work(self._buffer(packed), packed.shape, extras)
        if not model.has_head:
            return lambda result: None
        logits, *drawn = outputs
        tokens = drawn[0] if drawn else self._sample(logits, draws_in(self._buffer(packed), packed.shape))
        return start_result(decodes, chunks, logits, tokens[: packed.shape.draws], packed.settings)

    def _buffer(self, packed: Packed) -> Tensor:
        return to_device(packed.buffer(packed.shape), self.model.device)


def _work(
    model: PagedModel,
    pool: Pool,
    seats: Seats,
    sample: Callable[[Tensor, Tensor], Tensor] | None,
    buffer: Tensor,
    shape: Shape,
    extras: Extras | None = None,
) -> list[Tensor]:
    """The logits, if this stage has any, and the tokens, if it is given a way to `sample`."""
    row, draws = unpack(buffer, shape, seats, extras)
    logits = model.forward(row, pool.past)
    if not model.has_head:
        return []
    return [logits] if sample is None else [logits, sample(logits, draws)]


def _sample(
    model: PagedModel, tables: SamplerTables, seats: Seats, overlaps: bool, logits: Tensor, draws: Tensor
) -> Tensor:
    if not len(draws):
        return draws.new_empty(0)
    tokens = model.kernels.sample(logits[: len(draws)], draws, tables.marks, tables.allowed)
    if overlaps:
        seats.last_drawn[draws[:, PLACES["seat"]].long()] = tokens
    return tokens
