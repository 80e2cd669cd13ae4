"""What an engine has done and how long it took. These outlive an engine, and only its thread writes to them."""

import bisect
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from pagedllm.engine.requests.request import Request

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
_RECENT = 1000
_IN_STATS = (
    *("steps", "peak_running", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"),
    *("draft_tokens", "accepted_tokens", "offloaded_pages", "reloaded_pages"),
)


class Durations:
    """A histogram of all, and the most recent."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.total = 0.0
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` of them took `seconds` together."""
        self._recent.append((seconds, count))
        self.total += seconds
        if count:
            self.counts[bisect.bisect_left(BUCKETS, seconds / count)] += count

    @property
    def recent_mean(self) -> float:
        recent = self._recent.copy()  # in one piece, whatever the engine's thread does
        count = sum(count for _, count in recent)
        return sum(seconds for seconds, _ in recent) / count if count else 0.0


@dataclass(slots=True)
class Counters:
    steps: int = 0
    peak_running: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    offloaded_pages: int = 0
    reloaded_pages: int = 0
    chunks: int = 0  # over steps, it is the mean batch size
    recomputed_tokens: int = 0  # after their pages were taken for want of room
    checking_seconds: float = 0.0  # spent reading the weights, to see whether they were edited
    queueing: Durations = field(default_factory=Durations)
    first_tokens: Durations = field(default_factory=Durations)
    later_tokens: Durations = field(default_factory=Durations)
    work: Durations = field(default_factory=Durations)  # of each step, with the tokens that it drew

    def time_news(self, request: Request) -> None:
        """It has drawn its first token, or its last, or one between."""
        now = time.perf_counter()
        continues = request.first_token_at is not None
        if request.first_token_at is None:
            request.first_token_at = now
            self.first_tokens.add(now - request.created_at)
        if request.extension is not None:
            # Each token of a caller's own loop is a request, which takes this time over from the one before.
            if continues:
                self.later_tokens.add(now - request.first_token_at)
            request.first_token_at = now
        elif request.ended and request.generated > 1:
            self.later_tokens.add(now - request.first_token_at, request.generated - 1)

    def for_stats(self) -> dict[str, Any]:
        token_seconds = self.work.recent_mean
        return {name: getattr(self, name) for name in _IN_STATS} | {
            "tokens_per_second": token_seconds and 1 / token_seconds,
            "queue_time": self.queueing.recent_mean,
            "time_to_first_token": self.first_tokens.recent_mean,
            "time_between_tokens": self.later_tokens.recent_mean,
            "cache_hit_rate": self.cached_tokens / max(self.prompt_tokens, 1),
        }
