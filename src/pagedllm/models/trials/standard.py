"""Stock's logits in a trial, and how far from them another's may lie.

In half precision, and above all with quantised activations, a real model can turn a change in the last bit into a large
one. So where a trial fails, stock runs again with such changes, and what it then differs by itself is no fault.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The root mean square of the difference in logits, as a share of their spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
_LEAST_RUNS, _MOST_RUNS = 2, 8  # of stock with noise. Some tokens swing only in a few of them.
_MARGIN = 1.5  # since ours is one more sample of that noise
_MOST_NOISE = 0.5  # of the spread. Beyond that, a trial would prove nothing.
_MOST_UNSTABLE = 0.25  # of the tokens, with the user's code

# Each sequence's logits, from embeddings with so much relative noise, drawn from that seed.
RunStock = Callable[[float, int], Sequence[Tensor]]


class Terms(NamedTuple):
    precision: torch.dtype
    decoded: int  # so many last tokens also count by themselves, or a fault in decode would be lost among the others
    routes: bool  # rounding sends a few tokens to other experts, where a fault spoils a whole sequence
    runs_user_code: bool


class Standard:
    def __init__(self, run_stock: RunStock) -> None:
        self._run_stock = run_stock
        self._expected = run_stock(0, 0)
        self._noises: list[Tensor] = []  # each `[sequences, tokens]`
        self._repeats: bool | None = None
        self.instability = 0.0  # how far stock's own logits move, if that is too far for a trial

    @property
    def is_finite(self) -> bool:
        return any(_compared(each).any() for each in self._expected)

    def distance(self, actual: Sequence[Tensor], terms: Terms) -> str:
        """How far the logits are from stock's, if that is too far."""
        errors, spreads = self._compare(actual)
        shown = _too_far(errors, spreads, terms)
        while shown and _too_far(rest := self._beyond_noise(errors, spreads, terms), spreads, terms):
            if not (self._may_be_noise(rest, spreads, terms) and self._measure_noise(terms)):
                return f"in a trial run its paged logits were {shown:.1%} off stock's"
        return ""

    def _compare(self, actual: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        # A sequence at a time, since each step of the sum takes as much memory as the logits.
        errors, spreads = map(torch.stack, zip(*map(_norms, actual, self._expected), strict=True))
        return errors.cpu(), spreads.cpu()

    def _beyond_noise(self, errors: Tensor, spreads: Tensor, terms: Terms) -> Tensor:
        if not self._noises:
            return errors
        noise = torch.stack(self._noises).amax(0)
        if terms.runs_user_code:  # it is the likeliest to be at fault, so it is excused only at a few wild tokens
            unstable = noise > _TOLERANCE[terms.precision] * spreads
            most = (noise / spreads).flatten().nan_to_num().quantile(1 - _MOST_UNSTABLE)
            noise = noise * (unstable & (noise / spreads >= most))
        return (errors.square() - (_MARGIN * noise).square()).clamp(min=0).sqrt()  # independent errors add so

    def _may_be_noise(self, rest: Tensor, spreads: Tensor, terms: Terms) -> bool:
        if terms.precision == torch.float32 or not rest.isfinite().all() or len(self._noises) == _MOST_RUNS:
            return False
        nearly = _best(rest.flatten(), 7 / 8).norm() <= _TOLERANCE[terms.precision] * spreads.norm()
        return len(self._noises) < _LEAST_RUNS or bool(nearly)

    def _measure_noise(self, terms: Terms) -> bool:
        """Returns whether it can excuse anything. Code that is random, or has a state, must not pass for rounding."""
        if self._repeats is None:
            self._repeats = not self._compare(self._run_stock(0, 0))[0].any()
        if not self._repeats or self.instability:
            return False
        noise, spreads = self._compare(self._run_stock(torch.finfo(terms.precision).eps, len(self._noises)))
        if not self._noises and not noise.norm() <= _MOST_NOISE * spreads.norm():
            self.instability = float(noise.norm() / spreads.norm())
            return False
        self._noises.append(noise.nan_to_num(0, 0))
        return True


def _too_far(errors: Tensor, spreads: Tensor, terms: Terms) -> float:
    """The error as a share of the spread, or zero if that is within the tolerance."""
    for first in dict.fromkeys((0, -terms.decoded)):
        own = errors[:, first:].flatten()
        error, spread = own.norm(), spreads[:, first:].norm()
        if terms.routes and terms.precision != torch.float32 and error.isfinite() and not terms.runs_user_code:
            error = _best(own, 3 / 4).norm()
        if not error <= _TOLERANCE[terms.precision] * spread:
            return float(error / spread)
    return 0.0


def _best(errors: Tensor, share: float) -> Tensor:
    return errors.topk(int(len(errors) * share), largest=False).values


def _compared(expected: Tensor) -> Tensor:
    """Some models mask tokens out with the lowest number that the dtype has."""
    return expected.float().abs() < 6e4


def _norms(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: the norm of its logits' errors, and that of their spread."""
    expected = expected.to(actual := actual.float())
    compared = _compared(expected)
    means = expected.where(compared, 0).sum(-1, keepdim=True) / compared.sum(-1, keepdim=True).clamp(min=1)
    errors, spreads = ((other - expected).where(compared, 0).norm(dim=-1) for other in (actual, means))
    return errors, spreads
