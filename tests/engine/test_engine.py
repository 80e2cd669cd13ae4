"""The engine's answers against stock's, and its callers' fates."""

import gc
import multiprocessing
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import pagedllm
import pagedllm_kernels
import tiny
from gate import gate
from pagedllm import LLM, EngineError, InvalidRequestError
from pagedllm.runner.pool import page_bytes
from pagedllm_kernels import reference


def room_for(model, pages):
    paged = pagedllm.engine.lifecycle.registry.attachment(model).engine(model).model
    return pages * len(paged.paging.windows) * page_bytes(paged, 16)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_are_stocks_alone_batched_chunked_cached_and_preempted(family, device):
    model = tiny.model(family, device)
    rows = tiny.prompts(1, 15, 16, 17, 40, shared=32)

    llm = LLM(model, enable_prefix_caching=False)
    tiny.assert_logits_are_stocks(llm, model, rows[:1])
    tiny.assert_logits_are_stocks(llm, model, rows)
    assert (llm.stats().peak_running, llm.stats().cached_tokens) == (5, 0)

    before = llm.stats().steps
    tiny.assert_logits_are_stocks(LLM(model, max_num_batched_tokens=7), model, rows, 2)
    assert llm.stats().steps - before > sum(map(len, rows)) / 7

    llm = LLM(
        model, max_num_batched_tokens=None, enable_prefix_caching=True, kv_cache_memory_bytes=room_for(model, 900)
    )
    cold, warm = (tiny.assert_logits_are_stocks(llm, model, rows) for _ in range(2))
    assert [output.num_cached_tokens for output in cold] == [0, 32, 32, 32, 32]
    assert [output.num_cached_tokens for output in warm] == [32, 32, 32, 48, 64]

    tiny.assert_logits_are_stocks(LLM(model, kv_cache_memory_bytes=room_for(model, 8)), model, rows, 40)
    assert llm.stats().preemptions > 0
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_prompts_around_a_page_boundary_cold_and_cached(beams):
    model = tiny.model()
    for length in (15, 16, 17, 31, 32, 33):
        call = {**tiny.padded(tiny.prompts(length, seed=length)), "max_new_tokens": 3, "num_beams": beams}
        before = pagedllm.stats(model).cached_tokens
        for _ in range(2):
            tiny.assert_paged_is_stock(model, **call)
        assert pagedllm.stats(model).cached_tokens - before == (length - 1) // 16 * 16


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_rows_that_cross_the_window_run_beside_rows_that_do_not(family):
    model = tiny.model(family)
    tiny.assert_logits_are_stocks(llm := LLM(model), model, tiny.prompts(2, 12, 13, 17, 20, 45), 8)
    assert llm.stats().peak_running == 6


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_to_fp32_as_stock_is(dtype, device):
    model = tiny.model(device=device).to(dtype)
    (row,) = tiny.prompts(200)
    (output,) = LLM(model).generate(tiny.as_prompts([row]), tiny.greedy(1, prompt_logprobs=tiny.VOCAB))
    stock = tiny.stock_logprobs(model, row)[:-1]
    exact = tiny.stock_logprobs(model.float(), row)[:-1]
    assert (tiny.table(output.prompt_logprobs[1:]) - exact).norm() < 1.1 * (stock - exact).norm()


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_the_whole_engine_runs_on_the_other_kernels(name):
    if name == "triton" and torch.cuda.is_available():
        pytest.skip("with a GPU, Triton is not interpreted")
    kernels = reference if name == "reference" else pytest.importorskip("pagedllm_kernels.gpu")
    model = tiny.model("gemma2")
    with (
        mock.patch.object(pagedllm_kernels, "for_device", return_value=kernels),
        mock.patch.object(kernels, "paged_attention", wraps=kernels.paged_attention) as attention,
        mock.patch.object(kernels.decoder, "paged_attention", attention),
    ):
        llm = LLM(model, max_num_batched_tokens=24)
        attention.reset_mock()
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(3, 14, shared=17), 4)
    assert attention.call_count == 2 * llm.stats().steps > 0


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("block_size", [16, 64])
def test_a_pool_full_of_nan_gives_the_same_answers(device, block_size):
    model = tiny.model("qwen2", device)
    with tiny.pool_of_nan():
        tiny.assert_logits_are_stocks(LLM(model, block_size=block_size), model, tiny.prompts(1, 17, 70))


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_calls_from_several_threads_share_steps(device):
    model = tiny.model(device=device)
    rows = tiny.prompts(*range(5, 13))
    with gate() as held, ThreadPoolExecutor(8) as threads:
        calls = [
            threads.submit(model.generate, **tiny.padded([row], device), max_new_tokens=20, backend="paged")
            for row in rows
        ]
        tiny.eventually(lambda: held.submitted == 8)
        held.opened.set()
        answers = [call.result()[0, -20:].tolist() for call in calls]

    assert answers == [tiny.solo(model, row, 20) for row in rows]
    assert pagedllm.stats(model).peak_running == 8
    assert pagedllm.stats(model).steps <= 21


def test_a_failed_step_reaches_every_waiting_caller_and_the_next_call_works():
    model = tiny.model()
    llm = LLM(model, max_num_seqs=2)
    rows = tiny.prompts(20, 21, 22, 23)
    cause = RuntimeError("the device fell off the bus")
    with gate() as held, ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(llm.generate, tiny.as_prompts([row]), tiny.greedy(9)) for row in rows]
        tiny.eventually(lambda: held.submitted == 4 and held.reached.is_set())
        held.failure = cause
        held.opened.set()
        errors = [call.exception(30) for call in calls]

    assert all(isinstance(e, EngineError) and e.__cause__ is cause and "off the bus" in str(e) for e in errors)
    assert llm.stats().kv_bytes == 0
    tiny.assert_logits_are_stocks(llm, model, rows)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_fault_that_also_breaks_the_clearing_up_reaches_the_caller(drafts):
    model, errors, cause = tiny.model(), queue.SimpleQueue(), RuntimeError("CUDA error: device-side assert triggered")
    llm = LLM(model, speculative_config={"model": tiny.model(seed=1)} if drafts else None)

    def call():
        errors.put(llm.generate({"prompt_token_ids": [5]}, return_exceptions=True)[0])

    with (
        gate() as held,
        mock.patch("pagedllm.runner.graphs.Graphs.drop", side_effect=cause),
        mock.patch("pagedllm.runner.sampler.SamplerTables.empty", side_effect=cause),
    ):
        held.failure = cause
        held.opened.set()
        threading.Thread(target=call, daemon=True).start()  # a daemon, since the fault was to wait for ever
        assert errors.get(timeout=30).__cause__ is cause
    assert llm.stats().kv_bytes == 0
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(5))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nan_fails_only_its_request_and_spoils_no_shared_page(family, device):
    model = tiny.model(family, device)
    rows = [[5] * 16 + [200, 4], [5] * 16 + [7, 8]]
    expected = tiny.solo(model, rows[1], 1)
    llm = LLM(model)
    model.get_input_embeddings().weight.data[200] = torch.nan
    bad, good = llm.generate(tiny.as_prompts(rows), tiny.greedy(1), return_exceptions=True)
    assert (good.outputs[0].token_ids, good.num_cached_tokens) == (expected, 16)
    assert isinstance(bad, EngineError)
    assert "NaN" in str(bad)


def test_a_failure_while_a_step_is_recorded_reaches_a_request_that_had_just_ended():
    llm = LLM(tiny.model(), tiny.tokenizer())
    with mock.patch("pagedllm.text.job.Detokenizer.add", side_effect=MemoryError), ThreadPoolExecutor(1) as thread:
        params = [tiny.greedy(1), tiny.greedy(5, stop="x")]
        errors = thread.submit(llm.generate, ["a", "b"], params, return_exceptions=True).result(30)
    assert [type(error.__cause__) for error in errors] == [MemoryError] * 2


def test_a_kept_error_does_not_keep_a_replaced_pool():
    model = tiny.model()
    llm = LLM(model, tiny.tokenizer())
    kept = llm.generate(["", "abc"], return_exceptions=True)
    page = weakref.ref(
        pagedllm.engine.lifecycle.registry.find(model).engine(model)._stepper.runner.pool.past.caches[0][0]
    )
    model.lm_head.weight.data = -model.lm_head.weight.data
    llm.generate("abc")
    assert page() is None
    assert kept[0].__traceback__ is not None


def test_an_interrupt_frees_the_pages():
    model = tiny.model()

    class Interrupted(queue.SimpleQueue):
        def get(self):
            tiny.eventually(lambda: pagedllm.stats(model).pages_in_use)
            raise KeyboardInterrupt

    with mock.patch("queue.SimpleQueue", Interrupted), pytest.raises(KeyboardInterrupt):
        model.generate(**tiny.padded(tiny.prompts(5, 6)), max_new_tokens=5000, backend="paged")
    tiny.eventually(lambda: not tiny.engine_threads())
    assert pagedllm.stats(model).pages_in_use == 0
    assert pagedllm.stats(model).generated_tokens < 5000


def test_a_request_larger_than_the_pool_is_refused_and_one_that_just_fits_runs():
    model = tiny.model()
    llm = LLM(model, kv_cache_memory_bytes=2 * tiny.PAGE_BYTES)
    with pytest.raises(InvalidRequestError, match=r"20 tokens and may add 14.*holds 32.*kv_cache_memory_bytes"):
        llm.generate(tiny.as_prompts(tiny.prompts(20)), tiny.greedy(14))
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(20, 20), 13)


def test_a_small_job_takes_a_small_pool():
    model = tiny.model()
    model.generate(**tiny.padded(tiny.prompts(20)), max_new_tokens=5, backend="paged")
    assert pagedllm.stats(model).kv_bytes == 2 * tiny.PAGE_BYTES


@pytest.mark.parametrize("way", ["delete", "disable", "close"])
def test_memory_and_thread_are_given_back(way):
    model = tiny.model()
    llm = LLM(model)
    llm.generate(tiny.as_prompts(tiny.prompts(20)), tiny.greedy(3))
    page = weakref.ref(
        pagedllm.engine.lifecycle.registry.find(model).engine(model)._stepper.runner.pool.past.caches[0][0]
    )
    weight = weakref.ref(model.lm_head.weight)

    if way == "delete":
        del model, llm
        tiny.eventually(lambda: not tiny.engine_threads())
        gc.collect()
        assert weight() is None
    else:
        pagedllm.disable(model) if way == "disable" else llm.close()
        assert (pagedllm.stats(model).kv_bytes, pagedllm.stats(model).steps) == (0, 3)
    assert page() is None
    tiny.eventually(lambda: not tiny.engine_threads())


def test_disable_ends_a_call_in_progress():
    model = tiny.model()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(model.generate, **tiny.padded(tiny.prompts(5)), max_new_tokens=50_000, backend="paged")
        tiny.eventually(lambda: pagedllm.stats(model).steps)
        pagedllm.disable(model)
        assert "disable" in str(call.exception(30))


def test_two_models_run_side_by_side():
    models = [tiny.model(seed=1), tiny.model("gpt2")]
    (row,) = tiny.prompts(30)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(m.generate, **tiny.padded([row]), max_new_tokens=40, backend="paged") for m in models]
    assert [call.result()[0, 30:].tolist() for call in calls] == [tiny.solo(model, row, 40) for model in models]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_child_can_generate():
    model = tiny.model()
    inputs = tiny.padded(tiny.prompts(9))
    expected = tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=5).tolist()

    def child():
        sys.exit(model.generate(**inputs, max_new_tokens=5, backend="paged").tolist() != expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
