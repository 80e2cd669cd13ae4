"""The scheduler, page tables, allocator and host tier together, with a pool that holds texts in place of a model."""

from array import array

from pagedllm.columns import PLAIN, Columns, Span
from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.capacity import UNBOUNDED, Capacity
from pagedllm.engine.pages.host_tier import HostTier
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import AdapterChoice, Source, Spec, Wants
from pagedllm.engine.scheduling.scheduler import Scheduler
from pagedllm.paging import Paging
from pagedllm.step import BLANK, LAST_DRAWN, Chunk, Parcel, SavedState, StepResult, Swap

PAGE = 4
IMAGE = 6  # tokens


def next_token(context):
    return hash(tuple(context)) % 50


def word(token, pixels=(), shift=0, adapter=0):
    """A token, with all else that its keys and values depend on."""
    return (token, pixels, shift, adapter) if pixels or shift or adapter else token


def source_of(prompt, image=0, adapter=0, carried=0):
    """Images 1 and 2 differ in their pixels, and 3 from 1 in its positions. The tokens of 4 and 5 see each other.

    A cache of `carried` tokens is one that does not match them.
    """
    start = len(prompt) // 16 * 7
    places, columns = range(start, end := start + IMAGE), PLAIN
    if image and end < len(prompt) and not carried:
        pixels = 1 if image == 3 else image
        stamps, jumps = dict.fromkeys(places, bytes([pixels])), {start + 2: -1, end: -2} if image in (3, 5) else {}
        spans = [Span(start, end)] if image > 3 else []
        columns = Columns({"pixels": [100 * pixels + n for n in range(IMAGE)]}, start, end, stamps, spans, jumps)
    text = tuple(-2 - token for token in prompt[: min(carried, len(prompt) - 1)])
    parcel = Parcel(0, len(text), {0: text}) if text else None
    return Source(b"", columns, AdapterChoice(bytes(adapter), adapter), parcel)


def text_of(request, tokens=None):
    """What the model should have seen."""
    source, text, shift = request.spec.source, [], 0
    columns = source.columns
    for place, token in enumerate(request.tokens if tokens is None else tokens):
        shift, pixels = shift + columns.jumps.get(place, 0), ()
        if columns.start <= place < columns.end:
            pixels = tuple(columns.inputs["pixels"][place - columns.start :][: IMAGE if columns.spans else 1])
        text.append(word(token, pixels, shift, source.adapter.number))
    carried = () if source.carried is None else source.carried.layers[0]
    return (*carried, *text[len(carried) :])


class Simulation:
    """A slot holds its table and the whole text up to its token, so a read of the wrong one shows."""

    def __init__(self, pages=1000, seats=8, budget=64, caching=True, windows=(None,), states=0, host_rows=0):
        self.capacity = Capacity(pages, PAGE, budget, Paging(windows, state_tokens=states), states or UNBOUNDED)
        self.counters = Counters()
        tables = PageTables(self.capacity, caching, tier=HostTier(host_rows, self.counters) if host_rows else None)
        self.allocator = tables.allocator
        self.scheduler = Scheduler(tables, seats, budget, self.counters)
        self.windows, self.host_rows = windows, host_rows
        self.pool, self.rows = {}, {}  # the slots of each page, and of each row of the host tier
        self.pages, self.drawn, self.states, self.seatings = {}, {}, {}, {}
        self.computed = self.restored = 0

    def add(self, prompt, max_tokens, call=0, extension=None, salt=b"", streams=False, past=False, **more):
        wants = Wants(streams, last_logits=int(extension is not None), past=past)
        request = Request(
            array("i", prompt), Spec(max_tokens, **{"source": Source(salt), "wants": wants} | more), extension
        )
        request.call = call
        self.scheduler.add(request)
        return request

    def fits_whole(self, tokens):
        """Whether a request can keep the pages that its windows have passed."""
        return self.capacity.pages_for(tokens, UNBOUNDED) <= self.capacity.pages

    def forget(self):
        """As the weight guard does. What was cached is spoilt."""
        self.rows.clear()
        for page in self.allocator.cache.idle:
            self.pool.pop(page, None)
        self.allocator.forget()
        for request in self.scheduler.running:
            request.keeps = 0

    def run(self, plan):
        result = StepResult()
        self.apply(plan.changes)
        decodes = [
            Chunk(s, p, [self.drawn[s] if t == LAST_DRAWN else t]) for s, p, t in zip(*plan.decodes, strict=True)
        ]
        work, seated = [*decodes, *plan.chunks], {request.seat: request for request in self.scheduler.running}
        contexts = [self._write(chunk) for chunk in work]
        for index, ((seat, start, *_), context) in enumerate(zip(work, contexts, strict=True), -len(decodes)):
            for table, window in enumerate(self.windows):
                for position in range(max(0, start + 1 - window) if window else 0, len(context)):
                    assert self._slots(seat, table, position)[position % PAGE] == (table, context[: position + 1])
            if self.capacity.paging.state_tokens:
                assert seat < plan.changes.state_slots <= self.capacity.seats
                assert self.states[seat] == context[:start]
                self.states[seat] = context
            self.drawn[seat] = next_token(context)
            if index < 0:
                result.decoded.append(self.drawn[seat])
                continue
            assert all(ours == true for ours, true in zip(context, text_of(seated[seat]), strict=False))
            ends = range(len(context) - plan.chunks[index].draws, len(context))
            result.tokens[index] = [next_token(context[: end + 1]) for end in ends]
            result.logits[index] = list(context)
        for seat, pages in plan.saves:
            assert len(pages) == self.capacity.state_pages
            for part, page in enumerate(pages):
                assert self.allocator.is_private(page)
                assert page < plan.changes.pool_pages
                self.pool[page] = {"state": (part, self.states[seat])}
        return result

    def apply(self, changes):
        for leaving in changes.exports:
            if isinstance(leaving, Swap):
                assert max(leaving.rows) < self.host_rows
                self.rows |= {row: dict(self.pool[page]) for page, row in zip(*leaving, strict=True)}
                continue
            parcel, pages, seat = leaving
            places = range(parcel.start, parcel.end)
            parcel.layers = {t: [self._in(pages, t, n)[n % PAGE] for n in places] for t in range(len(self.windows))}
            parcel.states = self.states[seat] if self.capacity.state_pages else None
        self.pool |= {to: dict(self.pool[source]) for source, to in changes.copies}
        self.seatings |= {seating.seat: seating for seating in changes.seatings}
        self.states |= {seat: () if source == BLANK else self.states[source] for seat, source in changes.states.items()}
        for seat, index, page in zip(*(changes.pages[n::3] for n in range(3)), strict=True):
            assert page < changes.pool_pages <= self.allocator.limit
            self.pages[seat, index] = page
        for arriving in changes.imports:
            self._take_in(arriving)

    def step(self):
        """Returns how many tokens each request computed."""
        plan = self.scheduler.plan({})
        self.record(self.run(plan))
        return [1] * len(plan.decodes.seats) + [len(chunk.tokens) for chunk in plan.chunks]

    def record(self, result):
        news = self.scheduler.record(result)
        if self.scheduler.tables.has_exports:
            self.apply(self.scheduler.tables.take_changes())
        return news

    def finish(self):
        while self.scheduler.has_work:
            self.step()
        assert self.allocator.in_use == 0

    def answer(self, prompt, max_tokens=1, **more):
        request = self.add(prompt, max_tokens, **more)
        self.finish()
        assert_right(request)
        return request

    def _take_in(self, arriving):
        if isinstance(arriving, Swap):
            self.pool |= {page: dict(self.rows[row]) for page, row in zip(*arriving, strict=True)}
        elif isinstance(arriving, SavedState):
            parts = [self.pool[page]["state"] for page in arriving.pages]
            assert parts == [(part, parts[0][1]) for part in range(self.capacity.state_pages)]
            self.states[arriving.seat] = parts[0][1]
            self.restored += 1
        else:
            text = self.states[arriving.seat] = arriving.parcel.layers[0]
            for table in range(len(self.windows)):
                for position in range(len(text)):
                    self._in(arriving.pages, table, position)[position % PAGE] = table, text[: position + 1]

    def _in(self, pages, table, position):
        return self.pool.setdefault(pages[position // PAGE * len(self.windows) + table], {})

    def _page(self, seat, table, position):
        return self.pages[seat, position // PAGE * len(self.windows) + table]

    def _slots(self, seat, table, position):
        return self.pool.setdefault(self._page(seat, table, position), {})

    def _write(self, chunk):
        seat, start, seating = chunk.seat, chunk.start, self.seatings[chunk.seat]
        assert chunk.tokens
        self.computed += len(chunk.tokens)
        context = self._slots(seat, 0, start - 1)[(start - 1) % PAGE][1] if start else ()
        for row, token in enumerate(chunk.tokens):
            position = start + row
            seen = next((span.end - start for span in chunk.spans if span.start <= position < span.end), row + 1)
            shift = seating.shift if chunk.positions is None else chunk.positions[row] - position
            context += (word(token, tuple(chunk.inputs.get("pixels", ())[row:seen]), shift, seating.adapter),)
            for table in range(len(self.windows)):
                assert self.allocator.is_private(self._page(seat, table, position))
                slots = self._slots(seat, table, position)
                slots.pop("state", None)
                slots[position % PAGE] = table, context
        return context


def assert_right(request):
    answer, text = request.tokens[request.prompt_length :], text_of(request)
    assert not request.spec.stop_tokens & set(answer[:-1])
    assert len(answer) == request.spec.max_tokens or answer[-1] in request.spec.stop_tokens
    for position in range(request.prompt_length, len(text)):
        assert request.tokens[position] == next_token(text[:position])
    if request.spec.wants.past:
        past, carried = request.found.past, request.spec.source.carried
        places = range(0 if carried is None else carried.end, len(text) - 1)
        assert past.layers == {table: [(table, text[: n + 1]) for n in places] for table in past.layers} != {}
        assert past.states in (None, text[:-1])
