"""Random combinations of generate's arguments, against stock."""

import functools

import pytest
import torch

import pagedllm
import tiny

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

TOKENIZER = tiny.tokenizer()
SCORED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@functools.cache
def model_of(family, layers=2):
    return tiny.model(family, **({} if layers == 2 else {"num_hidden_layers": layers}))


def favour_history(input_ids, scores):
    return scores.scatter_add(1, input_ids[:, -3:], torch.ones_like(scores[:, :3]))


EXTRAS = st.fixed_dictionaries(
    {},
    optional={
        "eos_token_id": st.sampled_from([2, list(range(3, 20)), list(range(100, 160))]),
        "pad_token_id": st.sampled_from([None, 7]),
        "min_new_tokens": st.integers(1, 6),
        "repetition_penalty": st.sampled_from([0.4, 1.6]),
        "stop_strings": st.just(list("aeiouAEIOU012345")),
        "use_cache": st.just(True),
    },
)
LOCKSTEP_EXTRAS = st.fixed_dictionaries(
    {},
    optional={
        "no_repeat_ngram_size": st.integers(1, 3),
        "suppress_tokens": st.just(list(range(30, 90))),
        "forced_eos_token_id": st.just(2),
        "logits_processor": st.just([favour_history]),
        "stopping_criteria": st.just([lambda ids, scores: ids[:, -1] % 13 == 0]),
        "prefix_allowed_tokens_fn": st.just(lambda row, ids: list(range(2 + int(ids.sum()) % 2, 200, 2))),
    },
)
MODES = st.sampled_from(
    [
        {},
        {"return_dict_in_generate": True},
        SCORED,
        {"num_beams": 3},
        {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.5, **SCORED},
        {"num_beams": 2, "do_sample": True, "top_k": 0},
        {"do_sample": True, "num_return_sequences": 2, "top_p": 0.8, **SCORED},
        {"guidance_scale": 1.5},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "draft"},
        {"inputs_embeds": "alone"},
        {"inputs_embeds": "beside", "num_beams": 2},
    ]
)
OPTIONS = st.fixed_dictionaries(
    {
        "max_num_seqs": st.sampled_from([2, 256]),
        "max_num_batched_tokens": st.sampled_from([5, 512]),
        "kv_cache_memory_bytes": st.sampled_from([12 * tiny.PAGE_BYTES, 2**24]),
        "enable_prefix_caching": st.booleans(),
    }
)


@pytest.mark.filterwarnings("ignore")
@hypothesis.settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(
    family=st.sampled_from(["llama", "gemma2", "gpt2"]),
    lengths=st.lists(st.integers(1, 34), min_size=1, max_size=3),
    shared=st.sampled_from([0, 20]),
    max_new_tokens=st.integers(6, 20),
    mode=MODES,
    extras=EXTRAS,
    more=st.just({}) | LOCKSTEP_EXTRAS,
    options=OPTIONS,
)
def test_any_combination_equals_stock(family, lengths, shared, max_new_tokens, mode, extras, more, options):
    model = pagedllm.enable(model_of(family), **options)
    drafted = "assistant_model" in mode or "prompt_lookup_num_tokens" in mode
    call = tiny.padded(tiny.prompts(*lengths[: 1 if drafted else None], shared=shared)) | mode | extras | more
    if "stop_strings" in call:
        call["tokenizer"] = TOKENIZER
    if "assistant_model" in call:
        call["assistant_model"] = model_of("llama", layers=1)
    if "inputs_embeds" in call:
        ids = call.pop("input_ids") if call["inputs_embeds"] == "alone" else call["input_ids"]
        call["inputs_embeds"] = model.get_input_embeddings()(ids).detach() * 1.5

    try:
        model.generate(**call, max_new_tokens=max_new_tokens, backend="transformers")
    except (ValueError, RuntimeError, TypeError, IndexError):
        hypothesis.reject()  # stock has no answer to compare with
    tiny.assert_paged_is_stock(model, **call, max_new_tokens=max_new_tokens)
