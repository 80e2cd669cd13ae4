"""Sharing out the slots for adapters that we load, among the requests of one round of admissions."""

from collections.abc import Iterable
from dataclasses import replace

from pagedllm.engine.requests.request import Request


class AdapterTurns:
    def __init__(self, running: Iterable[Request]) -> None:
        self._running = running
        self._in_use: set[int] | None = None
        self._stuck: int | None = None  # the first call that has found no slot

    def take(self, request: Request) -> bool:
        """Give it its adapter's number. Returns whether it has one."""
        source = request.spec.source
        if source.adapter.take is None:
            return True
        # Other calls could keep every slot busy for ever. Its own has an end, and fills the batch meanwhile.
        if self._stuck not in (None, request.call):
            return False
        if self._in_use is None:
            self._in_use = {each.spec.source.adapter.number for each in self._running}
        if (number := source.adapter.take(self._in_use)) is None:
            self._stuck = request.call
            return False
        self._in_use.add(number)
        request.spec = replace(request.spec, source=replace(source, adapter=source.adapter._replace(number=number)))
        return True
