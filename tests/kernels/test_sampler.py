"""The samplers against the reference. `tests/runner/test_sampler.py` holds their distribution to stock's."""

import random

import numpy as np
import pytest
import torch

from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm_kernels import reference
from pagedllm_kernels.addresses import cell_of, take_over
from pagedllm_kernels.draws import BIAS_SHIFT, BIASES, DRAW, IN_PROMPT, NO_TOKEN, STOPS, streams

VOCAB = 17_001  # over four tiles, so that a lane cannot keep all its scores


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return load_implementation(request.param)


def as_draws(rows):
    draws = np.zeros(len(rows), DRAW)
    draws["stream"] = streams(np.arange(len(rows)), np.arange(len(rows)))
    for draw, row in zip(draws, rows, strict=True):
        for name, value in ({"top_p": 1, "log_min_p": -np.inf, "allowed": -1, "repetition": 1} | row).items():
            draw[name] = value
    return torch.from_numpy(draws.view(np.int32).reshape(len(rows), -1))


def random_logits(rows, spread=2):
    return spread * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def assert_as_reference(implementation, logits, rows, marks=None, allowed=None):
    kernels, device = implementation
    marks = torch.zeros(1, VOCAB + BIASES, dtype=torch.int32) if marks is None else marks
    given = logits, as_draws(rows), marks, torch.zeros(1, 1, dtype=torch.uint8) if allowed is None else allowed
    moved = [tensor.to(device, copy=True) for tensor in given]

    tokens = kernels.sample(*moved).tolist()

    assert tokens == reference.sample(*given).tolist()
    assert torch.equal(moved[2].cpu(), marks)
    return tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_cutoff_gives_the_references_tokens(implementation, dtype):
    kinds = [
        {"temperature": 0},
        {},
        {"top_k": 5},
        {"top_p": 0.3},
        {"log_min_p": -2},
        {"top_k": 40, "top_p": 0.5, "log_min_p": -1.5},
        {"top_k": 40, "top_p": 0.5, "log_min_p": -1.5, "min_p_first": 1},
        {"temperature": 1e-30},
    ]
    rows = [{"temperature": 1.3} | kind for kind in kinds * 2]
    assert len(set(assert_as_reference(implementation, random_logits(len(rows)).to(dtype), rows))) > 12


@pytest.mark.parametrize("kind", [{"top_k": 4}, {"top_p": 0.7}], ids=str)
def test_a_cutoff_beyond_what_the_lanes_keep(implementation, kind):
    # The best five share a lane, and the cutoff leaves four.
    logits = torch.full((4, VOCAB), -30.0)
    logits[:, 7::4096] = torch.tensor([0.0, 0.01, 0.02, 0.03, 0.04])
    logits[:, 8:100] = -9 if "top_p" in kind else -0.01
    assert set(assert_as_reference(implementation, logits, [{"temperature": 1} | kind] * 4)) < {
        *range(4103, VOCAB, 4096)
    }


def test_marks_drafts_and_allowed_bits(implementation):
    logits = random_logits(1).expand(6, -1)
    best = logits[0].topk(6).indices.tolist()
    marks = torch.zeros(3, VOCAB + BIASES, dtype=torch.int32)
    marks[0, best[:3]] = torch.tensor([IN_PROMPT, 2, STOPS], dtype=torch.int32)
    marks[1, best[0]] = STOPS
    allowed = torch.zeros(2, VOCAB // 8 + 1, dtype=torch.uint8)
    allowed[1, best[5] // 8] = 1 << best[5] % 8
    drafted = {"seat": 0, "marked": 1, "repetition": 9, "bans": 1}
    rows = [
        drafted,
        drafted | {"guessed": 1, "guess": best[3]},
        drafted | {"guessed": 2, "guess": best[4]},
        {"seat": 1, "marked": 1, "counts": 1},
        {"seat": 2, "allowed": 1, "temperature": 1},
        {"seat": 0, "marked": 1, "frequency": -2, "presence": 0.5},
    ]

    assert assert_as_reference(implementation, logits, rows, marks, allowed) == [best[n] for n in (3, 4, 5, 0, 5, 1)]
    assert marks[1, best[0]] == STOPS + 1


def test_biases_come_before_penalties_and_the_first_is_for_unmarked_tokens(implementation):
    logits = torch.zeros(4, VOCAB)
    logits[:, [3, 5, 9000, VOCAB - 1]] = torch.tensor([9.0, 4.0, 1.0, 2.0])
    marks = torch.zeros(2, VOCAB + BIASES, dtype=torch.int32)
    biases = marks[:, VOCAB:].view(torch.float32)
    marks[0, 3], marks[0, 9000] = 1 << BIAS_SHIFT, ((BIASES - 1) << BIAS_SHIFT) + IN_PROMPT
    biases[0, 1], biases[0, -1] = -torch.inf, 6
    marks[1, VOCAB - 1], biases[1, 0] = 1 << BIAS_SHIFT, -torch.inf
    biased = {"marked": 1, "biased": 1}
    rows = [{"marked": 1}, biased | {"bans": 1}, biased | {"repetition": 2}, biased | {"seat": 1, "temperature": 9}]

    assert assert_as_reference(implementation, logits, rows, marks) == [3, 9000, 5, VOCAB - 1]


def test_typical_p_gives_the_references_tokens(implementation):
    kinds = [{"typical_p": 0.2}, {"typical_p": 0.3, "top_k": 30}, {"typical_p": 1e-30}]
    logits = random_logits(len(kinds))
    logits[:, :100] = -torch.inf
    tokens = assert_as_reference(implementation, logits, [{"temperature": 1.3} | kind for kind in kinds])
    plain = assert_as_reference(implementation, logits, [{"temperature": 1.3} | k | {"typical_p": 0} for k in kinds])
    assert tokens != plain


def test_rows_without_a_token_and_ties(implementation):
    logits = torch.zeros(6, VOCAB)
    logits[:2, 9000], logits[2:4], logits[5, [4100, 16_000, 4]] = torch.nan, -torch.inf, 1
    rows = [{}, {"temperature": 1}, {}, {"temperature": 1, "top_p": 0.5}, {"seat": -1}, {}]
    assert assert_as_reference(implementation, logits, rows) == [NO_TOKEN] * 5 + [4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("vocab", "marked"), [(5, 5), (259, 250), (1024, 1030), (VOCAB, VOCAB)])
def test_the_cpu_follows_the_reference_in_any_mix_of_settings(dtype, vocab, marked):
    choose, generator, count = random.Random(0).choice, torch.Generator().manual_seed(0), 100
    logits = torch.randn(count, vocab + 3, generator=generator) * torch.logspace(-1, 1, count)[:, None]
    kinds = torch.tensor([0] * 40 + [1, 3, IN_PROMPT, STOPS, 1 << BIAS_SHIFT, 1 + (2 << BIAS_SHIFT)], dtype=torch.int32)
    marks = kinds[torch.randint(len(kinds), (count, marked + BIASES), generator=generator)]
    marks[:, marked:] = torch.randn(count, BIASES, generator=generator).view(torch.int32)
    allowed = torch.randint(256, (2, max(vocab // 8, 1)), dtype=torch.uint8, generator=generator)
    choices = {
        "temperature": (0, 1e-30, 0.6, 1, 1, 4),
        "top_k": (0, 0, 1, 3, 50, 3000, 2**31 - 1),
        "top_p": (1, 1, 1e-20, 0.5, 0.9),
        "log_min_p": (-np.inf, -np.inf, -3, 0),
        "min_p_first": (0, 1),
        "typical_p": (0, 0, 0, 0.4),
        "allowed": (-1, -1, 0, 1),
        "repetition": (1, 1.3),
        "frequency": (0, 0.5),
        "presence": (0, -1),
        **dict.fromkeys(("marked", "biased", "bans", "counts"), (0, 1)),
    }
    rows = [{"seat": seat} | {name: choose(each) for name, each in choices.items()} for seat in range(count)]
    assert_as_reference(load_implementation("cpu"), logits.to(dtype)[:, :vocab], rows, marks, allowed)


@pytest.mark.parametrize("name", IMPLEMENTATIONS[1:])
def test_a_launch_reads_the_table_that_has_taken_over_the_cell(name):
    kernels, device = load_implementation(name)
    old, new = (torch.tensor([[bits]], dtype=torch.uint8, device=device) for bits in (2, 8))
    take_over(cell_of(old), new)
    logits, marks = torch.zeros(1, 8, device=device), torch.zeros(1, 8 + BIASES, dtype=torch.int32, device=device)
    assert kernels.sample(logits, as_draws([{"allowed": 0}]).to(device), marks, old).tolist() == [3]
