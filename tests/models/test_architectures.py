"""The main families of the sweep. `scripts/sweep` runs every type."""

import gc
import weakref

import pytest
import torch

import architectures
import pagedllm
import sweep
import tiny

FAMILIES = """
    bloom deepseek_v3 gemma gemma2:softcap gemma3 gemma3n_text:shared_kv gemma4 gemma4_text:shared_kv glm4
    glm4_moe gpt2 gpt_neox gpt_oss granite granitemoehybrid lfm2 llama llama:dynamic llama4:multimodal mistral
    mistral3:multimodal mixtral mpt olmo2 olmo3 opt phi phi3:longrope qwen2 qwen2_moe qwen3 qwen3_5:multimodal
    qwen3_5_moe qwen3_moe qwen3_next
    gemma3+images gemma4+images idefics3+images internvl+images llava+images mistral3+images
    qwen2_5_vl+images qwen3_5+images qwen3_vl+images
"""


def needs(name):
    if name not in sweep.names():
        pytest.skip(f"this transformers has no {name}")


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_main_family_gives_stocks_logits(name):
    needs(name)

    result = sweep.run(name)

    assert result.verdict == sweep.MATCHES, result.detail


@pytest.mark.parametrize("name", ["deepseek_v32", "openai-gpt", "rwkv"])
def test_a_model_that_cannot_be_paged_is_refused_and_falls_back(name):
    needs(name)
    model = architectures.build(name)
    arguments = {**tiny.padded(tiny.prompts(30, 30)), "max_new_tokens": 3}
    expected = model.generate(**arguments, backend="transformers")

    with pytest.raises(pagedllm.UnsupportedError):
        model.generate(**arguments, backend="paged")

    assert torch.equal(model.generate(**arguments, backend="auto"), expected)
    assert pagedllm.stats(model).steps == 0


def test_the_sweep_fails_an_engine_that_drops_the_window(monkeypatch, capsys):
    def without_window(model, **options):
        model.config.sliding_window = None
        return pagedllm.LLM(model, **options)

    monkeypatch.setattr(sweep, "LLM", without_window)

    assert sweep.main(["mistral"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_sweep_goes_on_after_a_crash_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "LLM", lambda model, **options: 1 / 0)

    assert sweep.main(["llama", "gpt2"]) == 1
    assert capsys.readouterr().out.count("CRASHED: ZeroDivisionError") == 2


def test_the_page_lists_matches_and_groups_refusals_by_cause():
    results = [sweep.Result("a", sweep.MATCHES, fusion=sweep.WHOLE), sweep.Result("d+images", sweep.MATCHES)]

    page = sweep.document([*results, *(sweep.Result(name, sweep.REFUSED, "it is odd") for name in "bc")])

    assert "3 types (matches: 1, refused: 2, fused: 1)" in page
    assert "### Fused\n\n`a`\n" in page
    assert "### Match\n\n`d`\n" in page
    assert "| It is odd | `b`, `c` |" in page


def test_in_bf16_a_token_that_goes_to_another_expert_is_no_fault_but_a_dropped_state_is():
    pagedllm.LLM(architectures.build("gpt_oss").bfloat16())
    with pytest.raises(pagedllm.UnsupportedError, match="cannot go on from a state"):
        pagedllm.LLM(architectures.build("jamba").bfloat16())


@pytest.mark.parametrize("name", ["lfm2", "mpt"])
def test_gaps_in_the_mask_are_refused_where_stock_would_count_them(name):
    model, inputs = architectures.build(name), tiny.padded(tiny.prompts(9, 9))
    inputs["attention_mask"][0, 5] = 0
    with pytest.raises(pagedllm.UnsupportedError, match="gaps in attention_mask"):
        model.generate(**inputs, max_new_tokens=2, backend="paged")


def test_llama_4s_temperature_goes_by_the_place_whatever_the_positions_are():
    inputs = {**tiny.padded(tiny.prompts(21, 21)), "position_ids": torch.arange(30, 51).repeat(2, 1)}
    tiny.assert_paged_is_stock(
        architectures.build("llama4_text"), **inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )


def test_guidance_runs_on_a_model_whose_config_turns_the_cache_off():
    inputs = {**tiny.padded(tiny.prompts(9)), "negative_prompt_ids": torch.tensor([[7, 8, 9]])}
    tiny.assert_paged_is_stock(architectures.build("mpt"), **inputs, max_new_tokens=4, guidance_scale=3.0)


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoehybrid"])
def test_a_deleted_model_is_freed_without_the_collector(name):
    model = architectures.build(name)
    weights = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        model.generate(**tiny.padded(tiny.prompts(3)), max_new_tokens=2, backend="paged")
        del model
        tiny.eventually(lambda: all(weight() is None for weight in weights))
    finally:
        gc.enable()
