"""Checking that an idle engine has lost no page and no seat."""

import contextlib
from unittest import mock

from pagedllm.engine.engine import Engine


def faults_of(scheduler):
    tables = scheduler.tables
    allocator, cache = tables.allocator, tables.allocator.cache
    rows = [] if (tier := allocator.tier) is None else [*tier._rows.values(), *tier._reading.values()]
    rules = {
        "no page is held": not any(allocator._holders),
        "each page is blank or cached, once": sorted([*allocator._blank, *cache.idle]) == list(range(allocator.total)),
        "the pages with keys are the cached ones": cache._keys.keys() == cache.idle.keys(),
        "each key leads to its page": {key: page for page, key in cache._keys.items()} == cache._pages,
        "each seat is free, once": sorted(tables._free_seats) == list(range(tables._seats)),
        "no state is held or awaited": not (tables.states._held or tables.states._count or tables._junctions._leaders),
        "each row of the host tier has one key": sorted(rows) == list(range(len(rows))),
        "no step is outstanding": not (scheduler._outstanding or scheduler._ending),
    }
    return [rule for rule, holds in rules.items() if not holds]


@contextlib.contextmanager
def auditing():
    """Yields the rules that were broken."""
    take_mail, faults = Engine._take_mail, []

    def audited(engine):
        if not (busy := take_mail(engine)):
            faults.extend(faults_of(engine._stepper.scheduler))
        return busy

    with mock.patch.object(Engine, "_take_mail", audited):
        yield faults
