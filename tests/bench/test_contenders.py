import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from pagedllm.bench.contenders import batching, external, ours, stock
from pagedllm.bench.runs import AbsentError, TooSlowError
from pagedllm.bench.workloads import Workload

JOB = Workload("job", tiny.prompts(9, 2, 5, shared=32), [4, 9, 6], shared_tokens=32)
IN_TURN = replace(JOB, at_once=1, speculative=True)
ARRIVING = replace(JOB, arrivals=[0, 0.05, 0.3])
OPENVINO, VLLM = os.environ.get("PAGEDLLM_OPENVINO"), os.environ.get("PAGEDLLM_VLLM")


def assert_answers_are_stocks(run, model, job):
    assert run.answers == [tiny.solo(model, row, n) for row, n in zip(job.prompts, job.answer_lengths, strict=True)]
    if job.arrivals:
        assert list(map(len, run.token_times)) == job.answer_lengths
        for due, times in zip(job.arrivals, run.token_times, strict=True):
            assert [due, *times, run.seconds] == sorted([due, *times, run.seconds])


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("job", [JOB, IN_TURN, ARRIVING], ids=["together", "in turn", "arriving"])
def test_all_contenders_do_the_same_work_from_cold_caches(device, job):
    model = tiny.model(device=device)
    for _ in range(2):
        run = ours.run(model, job)
        assert_answers_are_stocks(run, model, job)
        assert run.counts["cached_tokens"] == 2 * 32
    assert_answers_are_stocks(batching.run(model, job, 600), model, job)
    if job.arrivals is None:
        assert_answers_are_stocks(stock.run(model, job, 600), model, job)


def test_only_a_speculative_workload_guesses():
    model = tiny.model(initializer_range=0.02)  # its answers loop
    job = Workload("job", tiny.prompts(9), [60])
    assert ours.run(model, job).counts["draft_tokens"] == 0
    assert ours.run(model, replace(job, speculative=True)).counts["accepted_tokens"] > 0


@pytest.mark.parametrize("peer", [stock, batching])
def test_a_peer_gives_no_figure_past_its_limit(peer):
    model = tiny.model()
    with pytest.raises(TooSlowError):
        peer.run(model, JOB, 0)
    assert_answers_are_stocks(ours.run(model, JOB), model, JOB)


@pytest.mark.parametrize(("lengths", "best"), [([50, 50, 50, 50], 4), ([1, 1, 50, 50], 2), ([1, 50, 1, 50], 1)])
def test_stock_gets_the_batch_size_that_wastes_least(monkeypatch, lengths, best):
    monkeypatch.setattr(stock, "tidy", lambda: None)
    monkeypatch.setattr(stock, "_prompt_token_seconds", lambda model: 0)
    monkeypatch.setattr(stock, "_step_seconds", lambda model, rows, context: 1 + rows)
    assert stock.ranked_sizes(None, Workload("job", tiny.prompts(5, 6, 7, 8), lengths))[0] == best


def test_stock_takes_the_next_size_when_memory_runs_out(monkeypatch):
    def run_at(model, job, size, limit):
        if size > 2:
            raise torch.OutOfMemoryError
        return size

    monkeypatch.setattr(stock, "ranked_sizes", lambda model, job: [4, 2, 1])
    monkeypatch.setattr(stock, "run_at", run_at)
    assert stock.run(tiny.model(), JOB, 1) == 2


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt2"])
def test_stocks_sizes_can_be_ranked_with_other_caches(family):
    assert sorted(stock.ranked_sizes(tiny.model(family), JOB)) == [1, 3]


def test_a_peer_is_absent_without_its_environment(tmp_path):
    with pytest.raises(AbsentError):
        external.vllm(tiny.model(), JOB, 1, tmp_path)
    for environment in (None, tmp_path):
        with pytest.raises(AbsentError):
            external.openvino(tiny.model(), JOB, 1, environment)


def test_a_peers_process_that_fails_says_why(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text("#!/bin/sh\necho no such module >&2\nexit 3\n")
    (tmp_path / "bin/python").chmod(0o755)
    with pytest.raises(RuntimeError, match="status 3: no such module"):
        external.openvino(tiny.model(), JOB, 1, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not OPENVINO, reason="PAGEDLLM_OPENVINO names no environment")
def test_openvino_does_the_same_work_from_one_export(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny.model().save_pretrained(tmp_path / "model")
    model = type(tiny.model()).from_pretrained(tmp_path / "model")
    for job, primed in ((JOB, True), (IN_TURN, False), (ARRIVING, False)):
        assert_answers_are_stocks(external.openvino(model, job, 600, Path(OPENVINO), primed), model, job)
    assert len(list((tmp_path / "pagedllm/openvino").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.skipif(not OPENVINO, reason="PAGEDLLM_OPENVINO names no environment")
def test_openvino_keeps_16_bit_weights_and_says_what_it_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny.model().save_pretrained(tmp_path / "model")
    model = type(tiny.model()).from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    assert external.openvino(model, JOB, 600, Path(OPENVINO)).precision in (
        "bf16 weights, bf16 arithmetic, bf16 cache",
        "bf16 weights, f32 arithmetic, f16 cache",
    )


@pytest.mark.slow
@pytest.mark.skipif(not VLLM, reason="PAGEDLLM_VLLM names no environment")
def test_vllm_does_the_same_work(tmp_path):
    tiny.model(head_dim=32).save_pretrained(tmp_path)  # it has no kernel for smaller heads
    model = type(tiny.model()).from_pretrained(tmp_path)
    assert_answers_are_stocks(external.vllm(model, JOB, 600, Path(VLLM)), model, JOB)
