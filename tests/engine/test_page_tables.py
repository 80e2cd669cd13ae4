"""Any order of submitting, cancelling, forking, truncating, preempting and evicting, against a simple model.

Requests have images, adapters and carried caches, and the pool a host tier and saved states.
"""

import itertools
from array import array
from collections import Counter, deque

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pagedllm.engine.pages.page_tables import HOLE
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Extension
from pagedllm.step import Sampling
from simulation import IMAGE, Simulation, assert_right, next_token, source_of, text_of

LONGEST = 64
# Few stems, so that prompts share prefixes.
PROMPTS = st.builds(lambda stem, length, last: [stem] * length + [last], *(st.integers(0, n) for n in (1, 40, 2)))
SOURCES = st.tuples(*(st.sampled_from([0, 0, 0, *others]) for others in ([1, 2, 3, 4, 5], [1, 2], [0, 0, 5, 16])))
INDEX = st.integers(0, 99)


class Pages(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from([(None,), (5,), (None, 6), (None, 3, 9)]),
        states=st.sampled_from([0, 0, 0, 1, 4, 9]),
        host_rows=st.sampled_from([0, 3, 40]),
        spare=st.sampled_from([0, 3, 20, 1000]),
        seats=st.integers(1, 6),
        budget=st.sampled_from([2, 7, 64]),
        caching=st.sampled_from([True, True, False]),
        depth=st.integers(1, 2),
    )
    def start(self, windows, states, host_rows, spare, seats, budget, caching, depth):
        least = Simulation(budget=budget, windows=windows).capacity.pages_for(LONGEST, IMAGE)
        self.sim = Simulation(least + spare, seats, budget, caching, windows, states, host_rows)
        self.scheduler, self.depth = self.sim.scheduler, depth
        self.calls, self.results = itertools.count(), deque()
        self.requests, self.ended, self.handles = [], Counter(), []

    @rule(
        prompts=st.lists(st.tuples(PROMPTS, SOURCES), min_size=1, max_size=6),
        tokens=st.integers(1, 20),
        plain=st.booleans(),
        past=st.booleans(),
    )
    def submit(self, prompts, tokens, plain, past):
        more = {"call": next(self.calls), "sampling": Sampling(repetition_penalty=1.0 if plain else 2.0)}
        more |= {"stop_tokens": frozenset([7]), "past": past and self.sim.fits_whole(LONGEST)}
        for prompt, kinds in prompts:
            source = source_of(prompt, *kinds[:2], kinds[2] * more["past"])
            self.requests.append(self.sim.add(prompt, tokens, source=source, **more))

    @precondition(lambda self: any(request.generated for request in self.requests))
    @rule(index=INDEX)
    def next_turn(self, index):
        answered = [request for request in self.requests if request.generated]
        last = answered[index % len(answered)]
        more = {"source": last.spec.source, "past": last.spec.wants.past}
        self.requests.append(self.sim.add([*last.tokens[: LONGEST - 4], 1], 3, next(self.calls), **more))

    @rule(prompt=PROMPTS, adapter=st.integers(0, 1))
    def open_handle(self, prompt, adapter):
        source = source_of(prompt, adapter=adapter)
        self.handles.append(self.sim.add(prompt, 0, next(self.calls), extension=Extension(), source=source))

    @precondition(lambda self: self.sim.rows)
    @rule()
    def forget(self):
        self.sim.forget()

    @precondition(lambda self: any(handle.status is Status.PARKED for handle in self.handles))
    @rule(index=INDEX, heirs=st.lists(st.tuples(st.sampled_from([0, 0, 1, 5, 40]), st.integers(1, 3)), max_size=3))
    def fork_and_truncate(self, index, heirs):
        parked = [handle for handle in self.handles if handle.status is Status.PARKED]
        parent = parked[index % len(parked)]
        assert parent.found.logits[-1] == list(text_of(parent))
        self.handles.remove(parent)
        parent.extension.heirs = len(heirs)
        if not heirs:
            self.scheduler.cancel(parent)
        call = next(self.calls)
        for number, (cropped, added) in enumerate(heirs):
            kept = max(1, min(len(parent.tokens) - cropped, LONGEST - added))
            tokens = [*parent.tokens[:kept], *[number] * added]
            self.handles.append(self.sim.add(tokens, 0, call, Extension(parent, kept), source=parent.spec.source))

    @precondition(lambda self: self.requests)
    @rule(index=INDEX)
    def cancel(self, index):
        if (request := self.requests[index % len(self.requests)]).status is Status.LIVE:
            self.scheduler.cancel(request)

    @rule(count=st.integers(1, 12), right=st.none() | st.integers(0, 3))
    def step(self, count=1, right=None):
        for _ in range(count):
            plan = self.scheduler.plan(self._drafts(right)) if self.scheduler.can_plan_ahead else None
            # Otherwise the engine's thread would spin.
            assert plan is not None or self.results or not self.scheduler.has_work
            if plan is not None:
                self.results.append(self.sim.run(plan))
            if self.results and (plan is None or len(self.results) == self.depth):
                self.ended.update(r for r in self.sim.record(self.results.popleft()) if r.ended)

    @invariant()
    def every_page_is_counted_once(self):
        allocator = self.sim.allocator
        holders = (*self.scheduler.running, *self.scheduler.parked)
        held = Counter(page for request in holders for page in request.pages if page != HOLE)
        held.update(page for request in holders for page in self.scheduler.tables.states.pages_of(request))
        assert [allocator.holders(page) for page in range(allocator.total)] == [held[n] for n in range(allocator.total)]
        assert sorted([*held, *allocator.cache.idle, *allocator._blank]) == list(range(allocator.total))
        assert len({request.seat for request in holders}) == len(holders)
        assert not any(request.pages for request in self.scheduler.waiting)
        assert len(allocator.tier or ()) <= self.sim.host_rows

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        for _ in range(2 * LONGEST * (len(self.requests) + len(self.handles))):
            if self.scheduler.has_work:
                self.step()
        assert not self.scheduler.has_work, "a request starves"
        assert not self.scheduler.take_oversized()
        for handle in self.handles:
            assert handle.found.logits[-1] == list(text_of(handle))
            self.scheduler.cancel(handle)
        assert self.sim.allocator.in_use == 0
        for request in self.requests:
            assert self.ended[request] == (request.status is not Status.CANCELLED)
            if self.ended[request]:
                assert_right(request)

    def _drafts(self, right):
        """Three guesses for each request, of which so many are `right`."""
        drafts = {}
        for request in (
            () if right is None or self.results or self.sim.capacity.paging.state_tokens else self.scheduler.running
        ):
            tokens = list(request.tokens)
            for guessed in range(min(3, request.draft_room)):
                tokens.append((next_token(text_of(request, tokens)) + (guessed >= right)) % 50)
            if request.draft_room:
                drafts[request] = array("i", tokens[len(request.tokens) :])
        return drafts


TestPages = Pages.TestCase
TestPages.settings = settings(
    max_examples=150,
    report_multiple_bugs=False,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
