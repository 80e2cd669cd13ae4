"""Adapters, mixed precision and training loops."""

import subprocess
import sys

import pytest
import torch

import pagedllm
import tiny
from pagedllm import LLM, UnsupportedError

peft = pytest.importorskip("peft")

ROWS = tiny.prompts(40, 35)
CALL = {**tiny.padded(ROWS), "max_new_tokens": 12}


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"], **settings)


def perturb(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def adapted(config):
    return perturb(peft.get_peft_model(tiny.model(), config), 1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"layers_to_transform": [1]},
    ],
    ids=str,
)
def test_adapters_equal_stock(settings):
    model = adapted(lora(**settings))
    assert not torch.equal(tiny.assert_paged_is_stock(model, **CALL), tiny.model().generate(**CALL))
    tiny.assert_paged_is_stock(model, **CALL, num_beams=2)
    tiny.assert_logits_are_stocks(LLM(model), model, ROWS, 4)


def test_switching_merging_disabling_and_reloading_never_meet_a_stale_page(tmp_path):
    model = pagedllm.enable(adapted(lora()))
    adapted(lora(lora_alpha=32)).save_pretrained(tmp_path)

    def answer():
        return tiny.assert_paged_is_stock(model, **CALL).tolist()

    first = answer()
    with model.disable_adapter():
        assert answer() != first
    assert answer() == first
    model.add_adapter("second", lora())
    model.set_adapter("second")
    perturb(model, 2)
    assert answer() != first
    model.set_adapter("default")
    model.merge_adapter()
    assert answer() == first
    model.unmerge_adapter()
    model.delete_adapter("second")
    model.delete_adapter("default")
    model.load_adapter(tmp_path, "default")
    model.set_adapter("default")
    reloaded = answer()
    assert reloaded != first
    model = model.merge_and_unload()
    assert answer() == reloaded


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("rows", [ROWS[:1], ROWS], ids=["alone", "padded"])
def test_prompt_tuning_equals_stock(rows):
    model = adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))
    for seed in range(2):
        tiny.assert_paged_is_stock(perturb(model, seed), **tiny.padded(rows), max_new_tokens=12)
    with pytest.raises(UnsupportedError, match="prompt-learning"):
        LLM(model)


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize(
    ("config", "arguments", "name"),
    [
        (lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5), {}, "prefix tuning"),
        (lambda: lora(modules_to_save=["lm_head"]), {"adapter_names": ["default", "__base__"]}, "adapter_names"),
        (lambda: lora(alora_invocation_tokens=ROWS[0][-3:]), {}, "alora_invocation_tokens"),
    ],
)
def test_what_adapters_cannot_do_paged_is_refused_or_falls_back(config, arguments, name):
    model = adapted(config())
    with pytest.raises(UnsupportedError, match=name):
        model.generate(**CALL, **arguments, backend="paged")
    with pytest.warns(UserWarning, match=name):
        assert torch.equal(model.generate(**CALL, **arguments, backend="auto"), model.generate(**CALL, **arguments))


@pytest.mark.parametrize("adapter", [False, True])
def test_a_loop_of_optimiser_steps_and_generate(adapter):
    model = adapted(lora(lora_dropout=0.5)) if adapter else tiny.model(attention_dropout=0.5)
    model.gradient_checkpointing_enable()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05, fused=True)
    answers = set()
    for _ in range(4):
        output = model.train().generate(**CALL, backend="paged")
        assert torch.equal(output, model.eval().generate(**CALL))
        answers.add(str(output.tolist()))
        (-model.train()(output, labels=output).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert len(answers) == 4


def test_inference_mode_and_a_model_that_was_built_in_it():
    with torch.inference_mode():
        model = tiny.model()
        for arguments in ({}, {"num_beams": 2}):
            tiny.assert_paged_is_stock(model, **CALL, **arguments)


def first_logits(model, backend):
    rows = tiny.padded(tiny.prompts(*range(30, 46)))
    output = model.generate(**rows, max_new_tokens=1, return_dict_in_generate=True, output_logits=True, backend=backend)
    return output.logits[0]


def test_autocast_is_followed_and_its_pages_are_kept_apart():
    model = tiny.model()
    exact = first_logits(model, "transformers")
    with torch.autocast("cpu", torch.bfloat16):
        ours, stock = ((first_logits(model, backend) - exact).norm() for backend in ("paged", "transformers"))
    assert 0.05 * stock < ours < 1.1 * stock
    torch.testing.assert_close(first_logits(model, "paged"), exact, atol=2e-4, rtol=0)


def test_a_model_that_accelerate_prepared_for_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    model = tiny.model()
    exact = first_logits(model, "transformers")
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    ours, stock = ((first_logits(model, backend) - exact).norm() for backend in ("paged", "transformers"))
    assert 0.05 * stock < ours < 1.1 * stock


GRPO = """
import sys
sys.path[:0] = {path!r}
import datasets, pagedllm, tiny, torch, trl

model = pagedllm.enable(tiny.model(eos_token_id=2))
before = model.lm_head.weight.clone()
trainer = trl.GRPOTrainer(
    model=model,
    processing_class=tiny.tokenizer(),
    reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
    train_dataset=datasets.Dataset.from_dict(dict(prompt=["A prompt of more than one page", "And another"] * 4)),
    args=trl.GRPOConfig(
        {output!r}, max_steps=2, per_device_train_batch_size=8, num_generations=4, max_completion_length=9,
        learning_rate=0.01, use_cpu=True, report_to=[], save_strategy="no",
    ),
)
registry, builds = pagedllm.engine.lifecycle.registry, []
registry.judge = lambda *given, judge=registry.judge: builds.append(1) or judge(*given)
trainer.train()
assert len(builds) == 1, builds
stats = pagedllm.stats(model)
assert (stats.peak_running, stats.steps >= 18) == (8, True), stats
assert not torch.equal(model.lm_head.weight, before)
"""


@pytest.mark.slow
def test_a_grpo_trainer_generates_on_the_engine(tmp_path):
    script = GRPO.format(path=sys.path, output=str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "stock transformers" not in done.stderr
