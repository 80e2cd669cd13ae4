"""How a model keeps its past, as far as scheduling has to know. All of it is plain data."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LengthRope:
    """RoPE whose frequencies change once a sequence is longer than `threshold`.

    In stock, a token keeps the frequencies of the pass that computed it: a prompt's tokens have those for the
    prompt's length, and each later token those for its own position.
    """

    threshold: int
    dynamic: bool  # each length past the threshold has its own; otherwise all have the same
    restarts: bool  # the model computes a sequence again when it passes the threshold

    def stretch(self, length: Any) -> Any:
        """Zero up to the threshold, and then the least length with the same frequencies. It takes arrays too."""
        return (length > self.threshold) * (length if self.dynamic else self.threshold + 1)


@dataclass(frozen=True)
class Paging:
    # A request has a page table for each of these, all drawing on one pool. A table with a window needs only the
    # pages of so many last tokens. Those with none come first.
    windows: tuple[int | None, ...] = (None,)
    # Where layers are recurrent, a request also has a state, which weighs as much as so many tokens of one table.
    state_tokens: int = 0
    rope: LengthRope | None = None
    adapted: bool = False  # each token has the number of an adapter
