import itertools

import pytest

import tiny
from pagedllm.bench import workloads
from pagedllm.bench.text_workloads import Exchange, TextWorkloads


def test_the_standard_workloads_have_their_stated_shapes():
    single, mixed, shared, _ = workloads.standard(1000)
    assert (len(single.prompts), len(mixed.prompts), len(shared.prompts)) == (1, 32, 16)
    assert max(mixed.answer_lengths) > 4 * sorted(mixed.answer_lengths)[16]
    assert len({tuple(prompt[:512]) for prompt in shared.prompts}) == 1


def test_arrivals_are_a_seeded_poisson_process():
    first, second = (workloads.gpu_small_model(1000, 10**6)[1] for _ in range(2))
    gaps = [after - before for before, after in itertools.pairwise(first.arrivals)]
    assert first == second
    assert sum(gaps) / len(gaps) == pytest.approx(1 / 25, rel=0.25)
    assert sum(gap > 1 / 25 for gap in gaps) / len(gaps) == pytest.approx(0.37, abs=0.1)


@pytest.mark.parametrize(
    ("answer", "copied"), [([9, 2, 3, 4, 5, 6, 8], 5), ([2, 3, 4, 9, 5, 6], 0), ([7, 8, 9, 0, 7, 8, 9, 0], 4)]
)
def test_copied_tokens_lie_in_runs_that_came_before(answer, copied):
    assert Exchange([1, 2, 3, 4, 5, 6], answer, "").copied == copied


def test_each_turn_of_a_chat_holds_the_turn_before_it():
    job, _ = TextWorkloads(tiny.model(), tiny.tokenizer()).build("chat")
    assert list(map(len, job.waves)) == [4, 4, 4]
    for earlier, later in zip(job.prompts, job.prompts[4:], strict=False):
        assert later[: len(earlier)] == earlier
    assert len({tuple(prompt[: job.shared_tokens]) for prompt in job.prompts}) == 1
    assert len({tuple(prompt[: job.shared_tokens + 1]) for prompt in job.prompts}) > 1
