"""How far a request has come. Only the engine's thread writes to these."""

from __future__ import annotations

import enum
from array import array
from dataclasses import dataclass, field

from pagedllm.engine.pages.capacity import UNBOUNDED

_NO_PAGES = array("i")  # a request gets an array of its own with its seat


class Status(enum.Enum):
    LIVE = enum.auto()  # waiting or running
    STOPPED = enum.auto()  # by a stop token, a stop string or its grammar
    COMPLETE = enum.auto()  # it has all the tokens that it may have
    PARKED = enum.auto()  # complete, and holding its pages for the requests that go on from it
    CANCELLED = enum.auto()
    FAILED = enum.auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """The scheduler's record. `Request` extends it, since a step's loops would pay for one more lookup."""

    # The two are equal unless a step of this request is in flight. `planned` passes the tokens that are known
    # only by a draft, or by a token that is still on the device.
    computed: int = 0
    planned: int = 0
    seat: int = -1
    pages: array[int] = field(default_factory=lambda: _NO_PAGES)
    page_keys: list[bytes] = field(default_factory=list)
    keeps: int = UNBOUNDED  # only the pages of so many first tokens may be cached. See `weight_guard.py`.
    first_pass: int = 0  # as in `Source`, until it starts again
    restart_at: int = UNBOUNDED  # before it computes this position, it starts again
    saves_at: tuple[int, ...] = ()  # its recurrent state is saved after so many tokens, in rising order
    awaited_pages: int = UNBOUNDED  # those that were left in the host tier when it last tried to start
    # While `planned` and `computed` are below these, a step is planned and recorded with no further checks.
    coasts_until: int = 0
    quiet_until: int = 0

    call: int = 0  # the same for requests that were submitted together
    created_at: float = 0.0
    first_token_at: float | None = None
    cached_tokens: int | None = None  # None until it is first admitted
    was_evicted: bool = False  # since it last ran, for want of pages

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed
