"""Every field of a model's `generation_config` works as on stock, or is refused by name."""

import pytest
import transformers
from transformers import GenerationConfig

import tiny
from pagedllm import LLM, InvalidRequestError, UnsupportedError
from pagedllm.frameworks import LazyModel, check_decoding
from pagedllm.text import settings

ROW = tiny.prompts(9)[0] * 2
ANSWER = tiny.solo(tiny.model(), ROW, 12)
ENDS = {"eos_token_id": ANSWER[3]}
STOP = next(text for token in ANSWER[2:] if (text := tiny.tokenizer().decode([token])).isascii())

# Name -> (a value that changes a greedy answer, the other fields that it needs).
GREEDY = {
    "bad_words_ids": ([ANSWER[1:3], [ANSWER[0]]], {}),
    "begin_suppress_tokens": ([ANSWER[0]], {}),
    "eos_token_id": (ANSWER[3], {}),
    "max_length": (len(ROW) + 30, {"max_new_tokens": None}),
    "max_new_tokens": (3, {"max_length": 40}),
    "min_length": (len(ROW) + 7, ENDS),
    "min_new_tokens": (7, ENDS),
    "no_repeat_ngram_size": (1, {"repetition_penalty": 0.3}),
    "repetition_penalty": (0.3, {}),
    "sequence_bias": ([[[9], 50.0]], {}),
    "stop_strings": ([STOP], {"eos_token_id": tiny.EOS}),
    "suppress_tokens": (ANSWER[1:4], {}),
}
SAMPLED = {
    "do_sample": {"top_k": 6},
    "temperature": {"temperature": 0.01},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.2},
    "min_p": {"min_p": 0.3, "top_p": 0.4},  # stock applies these two in the other order than vLLM
    "typical_p": {"typical_p": 0.15},
    "num_return_sequences": {"top_k": 2},
}
REFUSED = {
    "constraints": [object()],
    "dola_layers": "high",
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.5,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "exponential_decay_length_penalty": (2, 3.0),
    "force_words_ids": [[5]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "guidance_scale": 3.0,
    "max_time": 1.0,
    "num_beam_groups": 2,
    "num_beams": 2,
    "penalty_alpha": 0.6,
    "remove_invalid_values": True,
    "token_healing": True,
    "top_h": 0.3,
    "watermarking_config": transformers.WatermarkingConfig(),
}
# Stock gives the same tokens with these.
HARMLESS = {
    "bos_token_id": 9,
    "cache_implementation": "dynamic",
    "decoder_start_token_id": 9,
    "disable_compile": True,
    "diversity_penalty": 1.0,
    "early_stopping": True,
    "length_penalty": 3.0,
    "max_matching_ngram_size": 1,
    "output_logits": True,
    "output_scores": True,
    "pad_token_id": 77,
    "prompt_lookup_num_tokens": 3,
    "renormalize_logits": True,
}
# These need an assistant, another cache, a compiler or a returned dict.
ABOUT_STOCKS_LOOP = {
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight", "assistant_lookbehind"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind", "use_mtp"),
    *("speculation_type", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory", "compile_config"),
    *("continuous_batching_config", "output_attentions", "output_hidden_states", "return_dict_in_generate"),
    *("transformers_version", "use_cache"),
}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, tiny.tokenizer())


def configure(model, **fields):
    model.generation_config = GenerationConfig(max_new_tokens=12, pad_token_id=tiny.PAD)
    vars(model.generation_config).update(fields)


def ours(llm):
    return [answer.token_ids for answer in llm.generate({"prompt_token_ids": ROW})[0].outputs]


def stocks(model, **more):
    return model.generate(**tiny.padded([ROW]), tokenizer=tiny.tokenizer(), backend="transformers", **more)


def test_no_field_is_unaccounted_for():
    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    assert fields - {*GREEDY, *SAMPLED, *REFUSED, *HARMLESS, *ABOUT_STOCKS_LOOP} == set()


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_answer_is_stocks(llm, model, name):
    value, needs = GREEDY[name]
    configure(model, **needs)
    without = ours(llm)
    configure(model, **needs, **{name: value})
    assert ours(llm) == stocks(model)[:, len(ROW) :].tolist() != without


def test_min_new_tokens_does_not_hold_back_a_stop_string_but_min_tokens_does(llm, model):
    configure(model, eos_token_id=tiny.EOS, stop_strings=[STOP], min_new_tokens=12)
    stopped = stocks(model)[:, len(ROW) :].tolist()
    assert len(stopped[0]) < 12
    assert ours(llm) == stopped
    for layers, expected in [
        ([], stopped[0]),
        ([{"min_tokens": 12}], ANSWER),
        ([{"min_tokens": 12}, {"min_new_tokens": 12}], stopped[0]),
    ]:
        (output,) = llm.generate({"prompt_token_ids": ROW}, LazyModel(llm).params(*layers))
        assert output.outputs[0].token_ids == expected


@pytest.mark.parametrize("name", SAMPLED)
def test_sampling_draws_from_the_tokens_that_stock_keeps(llm, model, name):
    configure(model, do_sample=True, max_new_tokens=1, **SAMPLED[name])
    chances = stocks(model, return_dict_in_generate=True, output_scores=True).scores[0][0].softmax(-1)
    model.generation_config.num_return_sequences = 300
    transformers.set_seed(0)
    assert {token for (token,) in ours(llm)} == set((chances > 1e-4).nonzero()[:, 0].tolist())


def test_harmless_fields_change_nothing(llm, model):
    configure(model, **HARMLESS, epsilon_cutoff=0.1)  # which only sampling heeds
    assert ours(llm) == stocks(model)[:, len(ROW) :].tolist() == [ANSWER]


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_by_name_at_every_entry_point(llm, model, name):
    configure(model, do_sample=True, **{name: REFUSED[name]})
    with pytest.raises(UnsupportedError, match=f"{name}=.*generation_config. Pass SamplingParams"):
        ours(llm)
    if name != "num_beams":  # the frameworks' classes give that to stock's own search
        with pytest.raises(UnsupportedError, match=f"{name}=.*Pass {name}="):
            LazyModel(llm).params()
    assert llm.generate({"prompt_token_ids": ROW}, tiny.greedy(12))[0].outputs[0].token_ids == ANSWER


def test_a_field_of_a_newer_transformers_is_refused(llm, model, monkeypatch):
    monkeypatch.setattr(settings, "_CONFIG_NAMES", settings._CONFIG_NAMES | {"top_z"})
    configure(model, top_z=3)
    with pytest.raises(UnsupportedError, match="top_z=3"):
        ours(llm)


def test_a_prompt_must_be_shorter_than_max_length(llm, model):
    configure(model, max_new_tokens=None, max_length=len(ROW))
    with pytest.raises(InvalidRequestError, match="max_length is 18"):
        ours(llm)


def test_frameworks_take_the_three_vocabularies(llm, model):
    configure(model, suppress_tokens=[4])
    params = LazyModel(llm).params({"bad_words_ids": [[5, 6]], "max_completion_tokens": 7}, {"logit_bias": {"8": 2}})
    assert (params.suppress_tokens, params.bad_words_ids) == ([4], [[5, 6]])
    assert (params.max_tokens, params.logit_bias) == (7, {8: 2.0})
    with pytest.raises(InvalidRequestError, match="no decoding setting longest"):
        check_decoding({"longest": 9})
