"""What one request may ask for, and what all of them may hold at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pagedllm.checks import require_integer
from pagedllm.server.errors import ApiError

MOST_N = 128
MOST_PROMPTS = 256
MOST_LOGPROBS = 20
MOST_VALUES = 2_000_000  # in a body. Python's JSON parser holds up every thread while it runs.
LONGEST_SETTING = 200_000  # characters, for all prompts. `LLM` checks each one's settings again on the event loop.
# Strings, and their characters in all. The engine's thread goes through them at each token of each answer.
LISTS = {"stop": (64, 1000), "bad_words": (1000, 10_000)}
LONGEST_FORM = 4_000_000  # characters of schemas and grammars, for all answers. Each has a copy of the parser.
MOST_ECHOED = 2_000_000  # in the answers after a prompt's first, which cost the client no time
RANGES = {"temperature": (0, 2), "repetition_penalty": (0.01, 100)}  # the first is OpenAI's
BODY_SECONDS = 60.0
READING_SECONDS = 60.0  # for a client whose connection's buffers are full
_FULL_BODIES = 16


@dataclass
class Share:
    """What a request holds. It counts as one answer until its body has been read."""

    answers: int = 0
    body_bytes: int = 0


class Room:
    """It takes no lock: it belongs to the event loop."""

    def __init__(self, max_queue: int, max_body_bytes: int) -> None:
        require_integer("max_queue", max_queue, 1)
        require_integer("max_body_bytes", max_body_bytes, 1)
        self._most_answers, self._largest_body = max_queue, max_body_bytes
        self._held = Share()

    @contextmanager
    def share(self) -> Iterator[Share]:
        share = Share()
        try:
            self.set_answers(share, 1)
            yield share
        finally:
            self._held.answers -= share.answers
            self._held.body_bytes -= share.body_bytes

    def set_answers(self, share: Share, count: int) -> None:
        most = self._most_answers
        if count > (half := -(-most // 2)):  # or one request could have all others refused
            message = f"n times the number of prompts is {count:,}, but a request may take {half:,}, half of the queue."
            raise ApiError(400, message, "n")
        if self._held.answers + count - share.answers > most:
            raise _full(f"{most:,} answers")
        self._held.answers += count - share.answers
        share.answers = count

    def check_body(self, size: int) -> None:
        if size > self._largest_body:
            raise ApiError(413, f"A request's body may have at most {self._largest_body:,} bytes.")

    def add_bytes(self, share: Share, size: int) -> None:
        self.check_body(share.body_bytes + size)
        if self._held.body_bytes + size > (most := _FULL_BODIES * self._largest_body):
            raise _full(f"{most:,} bytes of requests")
        self._held.body_bytes += size
        share.body_bytes += size


def _full(limit: str) -> ApiError:
    return ApiError(429, f"The server's queue is full: it holds {limit}. Try again shortly.", code="queue_full")
