"""The main families of the sweep. `scripts/sweep` runs every type."""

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
"""


def needs(name):
    if name not in architectures.names():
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
    results = [sweep.Result("a", sweep.MATCHES), *(sweep.Result(name, sweep.REFUSED, "it is odd") for name in "bc")]

    page = sweep.document(results)

    assert "3 types (matches: 1, refused: 2)" in page
    assert "## Match\n\n`a`\n" in page
    assert "| It is odd | `b`, `c` |" in page


def test_in_bf16_a_token_that_goes_to_another_expert_is_no_fault_but_a_dropped_state_is():
    pagedllm.LLM(architectures.build("gpt_oss").bfloat16())
    with pytest.raises(pagedllm.UnsupportedError, match="cannot go on from a state"):
        pagedllm.LLM(architectures.build("jamba").bfloat16())
