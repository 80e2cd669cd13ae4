"""Guessing an answer's next tokens with a smaller model, which has a pool of its own."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import dataclass, replace

from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Source, Wants
from pagedllm.options import Options
from pagedllm.runner.runner import Runner
from pagedllm.step import Decodes, StepPlan


@dataclass
class _Twin:
    request: Request
    agreed: int  # its first so many tokens are the real ones, and the rest a draft
    published: int = 0


class DraftModel:
    """Each request has a twin here, with its seed. So the two draw the same noise, and sampled drafts hold too."""

    def __init__(
        self, runner: Runner, options: Options, capacity: Capacity, rows: int, most_tokens: int, vocab: int
    ) -> None:
        """The other model has `rows` nearly free ones in a step, and `vocab` tokens."""
        self._runner, self._model, self._options, self._capacity = runner, runner.model, options, capacity
        self._rows, self._most_tokens = rows, most_tokens
        self._vocab = min(vocab, runner.model.vocab_size)
        runner.open(capacity.pages, 0, preallocate=False)
        self._start()

    @property
    def kv_bytes(self) -> int:
        return self._runner.kv_bytes

    def would_propose(self, running: Collection[Request]) -> bool:
        return self._spare(running) > 0 and any(request.draft_room for request in running)

    def propose(self, running: Collection[Request]) -> dict[Request, array[int]]:
        for request in [request for request in self._twins if request not in running]:
            self._tables.close(self._twins.pop(request).request)
        spare = self._spare(running)
        twins = {}
        for request in running if spare > 0 else ():
            count = min(spare, request.draft_room)
            if count and (twin := self._catch_up(request, len(request.tokens) + count)) is not None:
                twins[request] = twin
        while going := [twin for twin in twins.values() if not twin.ended]:
            self._step(going)
        drafts = {request: twin.tokens[len(request.tokens) :] for request, twin in twins.items()}
        return {request: draft for request, draft in drafts.items() if draft and max(draft) < self._vocab}

    def free(self) -> None:
        self._runner.free()
        self._start()

    def _start(self) -> None:
        self._tables = PageTables(self._capacity, self._options.enable_prefix_caching)
        self._twins: dict[Request, _Twin] = {}

    def _spare(self, running: Collection[Request]) -> int:
        return min(self._most_tokens, self._rows // max(len(running), 1) - 1)

    def _catch_up(self, request: Request, end: int) -> Request | None:
        """The twin of `request`, with its tokens and room up to `end`; `None` if this model cannot take them."""
        held, tokens = self._twins.get(request), request.tokens
        if end > (self._model.max_positions or end) or max(tokens[held.agreed - 1 if held else 0 :]) >= self._vocab:
            return None
        if held is None:
            # This model guesses from the tokens alone.
            source = Source(request.spec.source.salt, first_pass=request.first_pass)
            twin = Request(tokens[:], replace(request.spec, stop_check=None, source=source, wants=Wants()))
            twin.prompt_length = request.prompt_length
            if not self._tables.open(twin, self._tables.find_prefix(twin)[0]):
                return None
            self._twins[request] = _Twin(twin, len(tokens))
        else:
            twin, same = held.request, held.agreed
            while same < min(len(tokens), len(twin.tokens)) and twin.tokens[same] == tokens[same]:
                same += 1
            twin.tokens[same:] = tokens[same:]
            twin.computed = twin.planned = min(twin.computed, same, len(tokens) - 1)
            # Only now, since a page that holds a draft may have to be written again.
            self._tables.publish(twin, held.published)
            held.agreed, held.published = len(tokens), twin.computed
            self._tables.mark(twin)
        twin.spec, twin.status = replace(twin.spec, max_tokens=end - twin.prompt_length), Status.LIVE
        return twin if self._tables.reserve(twin, end - 1) else None

    def _step(self, twins: list[Request]) -> None:
        share = max(1, self._capacity.step_tokens // len(twins))
        chunks = [twin.plan_chunk(twin.chunk_size(share)) for twin in twins]
        result = self._runner.run(StepPlan(self._tables.take_changes(), Decodes.none(), chunks))()
        for index, (twin, chunk) in enumerate(zip(twins, chunks, strict=True)):
            twin.record(chunk, index, result)
