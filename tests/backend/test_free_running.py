import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, set_seed

import pagedllm
import tiny

ROWS = tiny.prompts(3, 17, 33, 16)
INPUTS = tiny.padded(ROWS)


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def ends(model):
    """End tokens that stop the first three rows early, at different places."""
    return [tiny.solo(model, row, 9)[place] for row, place in zip(ROWS, (2, 5, 8), strict=False)]


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_padded_batch_equals_stock(family, device):
    tiny.assert_paged_is_stock(tiny.model(family, device), **tiny.padded(ROWS, device), max_new_tokens=30)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_length": 41},
        {"max_new_tokens": 1},
        {"max_new_tokens": 20, "pad_token_id": 77},
        {"max_new_tokens": 20, "pad_token_id": None},
        {"max_new_tokens": 20, "min_new_tokens": 6},
        {"max_new_tokens": 20, "min_length": 39},
        {"max_new_tokens": 40, "repetition_penalty": 1.8},
        {"max_new_tokens": 40, "repetition_penalty": 0.3},
        {"max_new_tokens": 20, "use_cache": False},
        {"generation_config": GenerationConfig(max_new_tokens=7, repetition_penalty=1.3)},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_lengths_ends_and_padding_are_stocks(model, ends, arguments):
    tiny.assert_paged_is_stock(model, **INPUTS, eos_token_id=ends, **arguments)


def test_the_result_is_as_wide_as_the_longest_answer_and_ended_rows_leave_the_batch(model, ends):
    before = pagedllm.stats(model).generated_tokens
    output = tiny.assert_paged_is_stock(model, **tiny.padded(ROWS[:3]), eos_token_id=ends, max_new_tokens=50)
    assert output.shape == (3, 33 + 9)
    assert pagedllm.stats(model).generated_tokens - before == 3 + 6 + 9


def test_the_models_own_defaults_apply(ends):
    model = tiny.model()
    model.generation_config.update(eos_token_id=ends, max_new_tokens=12, repetition_penalty=1.2)
    tiny.assert_paged_is_stock(model, **INPUTS)


def test_inputs_in_other_forms(model):
    ids = INPUTS["input_ids"]
    assert torch.equal(model.generate(ids, max_new_tokens=5, backend="paged"), model.generate(ids, max_new_tokens=5))
    tiny.assert_paged_is_stock(
        model, inputs=ids.int(), attention_mask=INPUTS["attention_mask"].bool(), max_new_tokens=5
    )
    tiny.assert_paged_is_stock(model, max_new_tokens=5)
    gaps = INPUTS["attention_mask"].clone()
    gaps[:, -3] = 0
    tiny.assert_paged_is_stock(model, input_ids=ids, attention_mask=gaps, max_new_tokens=9)


def test_a_right_padded_row_gets_its_solo_answer(model):
    output = model.generate(
        **tiny.padded(ROWS, side="right"), max_new_tokens=9, repetition_penalty=0.5, backend="paged"
    )
    assert output[:, 33:].tolist() == [tiny.solo(model, row, 9, repetition_penalty=0.5) for row in ROWS]


def test_generation_runs_past_the_trained_length_as_stock_does():
    tiny.assert_paged_is_stock(tiny.model(max_position_embeddings=40), **INPUTS, max_new_tokens=30)


def test_set_seed_reproduces_sampling(model):
    def draw(seed):
        set_seed(seed)
        return [
            model.generate(
                **INPUTS, do_sample=True, num_return_sequences=2, max_new_tokens=12, backend="paged"
            ).tolist()
            for _ in range(2)
        ]

    first, second = draw(0)
    assert [first, second] == draw(0) != draw(1)
    assert first != second
    assert len({tuple(row) for row in first}) == 8
    assert [row[:33] for row in first] == INPUTS["input_ids"].repeat_interleave(2, 0).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 0, "top_p": 0.8},
        {"top_k": 9, "min_p": 0.3, "repetition_penalty": 2.0},
        {"typical_p": 0.3, "suppress_tokens": list(range(99))},
    ],
    ids=str,
)
def test_sampled_tokens_follow_stocks_distribution(model, settings):
    call = {**tiny.padded(ROWS[:1]), "do_sample": True, "max_new_tokens": 1, **settings}
    expected = model.generate(**call, return_dict_in_generate=True, output_scores=True).scores[0][0].softmax(-1) * 4000
    set_seed(0)
    seen = model.generate(**call, num_return_sequences=4000, backend="paged")[:, -1].bincount(minlength=tiny.VOCAB)

    kept = expected > 0
    assert not seen[~kept].any()
    freedom = kept.sum() - 1
    assert ((seen - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", [tiny.SMOL, "distilbert/distilgpt2"])
def test_real_models_give_stocks_tokens_alone_batched_chunked_cached_and_preempted(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    context = "The river rises in the mountains, crosses three countries and reaches the sea at a city of bridges. "
    inputs = tokenizer(
        [context + end for end in ("It", "In the year 1850, the", "什么是")], return_tensors="pt", padding=True
    )
    expected = model.generate(**inputs, max_new_tokens=20, min_new_tokens=20)

    def check(rows=slice(None)):
        batch = {key: value[rows] for key, value in inputs.items()}
        assert torch.equal(
            model.generate(**batch, max_new_tokens=20, min_new_tokens=20, backend="paged"), expected[rows]
        )
        return pagedllm.stats(model)

    alone = check(slice(1))
    assert check().cached_tokens == 3 * 16
    pagedllm.enable(model, max_num_batched_tokens=9, kv_cache_memory_bytes=4 * alone.kv_bytes // alone.pages_total)
    assert check().preemptions > 0
