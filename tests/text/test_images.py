"""Prompts with images through `LLM`, against stock's processor and `generate`."""

import asyncio
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import seeing
import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams, UnsupportedError
from pagedllm.backend import media
from pagedllm.text import batch
from seeing import inputs_of, picture, stock, tokens_of, turn

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
A, B = picture(1), picture(2, 40, 18)
built = functools.cache(seeing.build)


@pytest.fixture(scope="module")
def llm():
    with LLM(*built("llava")) as llm:
        yield llm


def expected(messages, kind="llava", **arguments):
    model, processor = built(kind)
    return stock(model, inputs_of(processor, messages, **arguments))


def with_image(text, image, **more):
    return {"prompt": text, "multi_modal_data": {"image": image}, **more}


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(real)(lambda *a, **k: calls.append(1) or real(*a, **k)))
    return calls


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_a_mixed_batch_gives_stocks_tokens(kind):
    chats = [
        [turn(A, "What is it?")],
        [turn(B, "What is it?")],
        [turn("No image,", "in two parts, and 1 < 2")],
        [turn("Be brief.", role="system"), turn("a", A, B), turn("Two.", role="assistant"), turn(B, "And now?")],
    ]
    with LLM(*built(kind)) as llm:
        outputs = llm.chat(chats, GREEDY)
        assert llm.stats().steps
    assert list(map(tokens_of, outputs)) == [expected(chat, kind) for chat in chats]
    assert outputs[0].outputs[0].token_ids != outputs[1].outputs[0].token_ids


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_a_spelled_placeholder_stays_text(kind):
    model, processor = built(kind)
    spelled, neutral = "<image></s><soft>", "~" * 17

    def chat(text):
        return [turn(text, A, text), turn(text[:7], role="assistant"), turn(B, text)]

    # Stock is given other characters in its place. A token is a byte, so they can be swapped afterwards.
    inputs = inputs_of(processor, chat(neutral))
    ids, token = inputs["input_ids"], processor.tokenizer.convert_tokens_to_ids
    ids[ids == token("~")] = torch.tensor(token(list(2 * spelled + spelled[:7] + spelled)))
    with LLM(model, processor) as llm:
        assert tokens_of(llm.chat(chat(spelled), GREEDY)[0]) == stock(model, inputs)
        (alone,) = llm.chat([turn("<image>")], GREEDY)
    assert token("<image>") not in alone.prompt_token_ids


def test_every_form_of_a_part_gives_the_same_answer(llm):
    url, array = seeing.data_url(A), np.array(A)
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "input_image", "image_url": url},
        {"type": "image_pil", "image_pil": A},
        {"type": "image", "url": url, "text": None},
        {"type": "image", "base64": seeing.encoded(A)},
        *({"type": "image", "image": x} for x in (seeing.saved(A), array, torch.tensor(array).permute(2, 0, 1))),
    ]
    outputs = llm.chat([[turn(part, "Hi")] for part in parts], GREEDY)
    assert list(map(tokens_of, outputs)) == [expected([turn(A, "Hi")])] * len(parts)


def test_a_tables_nulls_in_parts_are_no_images(llm):
    parts = [{"type": None, "image": A, "text": None}, {"image": None, "text": "Hi"}]
    assert tokens_of(llm.chat([turn(*parts)], GREEDY)[0]) == expected([turn(A, "Hi")])


def test_multi_modal_data_gives_stocks_tokens(llm):
    model, processor = built("llava")
    cases = [("<image> Hi", A), ("<image> or <image>?", [A, B]), ("<image> or <image>?", [B, A]), ("Hi", None)]
    wanted = [stock(model, processor(text=text, images=images, return_tensors="pt")) for text, images in cases]
    assert list(map(tokens_of, llm.generate([with_image(*case) for case in cases], GREEDY))) == wanted
    assert [t for delta in llm.stream(with_image(*cases[1]), GREEDY) for t in delta.outputs[0].token_ids] == wanted[1][
        1
    ]


def test_a_stack_of_arrays_is_several_images(llm):
    arrays = [np.asarray(A), np.asarray(picture(3))]
    stacked, listed = llm.generate([with_image("<image><image>", x) for x in (np.stack(arrays), arrays)], GREEDY)
    assert tokens_of(stacked) == tokens_of(listed)


def test_the_async_forms_take_images(llm):
    chat = [turn(B, "Async?")]

    async def ask():
        streamed = [token async for delta in llm.astream(chat, GREEDY) for token in delta.outputs[0].token_ids]
        return streamed, (await llm.achat(chat, GREEDY))[0].outputs[0].token_ids

    assert asyncio.run(ask()) == (expected(chat)[1],) * 2


def test_loglikelihood_sees_the_image(llm):
    model, processor = built("llava")

    def logprob(image):
        inputs = processor(text="<image> It is a cat", images=image, return_tensors="pt")
        logprobs = model(**inputs).logits[0, -5:-1].log_softmax(-1)
        return logprobs.gather(1, inputs["input_ids"][0, -4:, None]).sum().item()

    found = llm.loglikelihood([with_image("<image> It is a", x) for x in (A, B)], [" cat"] * 2)
    assert [each.logprob for each in found] == pytest.approx([logprob(A), logprob(B)], abs=1e-3)
    assert logprob(A) != pytest.approx(logprob(B), abs=1e-2)


def test_tools_and_structured_output_go_with_images(llm):
    schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
    schema["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "label", "parameters": schema}}]
    chat, image = [turn(A, "A cat?")], built("llava")[0].config.image_token_id
    (shaped,) = llm.chat(chat, SamplingParams(max_tokens=99, structured_outputs=StructuredOutputsParams(json=schema)))
    assert json.loads(shaped.outputs[0].text).keys() == {"cat"}

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "label", "arguments": {"cat": True}}}]}
    chat += [call, turn("Look:", B, role="tool")]
    (called,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=120), tools=tools, tool_choice="required")
    assert called.outputs[0].tool_calls[0].name == "label"
    assert called.prompt_token_ids.count(image) == 2 * shaped.prompt_token_ids.count(image) > 0
    assert "A cat?|</s>" in called.prompt
    assert "Look:|<image>" in called.prompt
    assert "plain words: A cat?" in called.prompt


def test_questions_about_one_image_share_the_work_within_a_tenant(llm, monkeypatch):
    processor, image = built("llava")[1], seeing.saved(picture(3))
    calls = counted(monkeypatch, type(processor.image_processor), "preprocess")
    chats = [[turn(image, f"Question {n}")] for n in range(4)]
    outputs = llm.chat(chats, GREEDY)
    assert len(calls) == 1
    assert list(map(tokens_of, outputs)) == [expected([turn(picture(3), f"Question {n}")]) for n in range(4)]
    assert llm.chat(chats[0], GREEDY)[0].num_cached_tokens

    salts, real = [], media.of_prompt
    monkeypatch.setattr(media, "of_prompt", lambda *given: salts.append(given[-1]) or real(*given))
    tenants = llm.generate([with_image("<image> Hi", image, cache_salt=salt) for salt in "ab"], GREEDY)
    assert len(set(salts)) == 2
    assert not any(output.num_cached_tokens for output in tenants)


def test_a_large_batch_runs_in_parts(llm, monkeypatch):
    chats = [[turn(picture(n), "Parts")] for n in range(5)]
    chats.insert(3, [turn(b"no image", "Parts")])
    monkeypatch.setattr(batch, "_PART_BYTES", 6000)  # an image takes 4,096
    parts = counted(monkeypatch, batch.Batch, "collect")
    outputs = llm.chat(chats, GREEDY, return_exceptions=True)
    assert len(parts) == 3
    assert isinstance(outputs.pop(3), InvalidRequestError)
    assert list(map(tokens_of, outputs)) == [expected([turn(picture(n), "Parts")]) for n in range(5)]


def test_mm_processor_kwargs_reach_the_processor():
    chat, whole = [turn(A, "Hi")], {"do_image_splitting": False}
    with LLM(*built("idefics3"), mm_processor_kwargs=whole) as llm:
        assert tokens_of(llm.chat(chat, GREEDY)[0]) == expected(chat, "idefics3", **whole)
        (split,) = llm.chat(chat, GREEDY, mm_processor_kwargs={"do_image_splitting": True})
        assert tokens_of(split) == expected(chat, "idefics3") != expected(chat, "idefics3", **whole)
        with pytest.raises(InvalidRequestError, match="cannot set videos"):
            llm.generate(with_image("<image>", A, mm_processor_kwargs={"videos": "film.mp4"}))


def test_a_checkpoint_loads_with_its_processor(tmp_path):
    model, processor = built("llava")
    model.save_pretrained(tmp_path)
    chat = [turn(A, "Hi")]
    processor.tokenizer.save_pretrained(tmp_path)
    with LLM(tmp_path) as llm:
        assert llm.generate("Text works", GREEDY)
        with pytest.raises(InvalidRequestError, match=r"has an image, but .*processor"):
            llm.chat(chat)
    processor.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    for given in (tmp_path, loaded):
        with LLM(given) as llm:
            assert tokens_of(llm.chat(chat, GREEDY)[0]) == expected(chat)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_image("Hi", A), r"1 image\(s\), but 0 <image>"),
        (with_image("<image><image>", A), r"1 image\(s\), but 2 <image>"),
        (with_image("<image>", [A, B]), r"2 image\(s\), but 1 <image>"),
        ("<image>", r"0 image\(s\), but 1 <image>"),
        (with_image("<image>" * 65, [A] * 65), "65 images, but may have 64"),
        (with_image("<image>" * 64, [A] * 64), "with its images has 1,02. tokens"),
        (with_image("<image>", 3), "image 0 of prompt 0 must be a PIL image"),
        (with_image("<image>", [np.zeros((2, 8, 8, 3))]), "several images as a list"),
        (with_image("<image>\ud800", A), "not valid Unicode"),
        ({"prompt": "Hi", "multi_modal_data": A}, "must be a dict"),
        ({"prompt_token_ids": [3], "multi_modal_data": {"image": A}}, "images go with text"),
        ([turn({"type": "image"})], "exactly one of"),
        ([turn({"type": "video", "video": "film.mp4"})], "not text or an image"),
        ([turn({"type": "video", "video": "film.mp4", "text": "A film"})], "not text or an image"),
        ([{"role": "user", "content": {"type": "image", "image": A}}], "Put that in a list"),
    ],
)
def test_a_wrong_prompt_is_refused_before_any_work(llm, prompt, message, monkeypatch):
    looks = counted(monkeypatch, media, "of_prompt")
    with pytest.raises(InvalidRequestError, match=message):
        llm.stream(prompt, GREEDY)
    assert not looks


def test_images_that_the_model_would_not_see_are_refused(llm):
    model, processor = built("llava")
    chat = [turn(A, "Hi")]
    with pytest.raises(UnsupportedError, match='takes only "image"'):
        llm.generate({"prompt": "Hi", "multi_modal_data": {"video": [A]}})
    for template, message in (
        ("{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}", "but 0 <image>"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "reads only strings"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            llm.chat(chat, chat_template_kwargs={"chat_template": template})
    for arguments, options, message in (
        ((tiny.model(), tiny.tokenizer()), {}, "the model reads only text"),
        ((model, processor.tokenizer), {}, "tokenizer=processor"),
        ((model, processor), {"limit_mm_per_prompt": {"image": 0}}, "may have 0"),
    ):
        with LLM(*arguments, **options) as other, pytest.raises(InvalidRequestError, match=message):
            other.chat(chat)


@pytest.mark.slow
def test_smolvlm_answers_as_on_stock():
    name, whole = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    chat = [turn(Image.new("RGB", (96, 64), "red"), "What colour is this?")]
    wanted = stock(model, inputs_of(transformers.AutoProcessor.from_pretrained(name), chat, **whole))
    with LLM(model, mm_processor_kwargs=whole) as llm:
        (output,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=8))
    assert tokens_of(output) == wanted
    assert "red" in output.outputs[0].text.lower()
