"""The shapes that have a CUDA graph, and the one that a step is padded to."""

import bisect

from pagedllm.paging import Paging
from pagedllm.runner.batch import Shape

# Past the last of these, a step's launches no longer matter. Up to 16 rows cost the same, being one tile.
_DECODES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MIXED = (16, 32, 64, 128, 192, 256, 384, 512)  # steps with drafts or prompts
_LEAST_SHARING = 16
_LEAST_LOGIT_ROWS = 64  # which is what speculation may ask for


class Buckets:
    def __init__(self, paging: Paging, requests: int, step_tokens: int, shares: bool) -> None:
        """For steps of so many `requests` and tokens at most, which may hold `shares` of a prefix."""
        self._requests = _round_up(min(requests, step_tokens), _DECODES) or _DECODES[-1]
        rope = paging.rope
        # Under a dynamic RoPE, each length past the threshold would need a graph of its own.
        stretches = None if rope is None else () if rope.dynamic else (rope.threshold + 1,)
        runs = () if paging.state_tokens else None
        self._blank = Shape(0, 0, 0, 0, 1, False, len(paging.windows), runs, stretches, paging.adapted)
        decodes = [(count, 1) for count in _DECODES if count <= self._requests]
        # A recurrent layer runs once for each length in the step, so only decodes have few enough forms.
        most = 0 if paging.state_tokens else _round_up(step_tokens, _MIXED) or _MIXED[-1]
        sizes = decodes + [(count, count) for count in _MIXED if count <= most]
        shapes = {self._shape(*size, sharing) for size in sizes for sharing in {False, shares}}
        self.shapes = sorted(shapes, key=lambda shape: (shape.tokens, shape.longest, shape.shares), reverse=True)

    def of(self, step: Shape) -> Shape | None:
        """It may be one that is not among `shapes`."""
        tokens = _round_up(step.tokens, _DECODES if step.longest == 1 else _MIXED)
        if tokens is None or step.runs or step.stretches != self._blank.stretches:
            return None
        shape = self._shape(tokens, 1 if step.longest == 1 else tokens, step.shares)
        return shape if step.logit_rows <= shape.logit_rows and step.requests <= shape.requests else None

    def _shape(self, tokens: int, longest: int, shares: bool) -> Shape:
        tokens = max(tokens, _LEAST_SHARING * shares)
        requests = tokens if longest == 1 else min(tokens, self._requests)
        rows = min(tokens, max(requests, _LEAST_LOGIT_ROWS))
        # Steps that fill their bucket share its graph with those that do not, unless no other could be in it.
        padded = tokens > 2 or self._blank.runs is not None
        return self._blank._replace(
            tokens=tokens, requests=requests, logit_rows=rows, draws=rows, longest=longest, shares=shares, padded=padded
        )


def _round_up(count: int, ladder: tuple[int, ...]) -> int | None:
    place = bisect.bisect_left(ladder, count)
    return ladder[place] if place < len(ladder) else None
