import pytest
import torch

import pagedllm
import tiny
from pagedllm.bench import contenders, floor, shapes, workloads
from pagedllm.bench.workloads import Workload

JOB = Workload("job", tiny.prompts(9, 2, 5, shared=32), [4, 9, 6], shared_tokens=32)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_all_contenders_do_the_same_work_from_cold_caches(device):
    model = tiny.model(device=device)
    expected = [tiny.solo(model, row, length) for row, length in zip(JOB.prompts, JOB.answer_lengths, strict=True)]
    assert [contenders.paged(model, JOB).result for _ in range(2)] == [expected] * 2
    assert pagedllm.stats(model).cached_tokens == 2 * 2 * 32
    assert contenders.stock(model, JOB, 2, give_up_after=1e9).result == expected
    assert contenders.stock(model, JOB, 2, give_up_after=0) is None


def test_the_standard_workloads_have_their_stated_shapes():
    single, mixed, shared = workloads.standard(1000)
    assert (len(single.prompts), len(mixed.prompts), len(shared.prompts)) == (1, 32, 16)
    assert max(mixed.answer_lengths) > 4 * sorted(mixed.answer_lengths)[16]
    assert len({tuple(prompt[:512]) for prompt in shared.prompts}) == 1


H100 = floor.Hardware(3e12, 8e14)


def test_the_floor_of_one_request_is_the_time_to_read_the_weights():
    model = shapes.build(shapes.llama_3_8b(), torch.device("meta"))
    single, _ = workloads.gpu_large_model(100)
    assert floor.floor_seconds(model, single, H100) == pytest.approx(255 * 15.0e9 / 3e12, rel=0.01)


def test_the_floor_of_many_requests_adds_their_contexts_and_prompts():
    model = shapes.build(shapes.qwen3_0_6b(), torch.device("meta"))
    (job,) = workloads.gpu_small_model(100)
    tokens_read = sum(n * (len(p) + n / 2) for p, n in zip(job.prompts, job.answer_lengths, strict=True))
    decode = (tokens_read * 114_688 + max(job.answer_lengths) * 1.19e9) / 3e12
    prefill = sum(map(len, job.prompts)) * 2 * 0.44e9 / 8e14
    assert floor.floor_seconds(model, job, H100) == pytest.approx(decode + prefill, rel=0.01)
