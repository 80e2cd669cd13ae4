"""Steps as a GPU takes them: replayed from graphs, and overlapped. Without one, a stand-in takes its place."""

import threading
from types import SimpleNamespace

import pytest
import torch

import architectures
import pagedllm
import pagedllm_kernels
import stand_in
import tiny
from kernel_cases import load_implementation
from pagedllm import LLM, SamplingParams
from pagedllm.engine.lifecycle import registry
from pagedllm.runner.runner import Runner
from watched_graphs import SMALL, watched


@pytest.fixture(params=tiny.DEVICES)
def seen(request):
    with watched(request.param) as seen:
        yield seen


def answers(llm, rows, params):
    return [output.outputs[0].token_ids for output in llm.generate(tiny.as_prompts(rows), params)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_replayed_steps_give_stocks_logits(family, seen):
    model = tiny.model(family, seen.device)
    llm = LLM(model, **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(33, 35, 37), 10)
    assert registry.attachment(model).engine(model).model.fused


@pytest.mark.parametrize("name", ["bloom", "llama4_text", "minicpm3", "phi3:longrope"])
def test_latents_and_positions_are_right_in_padded_graphs(name, seen):
    model = architectures.build(name).to(seen.device)
    llm = LLM(model, **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(33, 35, 3), 8)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_recurrent_states_are_right_in_padded_graphs_and_grow_once(name, seen):
    model = architectures.build(name).to(seen.device)
    llm = LLM(model, max_num_seqs=48, max_num_batched_tokens=128)
    first = seen.recorded
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(33, 35, 3), 8)
    assert (seen.recorded, seen.replayed) == (first, 7)
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(*[2] * 20), 3)
    second = seen.recorded
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(*[2] * 40), 3)
    assert (seen.recorded, seen.replayed) == (second, 11)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_replayed_steps_route_each_token_to_its_own_experts(name, seen):
    model = architectures.build(name).to(seen.device)
    model.set_experts_implementation("eager")  # which cannot be recorded
    llm = LLM(model, **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(33, 35, 37), 6)


def test_the_pool_grows_under_the_graphs_as_overlapped_requests_end(seen):
    model, rows = tiny.model(device=seen.device), tiny.prompts(3, 14, 30, 7, 9, 1)
    full = [tiny.solo(model, row, 40) for row in rows]
    stops = [answer[place] for answer, place in zip(full, (0, 5, 17, 39, 25, 11), strict=True)]
    llm = LLM(model, **SMALL)
    before = llm.stats().kv_bytes

    with seen.all_replayed():
        actual = answers(llm, rows, [tiny.greedy(40, stop_token_ids=[stop]) for stop in stops])

    expected = [answer[: answer.index(stop) + 1] for answer, stop in zip(full, stops, strict=True)]
    assert actual == expected
    assert llm.stats().kv_bytes >= 8 * before
    assert (llm.stats().pages_in_use, llm.stats().generated_tokens) == (0, sum(map(len, expected)))


def test_seeded_draws_with_penalties_drafts_and_preemption_are_those_of_eager_steps(seen):
    rows = [row * 4 for row in tiny.prompts(5, 6, 4)]
    params = SamplingParams(temperature=0.2, top_p=0.9, seed=3, max_tokens=40, frequency_penalty=0.4)
    expected = answers(LLM(tiny.model(device=seen.device), enforce_eager=True, speculative_config=None), rows, params)
    assert seen.recorded == 0

    draft = {"model": tiny.model(device=seen.device)}
    small = SMALL | {"kv_cache_memory_bytes": 16 * tiny.PAGE_BYTES, "speculative_config": draft}
    llm = LLM(tiny.model(device=seen.device), **small)
    with seen.all_replayed():
        assert answers(llm, rows, params) == expected
    assert llm.stats().preemptions > 0
    assert llm.stats().accepted_tokens == llm.stats().draft_tokens > 0


@pytest.mark.parametrize("requests", [1, 9, 12, 17, 21, 32])
def test_steps_with_uneven_drafts_are_replayed(requests, seen):
    model = tiny.model(device=seen.device)
    rows = [tiny.prompts(3)[0] * 4, *tiny.prompts(*[4] * (requests - 1), seed=1)]
    llm = LLM(model, max_num_seqs=32, max_num_batched_tokens=128)
    with seen.all_replayed():
        assert answers(llm, rows, tiny.greedy(24))[0] == tiny.solo(model, rows[0], 24)
    assert llm.stats().draft_tokens > 0


@pytest.mark.parametrize(
    "arguments",
    [{"streamer": tiny.Recorder()}, {"num_beams": 3}, {"logits_processor": [lambda tokens, scores: scores * 2]}],
    ids=["streamer", "beams", "processor"],
)
def test_a_program_that_only_runs_its_own_loop_gets_graphs(arguments, seen):
    model = pagedllm.enable(tiny.model(device=seen.device), **SMALL)
    tiny.assert_paged_is_stock(model, **tiny.padded(tiny.prompts(20), seen.device), max_new_tokens=6, **arguments)
    assert seen.replayed == pagedllm.stats(model).steps
    assert seen.recording_threads == {threading.current_thread()}


def test_a_training_loop_records_once(seen):
    model = pagedllm.enable(tiny.model(device=seen.device), **SMALL)
    inputs = tiny.padded(tiny.prompts(40), seen.device) | {"max_new_tokens": 6}
    before = tiny.assert_paged_is_stock(model, **inputs)
    model(inputs["input_ids"], labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    with seen.all_replayed():
        assert not torch.equal(tiny.assert_paged_is_stock(model, **inputs), before)
    assert pagedllm.stats(model).cached_tokens == 0


def test_replaced_weights_get_new_graphs(seen):
    model = pagedllm.enable(tiny.model(device=seen.device), **SMALL)
    inputs = tiny.padded(tiny.prompts(40), seen.device) | {"max_new_tokens": 6}
    tiny.assert_paged_is_stock(model, **inputs)
    first = seen.recorded
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    tiny.assert_paged_is_stock(model, **inputs)
    assert seen.recorded == 2 * first


def test_a_context_that_outgrows_the_page_table_is_recorded_again(seen):
    model = pagedllm.enable(tiny.model(device=seen.device, max_position_embeddings=32), **SMALL)
    tiny.assert_paged_is_stock(model, **tiny.padded(tiny.prompts(20), seen.device), max_new_tokens=30)
    assert seen.replayed == pagedllm.stats(model).steps


def test_a_step_with_top_p_penalties_and_logprobs_never_waits_for_the_device(seen, monkeypatch):
    params = SamplingParams(temperature=50, top_p=0.95, max_tokens=4, min_tokens=2, presence_penalty=1, logprobs=1)
    llm, run = LLM(tiny.model(device=seen.device), **SMALL), Runner.run

    def guarded(runner, plan):
        if seen.card is not None:
            seen.card.waits.clear()
            pending = run(runner, plan)
            assert not seen.card.waits
            return pending
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(runner, plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Runner, "run", guarded)
    with seen.all_replayed():
        assert list(map(len, answers(llm, tiny.prompts(3, 5), params))) == [4, 4]


@pytest.mark.parametrize("length", [32, 33, 65])
def test_a_prompt_is_scored_whole_while_its_chunks_overlap(length, seen):
    model, (row,) = tiny.model(device=seen.device), tiny.prompts(length)
    (output,) = LLM(model, **SMALL).generate(tiny.as_prompts([row]), tiny.greedy(2, prompt_logprobs=tiny.VOCAB))
    expected = tiny.stock_logprobs(model, row)[:-1]
    torch.testing.assert_close(tiny.table(output.prompt_logprobs[1:]), expected, atol=2e-4, rtol=0)


def with_activation(monkeypatch, device, addend):
    """A model whose library code also computes `addend`."""
    model = tiny.model("gpt2", device)
    activation = type(model.transformer.h[0].mlp.act)
    scope = {"__name__": activation.__module__, "inner": activation.forward, "addend": addend}
    monkeypatch.setattr(activation, "forward", eval("lambda self, x: inner(self, x) + 0 * addend(x)", scope))
    return model


def test_a_model_that_waits_for_the_device_runs_eagerly_with_one_warning(seen, monkeypatch):
    model = with_activation(monkeypatch, seen.device, lambda x: float(x[0, 0, 0]))
    with pytest.warns(UserWarning, match="could not record.*(not permitted|captur)") as caught:
        tiny.assert_logits_are_stocks(LLM(model, **SMALL), model, tiny.prompts(25, 18), 5)
    assert (len(caught), seen.replayed) == (1, 0)
    torch.rand(1, device=seen.device)  # it raises if torch still takes itself to be capturing
    assert seen.card is None or not seen.card.generator_broken


def test_padding_does_not_reach_a_layer_that_takes_one_scale_from_all_rows(seen, monkeypatch):
    model = with_activation(monkeypatch, seen.device, lambda x: x.abs().max())
    tiny.assert_logits_are_stocks(LLM(model, **SMALL), model, tiny.prompts(25, 18, 20), 5)
    assert seen.replayed > 0


def test_nothing_is_recorded_while_another_thread_generates_on_stock(seen):
    model, other = pagedllm.enable(tiny.model(device=seen.device), **SMALL), tiny.model(device=seen.device)
    inputs = tiny.padded(tiny.prompts(5), seen.device) | {"max_new_tokens": 3, "streamer": tiny.Recorder()}

    def meanwhile(input_ids, scores):
        with tiny.meanwhile(lambda: model.generate(**inputs), lambda: None):
            return scores

    tiny.solo(other, [5], 1, do_sample=True, logits_processor=[meanwhile])
    assert (seen.recorded, pagedllm.stats(model).steps) == (0, 3)
    tiny.assert_paged_is_stock(model, **inputs)
    assert seen.replayed == 3


def test_a_hook_runs_at_every_step(seen):
    model, calls = tiny.model(device=seen.device), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    llm = LLM(model, per_token_hooks=True, **SMALL)
    llm.generate({"prompt_token_ids": [5]}, tiny.greedy(30))
    assert seen.recorded == 0
    assert len(calls) >= 30


def test_nan_in_unused_slots_does_not_reach_a_padded_graphs_output(seen):
    model = tiny.model("qwen2", seen.device)
    with tiny.pool_of_nan():
        tiny.assert_logits_are_stocks(LLM(model, **SMALL), model, tiny.prompts(33, 35, 3), 8)
    assert seen.replayed > 0


def test_closing_one_engine_leaves_anothers_graphs_whole(seen):
    models = [tiny.model("gpt2", seen.device, seed) for seed in range(3)]
    first, second = (LLM(model, **SMALL) for model in models[:2])
    first.close()
    third = LLM(models[2], **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(second, models[1], tiny.prompts(9), 3)
        second.close()
        tiny.assert_logits_are_stocks(third, models[2], tiny.prompts(9), 3)


def test_a_sampler_in_plain_pytorch_runs_after_the_graph(seen, monkeypatch):
    kernels = pagedllm_kernels.for_device(torch.device(seen.device))
    slower = vars(kernels) | {"sample": pagedllm_kernels.reference.sample, "WAITING": frozenset({"sample"})}
    monkeypatch.setattr(pagedllm_kernels, "for_device", lambda device: SimpleNamespace(**slower))
    model = tiny.model(device=seen.device)
    llm = LLM(model, **SMALL)
    with seen.all_replayed():
        tiny.assert_logits_are_stocks(llm, model, tiny.prompts(9, 20, 3), 5)


@pytest.mark.slow
def test_the_triton_launches_themselves_are_replayed_as_the_pool_and_the_marks_grow():
    kernels, _ = load_implementation("triton-interpreted")
    model, rows = tiny.model(num_hidden_layers=1), tiny.prompts(14, 19)
    expected = [tiny.solo(model, row, 5, repetition_penalty=3.0) for row in rows]
    with stand_in.installed(kernels=kernels) as card:
        llm = LLM(model, max_num_seqs=2, max_num_batched_tokens=16)
        card.waits.clear()
        assert answers(llm, rows, tiny.greedy(5, repetition_penalty=3.0)) == expected
        assert (card.steps, card.waits) == (llm.stats().steps, [])
        assert registry.attachment(model).engine(model).model.fused


def with_lora_on_int8():
    peft, quantization = pytest.importorskip("peft"), pytest.importorskip("torchao.quantization")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(settings, tiny.model(num_hidden_layers=1)).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name.endswith("down_proj"))
    return model


def with_experts_and_recurrence():
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return architectures.build("qwen3_5_moe_text", num_experts=4, **layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [with_lora_on_int8, with_experts_and_recurrence],
    ids=["lora-and-int8", "experts-and-recurrence"],
)
def test_other_kinds_of_program_are_replayed_as_triton_launches_and_never_wait(build):
    kernels, _ = load_implementation("triton-interpreted")
    model, rows = build(), tiny.prompts(3, 2, 1)
    expected = [tiny.solo(model, row, 3) for row in rows]
    with stand_in.installed(kernels=kernels) as card:
        llm = LLM(model, max_num_seqs=4, max_num_batched_tokens=16, speculative_config=None)
        answers(llm, rows[:1], tiny.greedy(1))  # a recurrent model's states are made at its first step
        card.waits.clear()
        replayed = card.steps
        assert answers(llm, rows, tiny.greedy(3)) == expected
        assert card.steps - replayed >= 2
        assert card.waits == []
        paged = registry.attachment(model).engine(model).model
        assert (paged.fused, paged.kernels, paged.report.in_torch) == (True, kernels, {})
