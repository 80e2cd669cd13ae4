"""Every field of GenerationConfig and every parameter of generate either works or is refused by name."""

import contextlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers import DynamicCache, GenerationConfig, GenerationMixin, WatermarkingConfig

import pagedllm
import tiny
from pagedllm import UnsupportedError

TOKENIZER = tiny.tokenizer()
ROW = tiny.prompts(18)[0] * 2
ANSWER = tiny.solo(tiny.model(), ROW, 12)
IDS = torch.tensor([ROW])
ENDS = {"eos_token_id": ANSWER[3]}
BEAMS = {"num_beams": 3, **ENDS}
SAMPLED = {"do_sample": True, "return_dict_in_generate": True, "output_scores": True}
DRAFTED = {"assistant_model": tiny.model(num_hidden_layers=1)}
OTHER_WORDS = tiny.tokenizer()
OTHER_WORDS.add_tokens(["ab"])
TRANSLATED = {
    "assistant_model": tiny.model(vocab_size=tiny.VOCAB + 1),
    "tokenizer": TOKENIZER,
    "assistant_tokenizer": OTHER_WORDS,
}
STOP = next(text for token in ANSWER[2:] if (text := TOKENIZER.decode([token])).isascii())

# Name -> (a value, the other arguments that it needs). Each of these changes the result.
CHANGES_THE_RESULT = {
    "bad_words_ids": ([ANSWER[1:3]], {}),
    "begin_suppress_tokens": ([ANSWER[0]], {}),
    "bos_token_id": (9, {"inputs": None}),
    "do_sample": (True, {**SAMPLED, "do_sample": False}),
    "early_stopping": ("never", {**BEAMS, "eos_token_id": list(range(3, 100)), "length_penalty": 3.0}),
    "encoder_no_repeat_ngram_size": (1, {"encoder_repetition_penalty": 5.0}),
    "encoder_repetition_penalty": (5.0, {}),
    "eos_token_id": (ANSWER[3], {}),
    "epsilon_cutoff": (0.05, SAMPLED),
    "eta_cutoff": (0.5, SAMPLED),
    "exponential_decay_length_penalty": ((2, 3.0), {"eos_token_id": 2}),
    "forced_bos_token_id": (9, {"inputs": IDS[:, :1]}),
    "forced_eos_token_id": (9, {}),
    "generation_config": (GenerationConfig(repetition_penalty=0.3), {}),
    "guidance_scale": (3.0, {}),
    "inputs": (IDS[:, :5], {}),
    "length_penalty": (-1.0, {**BEAMS, "eos_token_id": list(range(3, 30))}),
    "logits_processor": ([lambda ids, scores: scores.roll(int(ids.sum()), -1)], {}),
    "max_length": (40, {"max_new_tokens": None}),
    "max_new_tokens": (3, {}),
    "max_time": (1e-9, {}),
    "min_length": (44, ENDS),
    "min_new_tokens": (7, ENDS),
    "min_p": (0.4, SAMPLED),
    "negative_prompt_attention_mask": (
        torch.tensor([[0, 0, 1, 0, 1]]),
        {"guidance_scale": 3.0, "negative_prompt_ids": IDS[:, :5]},
    ),
    "negative_prompt_ids": (IDS[:, :5], {"guidance_scale": 3.0}),
    "no_repeat_ngram_size": (1, {"repetition_penalty": 0.3}),
    "num_beams": (3, {}),
    "num_return_sequences": (2, BEAMS),
    "output_hidden_states": (True, {"return_dict_in_generate": True}),
    "output_logits": (True, {"return_dict_in_generate": True}),
    "output_scores": (True, {"return_dict_in_generate": True}),
    "pad_token_id": (ROW[0], {}),
    "prefix_allowed_tokens_fn": (lambda row, ids: [len(ids), len(ids) + 1], {}),
    "remove_invalid_values": (True, {**SAMPLED, "bad_words_ids": [[7]], "top_k": 0}),
    "renormalize_logits": (True, SAMPLED),
    "repetition_penalty": (0.3, {}),
    "return_dict_in_generate": (True, {}),
    "sequence_bias": ([[[9], 50.0]], {}),
    "stop_strings": ([STOP], {"tokenizer": TOKENIZER, "eos_token_id": 2}),
    "stopping_criteria": ([lambda ids, scores: ids[:, -1] == ANSWER[4]], {}),
    "suppress_tokens": (ANSWER[1:4], {}),
    "temperature": (0.3, SAMPLED),
    "top_h": (0.3, SAMPLED),
    "top_k": (3, SAMPLED),
    "top_p": (0.3, SAMPLED),
    "typical_p": (0.3, SAMPLED),
    "use_cache": (False, {"return_dict_in_generate": True}),
    "watermarking_config": (WatermarkingConfig(bias=9.0), {}),
}
# These change how stock gets there, or nothing at all for a decoder-only model.
KEEPS_THE_RESULT = {
    "assistant_confidence_threshold": (0.01, DRAFTED),
    "assistant_ensemble_weight": (0.5, DRAFTED),
    "assistant_lookbehind": (3, TRANSLATED),
    "assistant_model": (DRAFTED["assistant_model"], {}),
    "cache_config": ({"nbits": 4}, {}),
    "cache_implementation": ("static", {}),
    "compile_config": (transformers.CompileConfig(), {}),
    "decoder_start_token_id": (9, {}),
    "disable_compile": (True, {}),
    "diversity_penalty": (1.0, BEAMS),
    "max_cache_len": (99, {"cache_implementation": "static"}),
    "max_matching_ngram_size": (1, {"prompt_lookup_num_tokens": 3, "repetition_penalty": 0.3}),
    "num_assistant_tokens": (3, DRAFTED),
    "num_assistant_tokens_schedule": ("heuristic_transient", DRAFTED),
    "prefill_chunk_size": (4, {}),
    "prompt_lookup_num_tokens": (4, {"repetition_penalty": 0.3}),
    "streamer": (tiny.Recorder(), {}),
    "target_lookbehind": (3, TRANSLATED),
    "token_healing": (True, {"tokenizer": TOKENIZER, "inputs": torch.tensor([TOKENIZER.encode("a link: http:")])}),
}
REFUSED = {
    "assistant_early_exit": 1,
    "constraints": [object()],
    "continuous_batching_config": transformers.ContinuousBatchingConfig(),
    "custom_generate": lambda model, input_ids, **_: input_ids,
    "dola_layers": "high",
    "force_words_ids": [[5]],
    "low_memory": True,
    "num_beam_groups": 2,
    "output_attentions": True,
    "penalty_alpha": 0.6,
    "speculation_type": "dflash",
    "synced_gpus": True,
    "use_mtp": True,
    "token_type_ids": torch.zeros_like(IDS),
}
# Set by transformers, not by callers. Drafting on an enabled model is in test_lockstep.py.
INTERNAL = {"_commit_hash", "_from_model_config", "transformers_version", "is_assistant", "self", "kwargs"}

WORKING = CHANGES_THE_RESULT | KEEPS_THE_RESULT
KNOWN = {*vars(GenerationConfig()), *inspect.signature(GenerationMixin.generate).parameters} - INTERNAL


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def test_no_argument_is_unaccounted_for():
    assert KNOWN - WORKING.keys() - REFUSED.keys() == set()


def test_the_docs_list_every_argument_under_its_fate():
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    working, refused = (
        set(re.findall(r"`(\w+)`", page.split(f"### {title}\n")[1].split("\n#")[0])) for title in ("Working", "Refused")
    )
    assert WORKING.keys() - working == REFUSED.keys() - refused == set()


@pytest.mark.parametrize("name", sorted(WORKING.keys() & KNOWN))
def test_works(model, name):
    value, needs = WORKING[name]
    base = {"inputs": IDS, "max_new_tokens": 12, **needs}
    output = tiny.assert_paged_is_stock(model, **base | {name: value})
    if name in CHANGES_THE_RESULT:
        torch.manual_seed(0)
        with tiny.drawing(output) if base.get("do_sample") else contextlib.nullcontext():
            without = model.generate(**base)
        with pytest.raises(AssertionError):
            tiny.assert_same_output(output, without)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    model = tiny.model("gpt2")
    calls = [{name: REFUSED[name]}]
    if hasattr(GenerationConfig(), name):
        calls.append({"generation_config": GenerationConfig()})
        setattr(calls[1]["generation_config"], name, REFUSED[name])
    for call in calls:
        with pytest.raises(UnsupportedError, match=f'{name}: .*backend="auto"'):
            model.generate(IDS, max_new_tokens=3, **call, backend="paged")
    assert pagedllm.stats(model).steps == 0


@pytest.mark.parametrize("name", ["output_attentions", tiny.CACHE])
def test_under_auto_a_refused_argument_runs_on_stock_with_one_warning(name):
    model = tiny.model(attn_implementation="eager")

    def call(backend):
        value = type("Own", (DynamicCache,), {})() if name == tiny.CACHE else REFUSED[name]
        return model.generate(IDS, max_new_tokens=3, return_dict_in_generate=True, **{name: value}, backend=backend)

    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            tiny.assert_same_output(call("auto"), call("transformers"))
    assert [
        name.replace(tiny.CACHE, "past_key_values") in str(warning.message)
        for warning in caught
        if "paged" in str(warning.message)
    ] == [True]
