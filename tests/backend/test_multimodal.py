import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache, StaticCache

import architectures
import pagedllm
import pictures
import tiny
from pagedllm import UnsupportedError
from pictures import Picture, words

INPUTS = {**tiny.padded(tiny.prompts(5, 30)), "max_new_tokens": 6}
ZEROS = torch.zeros_like(INPUTS["input_ids"])


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("gemma3", {"token_type_ids": ZEROS}),
        ("qwen3_5:multimodal", {"mm_token_type_ids": ZEROS}),
        ("mistral3:multimodal", {}),
    ],
)
def test_text_from_a_processor_runs_on_the_engine(name, marks):
    model = architectures.build(name)
    tiny.assert_paged_is_stock(model, **INPUTS, **marks)
    assert pagedllm.stats(model).generated_tokens == 12  # the engine's own loop drew them
    tiny.assert_paged_is_stock(model, **INPUTS, **marks, num_beams=2)


def test_a_text_models_token_types_are_not_dropped():
    with pytest.raises(UnsupportedError, match="token_type_ids"):
        tiny.model("gpt2").generate(**INPUTS, token_type_ids=ZEROS, backend="paged")


KINDS = ["llava", "qwen3_vl", "gemma3"]  # embeddings alone; planes of positions and extras; spans
ROWS = [[*words(20), Picture(1), *words(20, 1)], words(7), [5, Picture(2, wide=True), 6, Picture(3), *words(30, 2)]]


def call(model, rows, **more):
    return {**pictures.batch(model, rows), "max_new_tokens": 8, "suppress_tokens": pictures.MARKS, **more}


@pytest.mark.parametrize("name", KINDS)
def test_pictures_survive_preemption_and_beams(name):
    model = pictures.build(name)
    # One picture a row, since older releases repeat a row's several pictures in the wrong order.
    tiny.assert_paged_is_stock(model, **call(model, [*ROWS[:2], [5, Picture(2, wide=True), 6]], num_beams=2))
    page = pagedllm.stats(model).kv_bytes // pagedllm.stats(model).pages_total
    pagedllm.enable(model, kv_cache_memory_bytes=(14 if name == "gemma3" else 9) * page, max_num_batched_tokens=7)
    tiny.assert_paged_is_stock(model, **call(model, ROWS, max_new_tokens=50))
    assert pagedllm.stats(model).preemptions


@pytest.mark.parametrize("name", KINDS)
def test_a_picture_is_computed_once_and_another_shares_only_the_text_before_it(name):
    model = pictures.build(name)

    def cached(picture, question):
        before = pagedllm.stats(model).cached_tokens
        tiny.assert_paged_is_stock(model, **call(model, [[*words(16), picture, *words(40, 1), question]]))
        return pagedllm.stats(model).cached_tokens - before

    assert cached(Picture(1), 5) == 0
    assert cached(Picture(1), 6) >= 48
    assert cached(Picture(2), 5) == 16


def test_the_vision_tower_runs_once_for_a_picture_until_it_is_edited_or_the_tenant_differs():
    model = pictures.build("llava")
    inputs = call(model, [[Picture(1), question] for question in (5, 6, 7)])

    def pictures_seen(**more):
        expected = model.generate(**inputs)
        with torch.profiler.profile(record_shapes=True) as profile:
            assert torch.equal(model.generate(**inputs, **more, backend="paged"), expected)
        return sum(event.input_shapes[0][0] for event in profile.events() if event.name == "aten::conv2d")

    assert [pictures_seen(), pictures_seen(), pictures_seen(cache_salt="another")] == [1, 0, 1]
    model.model.multi_modal_projector.linear_2.weight.data.mul_(-1)
    assert pictures_seen() == 1


@pytest.mark.parametrize("name", KINDS)
def test_a_chat_about_a_picture_carries_its_cache(name):
    model = pictures.build(name)

    def chat(backend):
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        text = model.generate(**call(model, ROWS[:1]), past_key_values=cache, backend=backend)
        text = torch.cat((text, torch.tensor([words(5, 4)])), 1)
        more = {"past_key_values": cache, "max_new_tokens": 8, "suppress_tokens": pictures.MARKS}
        return model.generate(input_ids=text, attention_mask=torch.ones_like(text), **more, backend=backend)

    actual = chat("paged")  # first, since stock leaves the positions of its last call on the model
    assert torch.equal(actual, chat("transformers"))
    assert pagedllm.stats(model).generated_tokens == 16


def test_a_refused_call_does_not_move_the_positions_of_a_chat():
    model = pictures.build("qwen3_vl")
    other = call(model, ROWS[2:])  # now, since making it runs the model
    first = model.generate(**call(model, ROWS[:1]), return_dict_in_generate=True)
    whole = model.generate(**call(model, ROWS[:1], max_new_tokens=16))
    with pytest.raises(UnsupportedError, match="StaticCache"):
        model.generate(**other, past_key_values=StaticCache(model.config, 99), backend="paged")
    more = {"past_key_values": first[tiny.CACHE], "max_new_tokens": 8, "suppress_tokens": pictures.MARKS}
    assert torch.equal(model.generate(first.sequences, **more, backend="paged"), whole)


def test_too_few_pictures_get_stocks_error():
    model = pictures.build("llava")
    inputs = call(model, ROWS)
    with pytest.raises(ValueError, match="do not match"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:2]}, backend="paged")
    assert pagedllm.stats(model).steps == 0


def test_calls_in_which_stock_lets_a_picture_reach_the_answer_in_another_way_are_refused():
    model, own_update = pictures.build("gemma3"), pictures.build("paligemma", use_bidirectional_attention=False)
    whole = call(model, [[*words(9), Picture(1)]])
    cut = whole | {name: whole[name][:, :-1] for name in ("input_ids", "attention_mask", "token_type_ids")}
    for inputs, cause in (
        (cut | {"use_cache": False}, "ends inside an image"),
        (cut | {"prompt_lookup_num_tokens": 2}, "ends inside an image"),
        (whole | {"assistant_model": model, "assistant_ensemble_weight": 0.5}, "given only the text"),
    ):
        with pytest.raises(UnsupportedError, match=cause):
            model.generate(**inputs, backend="paged")
    if "_update_model_kwargs_for_generation" in vars(type(own_update)):  # not in every release
        with pytest.raises(UnsupportedError, match="updates its inputs"):
            own_update.generate(**call(own_update, [[5, Picture(1), 6]]), backend="paged")
    assert pagedllm.stats(model).steps == 0
    tiny.assert_paged_is_stock(model, **cut)
    tiny.assert_paged_is_stock(model, **whole, use_cache=False)


@pytest.mark.slow
def test_smolvlm_equals_stock_on_real_pictures():
    from matplotlib import cbook
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, padding_side="left")
    files = [
        cbook.get_sample_data(file, asfileobj=False) for file in ("grace_hopper.jpg", "Minduka_Present_Blue_Pack.png")
    ]
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    texts = [processor.apply_chat_template(chat, add_generation_prompt=True)] * 2
    inputs = processor(text=texts, images=[[Image.open(file).convert("RGB")] for file in files], return_tensors="pt")
    first, second = tiny.assert_paged_is_stock(model, **inputs, max_new_tokens=10).tolist()
    assert first != second
