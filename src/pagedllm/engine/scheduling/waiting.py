"""The requests that hold no pages. Calls take turns, so that a huge one does not starve the others."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator

from pagedllm.engine.requests.request import Request


class Waiting:
    def __init__(self) -> None:
        self._calls: OrderedDict[int, OrderedDict[Request, None]] = OrderedDict()  # whose turn is next comes first
        self._unserved: OrderedDict[int, None] = OrderedDict()  # those of which nothing has been admitted
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        """In the order of admission. Only as much is looked at as is taken."""
        turns: deque[Iterator[Request]] = deque()
        for queue in self._calls.values():
            turns.append(iter(queue))
            yield next(turns[-1])
        while turns:
            turn = turns.popleft()
            if (request := next(turn, None)) is not None:
                turns.append(turn)
                yield request

    @property
    def newcomer(self) -> int | None:
        """The call that has waited longest for its first admission."""
        return next(iter(self._unserved), None)

    def add(self, request: Request, resumed: bool) -> None:
        """A request that has run before goes first."""
        if request.call not in self._calls:
            self._calls[request.call] = OrderedDict()
            if not resumed:
                self._unserved[request.call] = None
        self._calls[request.call][request] = None
        self._count += 1
        if resumed:
            self._calls[request.call].move_to_end(request, last=False)
            self.promote(request.call)

    def promote(self, call: int) -> None:
        self._calls.move_to_end(call, last=False)

    def admit(self, request: Request) -> None:
        self._unserved.pop(request.call, None)
        self._calls.move_to_end(request.call)
        self.discard(request)

    def discard(self, request: Request) -> None:
        if (queue := self._calls.get(request.call)) and request in queue:
            del queue[request]
            self._count -= 1
            if not queue:
                del self._calls[request.call]
                self._unserved.pop(request.call, None)


def greediest(running: dict[Request, None]) -> Request | None:
    """The first to give way: the newest request of a call that has several, and more than half of all that run."""
    for call, count in Counter(request.call for request in running).most_common(1):
        if count > max(1, len(running) / 2):
            return next(request for request in reversed(running) if request.call == call)
    return None
