from array import array

import numpy as np
import pytest
import torch
import transformers

import tiny
from pagedllm.runner import sampler
from pagedllm.runner.logprobs import start_logprobs
from pagedllm.step import NO_TOKEN, Marks, Sampling, Seating
from pagedllm_kernels import for_device

DRAWS = 6000


def draws(sampling, count=DRAWS, by="seed"):
    """Each row's settings, seed and number."""
    return [(sampling, *((index, 0) if by == "seed" else (7, index))) for index in range(count)]


def sample(logits, rows, marks=None):
    settings = np.array([sampler.settings_of(Seating(0, s, seed, 1)) for s, seed, _ in rows], sampler.SETTINGS)
    records = sampler.draws_of(settings, np.array([row[2] for row in rows]), [])
    tables = sampler.SamplerTables(logits.shape[1], logits.device)
    if marks is not None:
        tables.mark({0: marks})
    given = torch.from_numpy(records.view(np.int32).reshape(len(rows), -1)).to(logits.device)
    return for_device(logits.device).sample(logits, given, tables.marks, tables.allowed).long()


def assert_follows(tokens, probabilities):
    counts = torch.bincount(tokens.cpu(), minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any()
    # Pool the rare tokens, in order of probability, into cells that each expect 50 draws or more.
    order = probabilities.argsort(descending=True)
    cells = (
        ((probabilities[order].cumsum(0) - probabilities[order]) * len(tokens) / 100)
        .long()
        .unique(return_inverse=True)[1]
    )
    seen, expected = (torch.bincount(cells, values[order].double()) for values in (counts, probabilities * len(tokens)))
    seen, expected = seen[expected > 5], expected[expected > 5]
    freedom = max(len(expected) - 1, 1)
    assert ((seen - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.0, "top_k": 7},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 5.0, "top_p": 0.9},  # a nucleus wider than the first candidates
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.5, "min_p": 0.2},
        {"temperature": 1.3, "min_p": 0.2, "top_k": 40, "top_p": 0.5},
        {"temperature": 1.0, "typical_p": 0.3},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "typical_p": 0.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_stocks_warpers_give(settings, device):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    scores = logits
    for name, value in settings.items():
        scores = WARPERS[name](value)(None, scores)
    sampling = Sampling(**settings, min_p_first=list(settings)[1:2] == ["min_p"])
    for by in ("seed", "position"):
        assert_follows(sample(logits.to(device).expand(DRAWS, -1), draws(sampling, by=by)), scores.softmax(-1)[0])


def test_the_statistical_check_can_fail():
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError):
        assert_follows(sample(logits.expand(DRAWS, -1), draws(Sampling(temperature=1.15))), logits.softmax(-1)[0])


def test_a_rows_token_does_not_depend_on_its_neighbours():
    logits = torch.randn(60, 3000, generator=torch.Generator().manual_seed(0))
    kinds = [Sampling(), Sampling(1.0), Sampling(1.0, top_k=900), Sampling(2.0, top_p=0.9), Sampling(1.0, min_p=0.3)]
    batch = [(kinds[row % 5], row, 3) for row in range(60)]
    assert sample(logits, batch).tolist() == [sample(logits[row, None], [batch[row]]).item() for row in range(60)]


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [({"repetition_penalty": 2.0}, 3), ({"presence_penalty": 0.6}, 1), ({"frequency_penalty": 0.3}, 2)],
)
def test_penalties(penalty, expected):
    # Token 0 is twice in the answer, 1 is once in the prompt, 2 is once in the answer, and 3 is new.
    logits = torch.tensor([[4.0, 3.5, 3.9, 3.0]])
    marks = Marks(array("i", [1]), array("i", [0, 2, 0]), frozenset())
    assert sample(logits, [(Sampling(**penalty), 0, 3)], marks).item() == expected
    assert logits[0, 0] == 4


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, top_k=5, top_p=0.5)])
def test_nan_gives_no_token_in_its_row_alone(sampling):
    logits = torch.zeros(2, 300)
    logits[0, 4], logits[1, 9] = torch.nan, 50
    assert sample(logits, draws(sampling, 2)).tolist() == [NO_TOKEN, 9]


def test_a_vanishing_temperature_is_greedy():
    logits = torch.randn(20, 300)
    assert torch.equal(sample(logits, draws(Sampling(1e-300), 20)), logits.argmax(-1))


def test_logprobs_of_more_rows_than_are_taken_at_once():
    logits = torch.randn(50, 2**16, generator=torch.Generator().manual_seed(0))
    order, expected = logits.argsort(descending=True), logits.double().log_softmax(-1)
    found = start_logprobs(logits, order[:, 7].int(), [2] * 50)()
    for entry, tokens, own in zip(found, order.tolist(), expected, strict=True):
        assert entry == {tokens[n]: (pytest.approx(own[tokens[n]].item(), abs=1e-4), n + 1) for n in (0, 1, 7)}
