import pytest
import torch

from pagedllm.bench import floor, shapes, workloads

H100 = floor.Hardware(3e12, 8e14)


def test_the_floor_of_one_request_is_the_time_to_read_the_weights():
    model = shapes.build(shapes.largest_llama(80 * 10**9, torch.bfloat16)[1], torch.device("meta"), torch.bfloat16)
    single, _ = workloads.gpu_large_model(100)
    assert floor.floor_seconds(model, single, H100) == pytest.approx(255 * 15.0e9 / 3e12, rel=0.01)


def test_the_floor_of_many_requests_adds_their_contexts_and_prompts():
    model = shapes.build(shapes.qwen3_0_6b(), torch.device("meta"), torch.bfloat16)
    job, _ = workloads.gpu_small_model(100, 10**6)
    tokens_read = sum(n * (len(p) + n / 2) for p, n in zip(job.prompts, job.answer_lengths, strict=True))
    decode = (tokens_read * 114_688 + max(job.answer_lengths) * 1.19e9) / 3e12
    prefill = sum(map(len, job.prompts)) * 2 * 0.44e9 / 8e14
    assert floor.floor_seconds(model, job, H100) == pytest.approx(decode + prefill, rel=0.01)
