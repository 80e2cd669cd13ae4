"""The scheduler, page tables and allocator together, with a pool that holds token ids in place of a model."""

from array import array

from pagedllm.engine.capacity import UNBOUNDED, Capacity
from pagedllm.engine.counters import Counters
from pagedllm.engine.page_tables import PageTables
from pagedllm.engine.request import Request
from pagedllm.engine.scheduler import Scheduler
from pagedllm.engine.spec import Source, Spec, Wants
from pagedllm.paging import Paging
from pagedllm.step import BLANK, LAST_DRAWN, StepResult

PAGE = 4


def next_token(context):
    return hash(tuple(context)) % 50


class Simulation:
    """A slot holds its table and the whole text up to its token, so a read of the wrong one shows."""

    def __init__(self, pages=1000, seats=8, budget=64, caching=True, windows=(None,), states=0):
        self.capacity = Capacity(pages, PAGE, budget, Paging(windows, state_tokens=states), states or UNBOUNDED)
        tables = PageTables(self.capacity, caching)
        self.allocator = tables.allocator
        self.counters = Counters()
        self.scheduler = Scheduler(tables, seats, budget, self.counters)
        self.windows = windows
        self.slots, self.pages, self.drawn, self.states = {}, {}, {}, {}
        self.computed = 0

    def add(self, prompt, max_tokens, call=0, extension=None, salt=b"", streams=False, **more):
        more = {"source": Source(salt), "wants": Wants(streams, last_logits=int(extension is not None))} | more
        request = Request(array("i", prompt), Spec(max_tokens, **more), extension)
        request.call = call
        self.scheduler.add(request)
        return request

    def run(self, plan):
        changes, result = plan.changes, StepResult()
        self.slots |= {(to, n): self.slots.get((source, n)) for source, to in changes.copies for n in range(PAGE)}
        self.states |= {seat: () if source == BLANK else self.states[source] for seat, source in changes.states.items()}
        for seat, index, page in zip(*(changes.pages[n::3] for n in range(3)), strict=True):
            assert page < changes.pool_pages <= self.allocator.limit
            self.pages[seat, index] = page
        decodes = [(s, p, [self.drawn[s] if t == LAST_DRAWN else t]) for s, p, t in zip(*plan.decodes, strict=True)]
        work = [*decodes, *(chunk[:3] for chunk in plan.chunks)]
        contexts = [self._write(*each) for each in work]
        for index, ((seat, start, _), context) in enumerate(zip(work, contexts, strict=True), -len(decodes)):
            for table, window in enumerate(self.windows):
                for position in range(max(0, start + 1 - window) if window else 0, len(context)):
                    assert self.slots[self._slot(seat, table, position)] == (table, context[: position + 1])
            if self.capacity.paging.state_tokens:
                assert seat < changes.state_slots <= self.capacity.seats
                assert self.states[seat] == context[:start]
                self.states[seat] = context
            self.drawn[seat] = next_token(context)
            if index < 0:
                result.decoded.append(self.drawn[seat])
            else:
                ends = range(len(context) - plan.chunks[index].draws, len(context))
                result.tokens[index] = [next_token(context[: end + 1]) for end in ends]
                result.logits[index] = list(context)
        return result

    def step(self):
        """Returns how many tokens each request computed."""
        plan = self.scheduler.plan({})
        self.scheduler.record(self.run(plan))
        return [1] * len(plan.decodes.seats) + [len(chunk.tokens) for chunk in plan.chunks]

    def finish(self):
        while self.scheduler.has_work:
            self.step()
        assert self.allocator.in_use == 0

    def _slot(self, seat, table, position):
        return self.pages[seat, position // PAGE * len(self.windows) + table], position % PAGE

    def _write(self, seat, start, tokens):
        self.computed += len(tokens)
        context = self.slots[self._slot(seat, 0, start - 1)][1] if start else ()
        for position, token in enumerate(tokens, start):
            context += (token,)
            for table in range(len(self.windows)):
                slot = self._slot(seat, table, position)
                assert self.allocator.is_private(slot[0])
                self.slots[slot] = table, context
        return context


def assert_right(request):
    answer = request.tokens[request.prompt_length :]
    assert not request.spec.stop_tokens & set(answer[:-1])
    assert len(answer) == request.spec.max_tokens or answer[-1] in request.spec.stop_tokens
    for position in range(request.prompt_length, len(request.tokens)):
        assert request.tokens[position] == next_token(request.tokens[:position])
