import functools
import inspect
import warnings

import pytest
import torch
from transformers import GenerationConfig, GenerationMixin, T5Config, T5ForConditionalGeneration

import pagedllm
import tiny
from pagedllm import InvalidRequestError, Stats, UnsupportedError
from pagedllm.engine.lifecycle import registry

CALL = {**tiny.padded(tiny.prompts(5, 9)), "max_new_tokens": 4}


def ran_paged(model, **arguments):
    before = pagedllm.stats(model).steps
    model.generate(**CALL, **arguments)
    return pagedllm.stats(model).steps > before


def test_which_backend_a_call_gets():
    model = tiny.model()
    assert not ran_paged(model)
    assert pagedllm.stats(model) == Stats()
    assert ran_paged(model, backend="auto")
    assert ran_paged(model, generation_config=GenerationConfig(backend="paged"))
    assert not ran_paged(model)

    assert pagedllm.enable(model) is model
    assert ran_paged(model)
    assert not ran_paged(model, backend="transformers")

    pagedllm.disable(model)
    assert not ran_paged(model)
    assert ran_paged(model, backend="paged")


def test_auto_falls_back_with_one_warning_for_each_cause():
    model = pagedllm.enable(tiny.model("openai-gpt"))
    with pytest.warns(UserWarning, match="OpenAIGPTLMHeadModel.*stock transformers") as caught:
        output = model.generate(**CALL)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert torch.equal(model.generate(**CALL), output)
    assert torch.equal(model.generate(**CALL, backend="transformers"), output)


def test_a_streamer_gets_the_prompt_once_when_a_call_falls_back():
    model = pagedllm.enable(tiny.model(), max_model_len=8)
    streamer = tiny.Recorder()
    with pytest.warns(UserWarning, match="max_model_len"):
        output = model.generate(torch.full((1, 9), 5), max_new_tokens=3, streamer=streamer)
    assert streamer.calls == [[[5] * 9], *([token] for token in output[0, 9:].tolist()), "end"]


def test_an_encoder_decoder_model_is_refused_or_falls_back():
    config = T5Config(vocab_size=tiny.VOCAB, d_model=16, d_kv=8, d_ff=16, num_layers=1, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    with pytest.raises(UnsupportedError, match=r"T5ForConditionalGeneration.*encoder-decoder"):
        model.generate(**CALL, backend="paged")
    with pytest.warns(UserWarning, match="encoder-decoder"):
        assert torch.equal(model.generate(**CALL, backend="auto"), model.generate(**CALL))


@pytest.mark.parametrize("arguments", [{}, {"do_sample": True}, {"num_beams": 2, "output_attentions": False}], ids=str)
def test_without_a_backend_a_call_is_stocks_to_the_last_draw(arguments):
    model = tiny.model()
    outcomes = []
    for generate in (type(model).generate, type(model).generate.__wrapped__):
        torch.manual_seed(0)
        outcomes.append(
            (generate(model, **CALL, **arguments).tolist(), torch.rand(1).item(), inspect.signature(generate))
        )
    assert outcomes[0] == outcomes[1]
    assert registry.find(model) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[5], [tiny.VOCAB]])}, "row 1 .*token id 259.*vocabulary of 259"),
        ({"input_ids": torch.tensor([[-1]])}, "token id -1"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.long)}, "row 0 .*empty"),
        ({"input_ids": torch.tensor([[5], [6]]), "attention_mask": torch.tensor([[1], [0]])}, "row 1 .*empty"),
        ({"input_ids": torch.full((1, 70), 5)}, "70 tokens, but max_model_len is 64"),
        ({"input_ids": torch.full((1, 62), 5)}, "62 tokens and may add 4, but max_model_len is 64"),
        ({"input_ids": torch.tensor([[5, 6]]), "attention_mask": torch.tensor([[0, 1, 1]])}, "mask has shape"),
        ({"input_ids": torch.tensor([[5], [tiny.VOCAB]]), "num_beams": 2}, "token id 259"),
        ({"input_ids": torch.full((1, 62), 5), "num_beams": 2}, "62 tokens and may add 4"),
        ({"inputs_embeds": torch.zeros(1, 3, 7)}, r"inputs_embeds must be .*64\]"),
        ({"input_ids": torch.tensor([[5]]), "position_ids": torch.tensor([[99]])}, "position_ids run from 99"),
        ({"input_ids": torch.tensor([[5]]), "backend": "vllm"}, "backend must be .*'vllm'"),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(arguments, message):
    model = tiny.model("gpt2", max_position_embeddings=64)
    with pytest.raises(InvalidRequestError, match=message):
        model.generate(**{"backend": "paged", **arguments}, max_new_tokens=4)
    tiny.assert_paged_is_stock(model, **CALL)


def test_a_misspelt_argument_gets_stocks_error():
    with pytest.raises(ValueError, match=r"not used by the model.*max_tokns"):
        tiny.model().generate(**CALL, max_tokns=3, backend="paged")


@pytest.mark.parametrize(
    "option",
    [
        {"max_num_seqs": 0},
        {"max_num_batched_tokens": 1.5},
        {"gpu_memory_utilization": 90},
        {"block_size": 12},
        {"enable_prefix_caching": "no"},
        {"kv_cache_memory_bytes": -1},
        {"swap_space": 4},
    ],
    ids=str,
)
def test_an_impossible_option_is_named_and_changes_nothing(option):
    model = tiny.model()
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        pagedllm.enable(model, **option)
    assert not ran_paged(model)


IDS = CALL["input_ids"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"attention_mask": 2 * CALL["attention_mask"]}, "other than 0 and 1"),
        ({"attention_mask": torch.tensor([[0] * 9, [1] * 9])}, "row 0 of the input is empty"),
        ({"position_ids": torch.arange(9).repeat(2, 1) % 4, "use_cache": False}, "use_cache=False"),
        ({"guidance_scale": 2.0, "negative_prompt_ids": IDS.repeat(1, 3)}, "row 0 of negative_prompt_ids"),
        (
            {
                "guidance_scale": 2.0,
                "negative_prompt_ids": IDS,
                "negative_prompt_attention_mask": CALL["attention_mask"].flip(1),
            },
            "right-padded negative",
        ),
        (
            {"input_ids": IDS[1:], "attention_mask": None, "max_new_tokens": 15, "prompt_lookup_num_tokens": 2},
            "may add 15",
        ),
    ],
    ids=range(7),
)
def test_auto_hands_a_call_to_stock_before_any_of_the_users_code_has_run(arguments, cause):
    model = pagedllm.enable(tiny.model(), max_model_len=20)

    def run(backend):
        seen = []
        output = model.generate(
            **CALL | arguments, logits_processor=[lambda _, s: seen.append(1) or s], backend=backend
        )
        return output.tolist(), len(seen)

    with pytest.warns(UserWarning, match=cause):
        assert run("auto") == run("transformers")


def test_a_patch_of_transformers_own_loop_is_not_skipped(monkeypatch):
    stock = GenerationMixin._sample
    monkeypatch.setattr(GenerationMixin, "_sample", functools.wraps(stock)(lambda *a, **k: stock(*a, **k).flip(-1)))
    with pytest.raises(UnsupportedError, match="its own _sample"):
        tiny.model().generate(**CALL, backend="paged")
