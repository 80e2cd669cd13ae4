import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from pagedllm import LLM
from pagedllm_kernels import openmp

pytestmark = pytest.mark.skipif(not openmp.IS_GNU, reason="torch has another OpenMP runtime")


def live_threads():
    return set(os.listdir("/proc/self/task"))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("crowded", [True, False])
def test_a_callers_idle_workers_make_way_only_where_cores_are_short(monkeypatch, crowded):
    model, (row,) = tiny.model(), tiny.prompts(9)
    llm, count = LLM(model), torch.get_num_threads()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count if crowded else 2 * count))

    def caller():
        before = live_threads()
        torch.ones(2**22).sum()
        workers = live_threads() - before
        assert workers
        (output,) = llm.generate(tiny.as_prompts([row]), tiny.greedy(4))
        tiny.eventually(lambda: workers.isdisjoint(live_threads()) == crowded)
        assert torch.get_num_threads() == count
        assert torch.ones(2**22).sum() == 2**22
        assert output.outputs[0].token_ids == tiny.solo(model, row, 4)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(caller).result()


@pytest.mark.usefixtures("two_threads")
def test_the_thread_that_tries_a_model_for_a_coroutine_makes_way_too(monkeypatch):
    model, workers = tiny.model(), set()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))

    def use_torch(*_):
        if threading.current_thread().name.startswith("asyncio"):
            before = live_threads()
            torch.ones(2**22).sum()
            workers.update(live_threads() - before)

    async def caller():
        await llm.agenerate(tiny.as_prompts(tiny.prompts(9)), tiny.greedy(2))
        assert workers
        tiny.eventually(lambda: workers.isdisjoint(live_threads()))

    llm = LLM(model, per_token_hooks=True)
    model.model.embed_tokens.register_forward_pre_hook(use_torch)
    asyncio.run(caller())
