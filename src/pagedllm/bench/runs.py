"""What running a workload gives, whoever runs it."""

from dataclasses import dataclass, field
from typing import Any

Answers = list[list[int]]


@dataclass(frozen=True)
class Run:
    seconds: float
    answers: Answers
    token_times: list[list[float]] | None = None  # with timed arrivals: each token's, in seconds from the start
    setting: str = ""  # what was chosen to show the engine at its best
    precision: str = ""  # what an engine that may choose its own says that it used
    counts: dict[str, float] = field(default_factory=dict)


class AbsentError(Exception):
    """A peer or a library is not installed."""


class TooSlowError(Exception):
    def __init__(self, limit: float) -> None:
        super().__init__(f"it had not finished after {limit:g} s; --limit gives it longer")


def excuse(error: Exception) -> dict[str, Any]:
    """What is reported in place of a figure."""
    if isinstance(error, AbsentError | TooSlowError):
        return {"status": "absent" if isinstance(error, AbsentError) else "unfinished", "reason": str(error)}
    return {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
