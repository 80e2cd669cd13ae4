"""What running a workload gives, whoever runs it."""

from dataclasses import dataclass, field

Answers = list[list[int]]


@dataclass(frozen=True)
class Run:
    seconds: float
    answers: Answers
    token_times: list[list[float]] | None = None  # with timed arrivals: each token's, in seconds from the start
    setting: str = ""  # what was chosen to show the engine at its best
    counts: dict[str, float] = field(default_factory=dict)


class AbsentError(Exception):
    """A peer is not installed."""


class TooSlowError(Exception):
    def __init__(self, limit: float) -> None:
        super().__init__(f"it had not finished after {limit:g} s; --limit gives it longer")
