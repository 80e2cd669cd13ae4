"""What a GPU needs of a step. Without one, a trace stands in for a CUDA graph."""

import gc
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import architectures
import pagedllm
import pagedllm_kernels
import tiny
from pagedllm import LLM, SamplingParams
from pagedllm.distributed.peers import PeerHost
from pagedllm.models.attach import attach
from pagedllm.options import Options
from pagedllm.runner import capture, capture_lock, graphs, runner
from pagedllm.step import Changes, Decodes, Sampling, Seating, StepPlan
from pagedllm_kernels import AttentionBatch, Experts, reference


# Opaque to the tracer, as a kernel launch is to a CUDA graph.
@torch.library.custom_op("pagedllm_tests::write_kv", mutates_args=("keys", "values"))
def write_kv(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    reference.write_kv(key, value, keys, values, slots)


@torch.library.custom_op("pagedllm_tests::attend", mutates_args=())
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: list[Tensor],
    longest: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    assert batch[0].diff().max() <= longest
    extras = {"chunked": chunked, "sinks": sinks, "slopes": slopes}
    return reference.paged_attention(
        query, keys, values, AttentionBatch(*batch, longest), scale, window, softcap, **extras
    )


def paged_attention(query, keys, values, batch, *rest, **extras):
    tensors = [batch.query_starts, batch.context_lengths, batch.table_rows, batch.page_table]
    return attend(query, keys, values, tensors, batch.max_query_length, *rest, **extras)


@torch.library.custom_op("pagedllm_tests::expert_linear", mutates_args=())
def expert_linear(x: Tensor, choices: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return reference.expert_linear(x, choices, Experts(weight, bias, transposed))


class Tracer:
    """It raises on a host synchronisation, bakes in what came from Python, and reuses its output's memory."""

    def __init__(self, seen):
        self.seen = seen

    def record(self, work):
        graph, output = make_fx(work)(), work()
        self.seen.recorded += 1

        def replay():
            self.seen.replayed += 1
            return output.copy_(graph())

        return replay


@pytest.fixture(params=tiny.DEVICES)
def seen(request, monkeypatch):
    """Counts graphs and replays. Steps overlap, as on a GPU."""
    seen = SimpleNamespace(device=request.param, recorded=0, replayed=0)
    if seen.device == "cpu":
        opaque = SimpleNamespace(**{**vars(reference), "write_kv": write_kv, "paged_attention": paged_attention})
        monkeypatch.setattr(pagedllm_kernels, "reference", opaque)
        monkeypatch.setattr(pagedllm_kernels, "for_device", lambda device: opaque)
        monkeypatch.setattr(graphs, "recorder_for", lambda device: lambda: Tracer(seen))
        monkeypatch.setattr(runner, "steps_ahead", lambda model: 2)
    else:
        record = capture.CudaRecorder.record

        def counted(self, work):
            replay = record(self, work)
            seen.recorded += 1
            return lambda: (setattr(seen, "replayed", seen.replayed + 1), replay())[1]

        monkeypatch.setattr(capture.CudaRecorder, "record", counted)
    return seen


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_replayed_steps_give_stocks_logits(family, seen):
    model = tiny.model(family, seen.device)
    llm = LLM(model, speculative_config=None)
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(33, 35, 37), 10)
    assert (seen.recorded, seen.replayed) == (1, 9)


@pytest.mark.parametrize("name", ["bloom", "lfm2", "llama4_text", "minicpm3", "phi3:longrope", "qwen3_5_text"])
def test_states_latents_and_positions_are_right_in_padded_graphs(name, seen):
    model = architectures.build(name).to(seen.device)
    tiny.assert_logits_are_stocks(LLM(model, speculative_config=None), model, tiny.prompts(33, 35, 3), 8)
    assert (seen.recorded, seen.replayed) == (1, 7)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_replayed_steps_route_each_token_to_its_own_experts(name, seen, monkeypatch):
    if seen.device == "cpu":
        # Only kernels other than the reference are given the experts.
        monkeypatch.setattr(pagedllm_kernels, "reference", reference)
        pagedllm_kernels.for_device("cpu").expert_linear = lambda x, choices, part: expert_linear(x, choices, *part)
    model = architectures.build(name).to(seen.device)
    model.set_experts_implementation("eager")  # which cannot be recorded
    tiny.assert_logits_are_stocks(LLM(model, speculative_config=None), model, tiny.prompts(33, 35, 37), 6)
    assert (seen.recorded, seen.replayed) == (1, 5)


def test_overlapped_steps_give_stocks_tokens_as_requests_end_and_the_pool_grows(seen):
    model, rows = tiny.model(device=seen.device), tiny.prompts(3, 14, 30, 7, 9, 1)
    full = [tiny.solo(model, row, 40) for row in rows]
    stops = [answer[place] for answer, place in zip(full, (0, 5, 17, 39, 25, 11), strict=True)]
    llm = LLM(model, max_num_seqs=5, speculative_config=None)

    outputs = llm.generate(tiny.as_prompts(rows), [tiny.greedy(40, stop_token_ids=[stop]) for stop in stops])

    expected = [answer[: answer.index(stop) + 1] for answer, stop in zip(full, stops, strict=True)]
    assert [output.outputs[0].token_ids for output in outputs] == expected
    assert seen.replayed > 2 * seen.recorded > 0
    assert (llm.stats().pages_in_use, llm.stats().generated_tokens) == (0, sum(map(len, expected)))


def test_seeded_draws_with_drafts_and_preemption_are_those_of_eager_steps(seen):
    rows = [row * 4 for row in tiny.prompts(5, 6, 4)]
    params = SamplingParams(temperature=0.2, top_p=0.9, seed=3, max_tokens=40)
    plain = LLM(tiny.model(device=seen.device), enforce_eager=True, speculative_config=None)
    expected = [output.outputs[0].token_ids for output in plain.generate(tiny.as_prompts(rows), params)]
    assert seen.recorded == 0

    draft = {"model": tiny.model(device=seen.device)}
    llm = LLM(tiny.model(device=seen.device), kv_cache_memory_bytes=16 * tiny.PAGE_BYTES, speculative_config=draft)
    assert [output.outputs[0].token_ids for output in llm.generate(tiny.as_prompts(rows), params)] == expected
    assert min(seen.replayed, llm.stats().accepted_tokens, llm.stats().preemptions) > 0


def test_a_callers_own_loop_replays_graphs_but_records_none(seen):
    model = tiny.model(device=seen.device)
    inputs = tiny.padded(tiny.prompts(20), seen.device) | {"max_new_tokens": 6}
    scored = {"output_logits": True, "return_dict_in_generate": True}
    pagedllm.enable(model, speculative_config=None)
    tiny.assert_paged_is_stock(model, **inputs, **scored)
    assert seen.recorded == 0
    tiny.assert_paged_is_stock(model, **inputs)
    before = seen.replayed
    tiny.assert_paged_is_stock(model, **inputs, **scored)
    assert seen.replayed > before


def test_a_model_that_waits_for_the_device_runs_eagerly_with_one_warning(seen, monkeypatch):
    model = tiny.model("gpt2", seen.device)
    activation = type(model.transformer.h[0].mlp.act)
    forward = activation.forward
    monkeypatch.setattr("pagedllm.models.attach.has_user_code", lambda model: False)
    monkeypatch.setattr(activation, "forward", lambda self, x: forward(self, x) + 0 * float(x[0, 0, 0]))
    with pytest.warns(UserWarning, match="could not record") as caught:
        tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(25, 18), 5)
    assert (len(caught), seen.replayed) == (1, 0)
    torch.rand(1, device=seen.device)  # it raises if torch still takes itself to be capturing


def test_padding_does_not_reach_a_layer_that_takes_one_scale_from_all_rows(seen, monkeypatch):
    model = tiny.model("gpt2", seen.device)
    activation = type(model.transformer.h[0].mlp.act)
    forward = activation.forward
    monkeypatch.setattr("pagedllm.models.attach.has_user_code", lambda model: False)
    monkeypatch.setattr(activation, "forward", lambda self, x: forward(self, x) + 0 * x.abs().max())
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(25, 18, 20), 5)
    assert seen.replayed > 0


def test_nothing_is_recorded_while_stock_generates(seen):
    llm, other = LLM(tiny.model(device=seen.device)), tiny.model(device=seen.device)

    def meanwhile(input_ids, scores):
        llm.generate({"prompt_token_ids": [5]}, tiny.greedy(3))
        return scores

    tiny.solo(other, [5], 1, do_sample=True, logits_processor=[meanwhile])
    assert seen.recorded == 0
    meanwhile(None, None)
    assert seen.recorded > 0


def test_a_rank_with_peers_records_whatever_its_callers_are_doing(seen):
    model = attach(tiny.model(device=seen.device), Options())
    host = PeerHost(model, mock.Mock())
    host.share = lambda pending: pending
    changes = Changes(1, [], [Seating(0, Sampling(), 0, 1)], array("i", [0, 0, 0]))
    with capture_lock.no_recording():
        host.runner(Options(), 1).run(StepPlan(changes, Decodes(*(array("i", [0]) for _ in range(3))), []))()
    assert seen.recorded == 1


def test_a_broken_capture_gives_its_own_cause_and_is_followed_by_a_whole_one():
    broken, blank, collecting = mock.Mock(), mock.Mock(), []
    broken.capture_end.side_effect = RuntimeError("operation failed due to a previous error during capture")

    def work():
        collecting.append(gc.isenabled())
        if broken.capture_begin.called:
            raise RuntimeError("operation not permitted when stream is capturing")

    with (
        mock.patch.object(torch, "cuda", mock.MagicMock(**{"CUDAGraph.side_effect": [broken, blank]})) as cuda,
        mock.patch.object(torch._C, "_cuda_endAllocateToPool", create=True) as end_pool,
        mock.patch.object(capture, "_side_stream", return_value=mock.Mock(device="cpu")),
    ):
        cuda.stream.return_value.__exit__.return_value = False
        with pytest.raises(RuntimeError, match="not permitted"):
            capture.CudaRecorder().record(work)

    end_pool.assert_called_once_with(cuda.current_device(), cuda.graph_pool_handle())
    assert [name for name, *_ in blank.method_calls] == ["capture_begin", "capture_end"]
    assert [*collecting, gc.isenabled()] == [True, False, True]


def test_a_hook_runs_at_every_step(seen):
    model, calls = tiny.model(device=seen.device), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    llm = LLM(model)
    llm.generate({"prompt_token_ids": [5]}, tiny.greedy(30))
    assert seen.recorded == 0
    assert len(calls) >= 30


def test_nan_in_unused_slots_does_not_reach_a_padded_graphs_output(seen):
    model = tiny.model("qwen2", seen.device)
    with tiny.pool_of_nan():
        tiny.assert_logits_are_stocks(LLM(model, speculative_config=None), model, tiny.prompts(33, 35, 3), 8)
    assert seen.replayed > 0
