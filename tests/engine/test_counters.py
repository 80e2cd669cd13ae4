"""What an engine shows of itself. The clock is the test's own: a step takes one second."""

import logging
from types import SimpleNamespace

import pytest

import pagedllm
import tiny
from pagedllm import LLM, Stats
from pagedllm.engine import counters, stepper
from pagedllm.engine.requests import request
from pagedllm.engine.scheduling import admission
from pagedllm.runner.runner import Runner


@pytest.fixture
def _clock(monkeypatch):
    now, run = [100.0], Runner.run

    def timed(runner, plan):
        now[0] += 1
        return run(runner, plan)

    monkeypatch.setattr(Runner, "run", timed)
    for module in (admission, counters, request, stepper):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))


@pytest.mark.usefixtures("_clock")
def test_stats_give_the_times_and_rates():
    llm = LLM(tiny.model(), max_num_seqs=1, speculative_config=None)
    assert llm.stats() == Stats()

    llm.generate(tiny.as_prompts(tiny.prompts(4, 4, shared=16)), tiny.greedy(5))

    tiny.eventually(lambda: llm.stats().tokens_per_second == 1)
    stats = llm.stats()
    assert (stats.queue_time, stats.time_to_first_token, stats.time_between_tokens) == (2.5, 3.5, 1)
    assert stats.cache_hit_rate == 16 / 40


@pytest.mark.usefixtures("_clock")
def test_a_callers_own_loop_is_timed_as_one_request():
    model = tiny.model()
    own = [lambda input_ids, scores: scores]
    model.generate(**tiny.padded([[5] * 600]), max_new_tokens=5, logits_processor=own, backend="paged")
    stats = pagedllm.stats(model)
    assert (stats.time_to_first_token, stats.time_between_tokens) == (2, 1)


@pytest.mark.usefixtures("_clock")
def test_prometheus_reads_each_models_stats():
    client = pytest.importorskip("prometheus_client")
    from pagedllm.prometheus import Collector

    llm, registry = LLM(tiny.model(), speculative_config=None), client.CollectorRegistry()
    registry.register(Collector({"busy": llm, "idle": tiny.model()}))
    llm.generate(tiny.as_prompts([[5], [6]]), tiny.greedy(4))

    def value(name, model="busy", **labels):
        return registry.get_sample_value(f"pagedllm_{name}", {"model": model, **labels})

    assert (value("generated_tokens_total"), value("generated_tokens_total", "idle")) == (8, 0)
    assert (value("pages"), value("time_to_first_token_seconds_sum")) == (llm.stats().pages_total, 2)
    assert [value("time_between_tokens_seconds_bucket", le=edge) for edge in ("0.5", "1.0", "+Inf")] == [0, 6, 6]


def test_prometheus_shows_the_host_tier():
    client = pytest.importorskip("prometheus_client")
    from pagedllm.prometheus import Collector

    llm = LLM(tiny.model(), kv_cache_memory_bytes=3 * tiny.PAGE_BYTES, cpu_offload_kv_bytes=2**20)
    (registry := client.CollectorRegistry()).register(Collector({"one": llm}))
    for token in (5, 6, 5):
        llm.generate({"prompt_token_ids": [token] * 40}, tiny.greedy(1))

    names = ("host_pages", "host_kv_bytes", "offloaded_pages_total", "reloaded_pages_total")
    values = [registry.get_sample_value(f"pagedllm_{name}", {"model": "one"}) for name in names]
    assert values == [4, 4 * tiny.PAGE_BYTES, 4, 2]


def test_the_log_has_one_line_at_the_start_and_never_a_prompt(caplog):
    with caplog.at_level(logging.DEBUG):
        llm = LLM(tiny.model(), tiny.tokenizer(), kv_cache_memory_bytes=100 * tiny.PAGE_BYTES)
        for _ in range(2):
            llm.generate(["secret", "secret" * 999], tiny.greedy(2, cache_salt="secret"), return_exceptions=True)
    (line,) = [record.message for record in caplog.records if record.name == "pagedllm"]
    assert all(part in line for part in ("cpu", "kernels", "1,600 tokens"))
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("pages", "warnings"), [(60, 1), (1000, 0)])
def test_costly_preemption_is_warned_of_once(pages, warnings, caplog):
    llm = LLM(tiny.model(), kv_cache_memory_bytes=pages * tiny.PAGE_BYTES, enable_prefix_caching=False)
    llm.generate(tiny.as_prompts(tiny.prompts(*[40] * 100)), tiny.greedy(40))
    assert sum("Raise kv_cache_memory_bytes" in line for line in caplog.messages) == warnings
