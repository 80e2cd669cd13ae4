import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from accelerate.hooks import attach_execution_device_hook
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.llama.modeling_llama import LlamaMLP

import architectures
import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError, UnsupportedError
from pagedllm.engine.lifecycle import registry
from pagedllm.models.programs import tracing
from pagedllm_kernels.cpu import Decoder
from pagedllm_kernels.program import Attend, Call

pytestmark = pytest.mark.usefixtures("two_threads")

ROWS = tiny.prompts(1, 30, 150)


def trained(family="llama", **changes):
    """Norm weights and biases start as ones and zeros, which would hide a kernel that ignored them."""
    model = tiny.model(family, **changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def programs_run(model, rows=ROWS):
    """Those of one step, in a call that matched stock."""
    llm = LLM(model)
    with mock.patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as run:
        tiny.assert_logits_are_stocks(llm, model, rows, 8)
    return [call.args[0]._program for call in run.call_args_list[: run.call_count // llm.stats().steps]]


def layers_in(programs):
    return [count for program in programs if (count := sum(isinstance(step, Attend) for step in program.steps))]


def left_to_torch(programs):
    return {step.name.partition(",")[0] for program in programs for step in program.steps if isinstance(step, Call)}


def paged(model):
    return registry.attachment(model).engine(model).model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("qwen2", {}),
        ("gemma", {"head_dim": 24}),
        ("gemma2", {}),
        ("gemma3_text", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("cohere", {}),
        ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_all_layers_and_the_last_norm_run_as_one_program(family, changes):
    programs = programs_run(trained(family, **changes))
    assert (len(programs), layers_in(programs), left_to_torch(programs)) == (1, [2], set())


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_recurrent_layers_are_part_of_the_program(name):
    programs = programs_run(architectures.build(name), tiny.prompts(1, 2, 40))
    assert (len(programs), left_to_torch(programs)) == (1, set())


def test_layers_that_a_device_map_has_placed_are_fused():
    model = trained()
    attach_execution_device_hook(model, "cpu")
    programs = programs_run(model)
    assert (layers_in(programs), left_to_torch(programs)) == ([2], set())


def test_a_layer_with_a_hook_stays_as_it_is():
    model = trained(num_hidden_layers=4)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 1.001)
    assert layers_in(programs_run(pagedllm.enable(model, per_token_hooks=True))) == [1, 2]
    assert paged(model).report.unfused == {"model.layers.1": "mlp.up_proj has a hook, remote code or code of your own"}


@pytest.mark.parametrize(
    ("activation", "left"),
    [
        (nn.Mish(), {"mish"}),
        (nn.ReLU(inplace=True), set()),
        (nn.Softplus(beta=2), set()),
        (nn.Softplus(threshold=1), {"softplus"}),
        (nn.Hardtanh(inplace=True), {"mlp"}),
        (nn.Sequential(nn.Softmax(-1), nn.RMSNorm(96, 1e-3), nn.Tanh()), set()),
        (nn.PReLU(), {"_prelu_kernel"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_the_vocabulary_lacks_runs_as_torch_inside_the_program(activation, left):
    model = trained()
    model.model.layers[0].mlp.act_fn = activation
    programs = programs_run(model)
    assert (layers_in(programs), left_to_torch(programs)) == ([2], left)


def test_a_linear_that_the_kernels_cannot_read_leaves_its_neighbours_fused():
    model = trained(intermediate_size=100)
    nn.utils.parametrizations.weight_norm(model.model.layers[0].self_attn.o_proj)
    programs = programs_run(model)
    assert (layers_in(programs), left_to_torch(programs)) == ([2], {"mm", "self_attn.o_proj"})


def changed(forward, home="transformers.future"):
    """With an MLP of a new class, which by default counts as transformers' own."""
    names = {"__name__": home, "torch": torch, "LlamaMLP": LlamaMLP}
    exec(f"class Changed(LlamaMLP):\n def forward(self, x):\n  y = LlamaMLP.forward(self, x)\n  {forward}", names)
    model = trained()
    model.model.layers[1].mlp.__class__ = names["Changed"]
    return model


@pytest.mark.parametrize(
    "forward",
    [
        "return y * 2 if x.abs().max() > 1e9 else y",
        "return torch.tensor(y.tolist()) * 2",
        "return torch.from_numpy(y.detach().numpy() * 2)",
        "y.detach().numpy()[:] *= 2; return y",
        "y[y > 1] = 1; return y",
        "y[(y > 1).nonzero(as_tuple=True)] = 1; return y",
        "return y * (y.double() + 1e9 - 1e9 > 0)",
        "return y.view(torch.int32).bitwise_and(-16).view(torch.float32)",
    ],
)
def test_code_that_goes_by_values_is_run_and_not_replayed(forward):
    programs = programs_run(changed(forward))
    assert layers_in(programs) == [2]
    assert left_to_torch(programs)


@pytest.mark.parametrize(
    "forward",
    [
        "z = y.unflatten(-1, (-1, 2)); z[..., 0] += z[..., 1]; return y",
        "z = y.clone(); y.mul_(3); return z + y.flip(-1).roll(3, -1)",
        "y[..., :5] = 0.5; y[..., 7:9].copy_(x[..., :2]); return y",
        "return y.masked_fill(y >= x, -1).clamp(-2, 2) + y.amax(-1, keepdim=True)",
        "self.mean = y.mean(1); return y / y.norm(dim=-1, keepdim=True)",
        "return y.scatter(-1, y.topk(3).indices, 0) * torch.tensor(0.5)",
    ],
)
def test_writes_through_views_are_followed(forward):
    programs = programs_run(changed(forward))
    assert (layers_in(programs), left_to_torch(programs)) == ([2], set())


def test_a_layer_whose_code_keeps_numbers_in_python_is_not_fused():
    model = changed("self.calls = getattr(self, 'calls', 0) + 1; return y")
    assert layers_in(programs_run(model)) == [1]


def test_counts_that_a_router_gives_python_are_not_taken_as_constants():
    model = architectures.build("jetmoe")
    assert layers_in(programs_run(model, tiny.prompts(1, 20))) == []
    assert not any(choice.failed for choice in paged(model).choices)


def test_code_that_writes_to_a_buffer_still_does():
    model = changed("self.calls += 1; return y")
    model.model.layers[1].mlp.register_buffer("calls", torch.zeros(()))
    llm = LLM(model)
    llm.generate(tiny.as_prompts(ROWS), tiny.greedy(1))
    assert "model.layers.1.mlp" in paged(model).report.in_torch


@pytest.mark.parametrize("forward", ["y + 1e-6 * y.roll(1, 1)", "y + 1e-6 * y.mean(1, keepdim=True)"])
def test_mixing_tokens_too_slightly_for_a_trial_is_refused(forward):
    with pytest.raises(UnsupportedError, match=r"model\.layers\.1 mixes tokens"):
        LLM(changed(f"return {forward}"))


@pytest.mark.parametrize(
    "forward",
    [
        "torch.nn.functional.pad(y, (0, 0, 1, -1))",
        "y.cummax(1).values",
        "y.flip(1).cumsum(1).flip(1)",
        "y.std(1, keepdim=True) * bool(y.any())",
    ],
)
def test_mixing_in_an_op_that_is_left_to_torch_is_refused_in_half_precision(forward):
    with pytest.raises(UnsupportedError, match="mixes tokens"):
        LLM(changed(f"return y + 0.02 * {forward}").bfloat16())


def test_remote_code_is_not_replayed_since_it_may_go_by_anything():
    model = changed("return y * self.gain * (1.5 if x.shape[1] > 400 else 1)", home="transformers_modules.remote")
    kind = type(model.model.layers[1].mlp)
    kind.gain = 1.0
    assert layers_in(programs_run(model, tiny.prompts(5))) == [1]
    kind.gain = 0.5
    tiny.assert_logits_are_stocks(LLM(model), model, tiny.prompts(450, seed=1), 1)


def test_layers_are_not_fused_where_your_own_code_calls_them():
    model = trained()
    model.model.__class__ = type("Own", (type(model.model),), {"__module__": __name__})
    assert programs_run(model) == []


def test_a_function_of_your_own_on_a_module_unfuses_only_its_layer():
    model = trained(num_hidden_layers=3)
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = lambda x: x.tanh()
    assert layers_in(programs_run(model)) == [2]


@pytest.mark.parametrize(("family", "experts"), [("mixtral", 8), ("mixtral", 130), ("phimoe", 8)])
def test_a_router_whose_scores_are_equal_picks_stocks_experts(family, experts):
    model = trained(family, num_local_experts=experts, intermediate_size=16)
    for name, parameter in model.named_parameters():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            parameter.data.zero_()
    programs = programs_run(model, tiny.prompts(1, 9))
    assert (layers_in(programs), left_to_torch(programs)) == ([2], set())


def test_a_head_that_peft_trains_keeps_the_model_invariant():
    model = get_peft_model(trained(), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    assert paged(model.get_base_model()).invariant


def test_a_layer_is_fused_as_it_is_and_not_as_its_name_says(monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", modeling_cohere.rotate_half)
    assert layers_in(programs_run(trained())) == [2]


def test_a_program_that_fails_the_trial_is_not_used(monkeypatch):
    run = Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda *given: [2 * output for output in run(*given)])
    with pytest.warns(UserWarning, match="fused layers .now the model's own code.*off stock's"):
        assert programs_run(trained()) == []


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_optimiser_step_on_an_adapter_needs_no_new_trace(settings):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    model = get_peft_model(trained(), config)
    optimiser = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)
    inputs = {**tiny.padded(ROWS[:2]), "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    before = tiny.assert_paged_is_stock(model, **inputs)
    report = paged(model.get_base_model()).report
    assert report.programs
    assert (report.in_torch, report.unfused) == ({}, {})

    model(input_ids=before.sequences, labels=before.sequences).loss.backward()
    optimiser.step()
    with mock.patch.object(tracing, "trace", side_effect=tracing.trace) as trace:
        after = tiny.assert_paged_is_stock(model, **inputs)
    assert not trace.called
    assert not torch.allclose(after.logits[0], before.logits[0], atol=0.01)


def test_a_model_that_was_made_in_inference_mode_is_fused():
    with torch.inference_mode():
        model = trained("gemma2")
        assert left_to_torch(programs := programs_run(model)) == set()
    assert layers_in(programs) == [2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_converting_the_model_under_a_request_fails_it_cleanly(dtype):
    model = trained().to(dtype)
    llm = LLM(model)
    with gate() as held, ThreadPoolExecutor(1) as thread:
        call = thread.submit(llm.generate, {"prompt_token_ids": [5]})
        assert held.reached.wait(30)
        model.bfloat16()
        held.opened.set()
        with pytest.raises(EngineError, match="converted"):
            call.result()


def with_lora():
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(trained(), config).get_base_model()


KINDS = {
    "llama": lambda: trained(intermediate_size=720),
    "gemma3": lambda: trained("gemma3_text", intermediate_size=720, final_logit_softcapping=30.0),
    "gpt2": lambda: trained("gpt2"),
    "experts": lambda: trained("qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32),
    "hybrid": lambda: architectures.build("qwen3_5_text"),
    "lora": with_lora,
}


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, torch.bfloat16) for kind in KINDS), ("llama", torch.float32), ("llama", torch.float16)],
    ids=str,
)
def test_logits_have_the_same_bits_alone_batched_chunked_and_cached(kind, dtype, device):
    def scores(rows, **options):
        # It is the default on a CPU.
        options |= {"max_model_len": 512} | ({} if device == "cpu" else {"batch_invariant": True})
        llm = LLM(own := copy.deepcopy(model), **options)
        outputs = llm.generate(tiny.as_prompts(rows), params)
        assert paged(own).invariant
        return tiny.table(outputs[-1].outputs[0].logprobs), outputs[-1].num_cached_tokens

    model = KINDS[kind]().to(device, dtype)
    params, rows = tiny.greedy(6, logprobs=tiny.VOCAB), tiny.prompts(*range(1, 20), 45, shared=290)
    alone, _ = scores(rows[-1:])
    crowded, cached = scores(rows, max_num_batched_tokens=100)
    assert cached > 0 or kind == "hybrid"
    assert torch.equal(crowded, alone)


def test_batch_invariant_is_refused_where_a_sum_is_left_to_torch():
    with pytest.raises(UnsupportedError, match=r"batch_invariant.*model\.layers\.0\.mm is left to torch"):
        LLM(tiny.model(intermediate_size=100), batch_invariant=True)
