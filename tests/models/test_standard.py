import pytest
import torch

from pagedllm.models.trials.standard import Standard, Terms

LOGITS = torch.randn(2, 8, 500, generator=torch.Generator().manual_seed(0))
HALF = Terms(torch.bfloat16, 0, False, False)
USERS = HALF._replace(runs_user_code=True)


def off(by, seed=99):
    return LOGITS + torch.randn(LOGITS.shape, generator=torch.Generator().manual_seed(seed + 1)) * by


def at(token, share):
    return torch.zeros(8, 1).index_fill(0, torch.tensor(token), share)


@pytest.mark.parametrize(
    ("noise", "error", "terms", "passes"),
    [
        (0.0, 0.14, HALF, True),
        (0.0, 0.16, HALF, False),
        (0.01, 0.16, HALF, False),
        (0.3, 0.3, HALF, True),
        (0.3, 0.6, HALF, False),
        (0.3, 0.3, USERS, False),
        (0.3, 0.3, HALF._replace(precision=torch.float32), False),
        (0.7, 0.7, HALF, False),
        (at(3, 0.9), at(3, 0.9), USERS, True),
        (at(3, 0.9), at(4, 0.9), HALF, False),
        (0.3, torch.nan, HALF, False),
    ],
)
def test_only_what_rounding_does_to_stock_itself_is_excused(noise, error, terms, passes):
    standard = Standard(lambda amount, seed: off(noise, seed) if amount else LOGITS)
    assert (standard.distance(off(error), terms) == "") == passes


def test_a_model_that_differs_from_run_to_run_is_not_excused():
    runs = iter(range(99))
    assert Standard(lambda *_: off(0.2, next(runs))).distance(off(0.2), HALF)
