"""Image blocks in `ChatPagedLLM`, against stock's processor and `generate`."""

import asyncio

import pytest

pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.messages import HumanMessage
from langchain_core.messages.content import create_image_block

import pagedllm
import seeing
from langchain_pagedllm import ChatPagedLLM, PagedLLM
from pagedllm import InvalidRequestError
from seeing import picture, turn

A, B = picture(1), picture(2)


@pytest.fixture(scope="module")
def built():
    return seeing.build()


@pytest.fixture
def make(built):
    return lambda **more: ChatPagedLLM(built[0], tokenizer=built[1], max_tokens=8, **more)


def asking(block):
    return [HumanMessage([{"type": "text", "text": "What is it?"}, block])]


def answer(built, image):
    return seeing.stock_text(*built, [turn("What is it?", image)]).strip()


def test_every_form_of_block_gives_stocks_answer(built, make):
    blocks = [
        create_image_block(base64=seeing.encoded(A), mime_type="image/png"),
        create_image_block(url=seeing.data_url(A)),
        {"type": "image", "source_type": "base64", "data": seeing.encoded(A), "mime_type": "image/png"},
        {"type": "image", "source_type": "url", "url": seeing.data_url(A)},
        {"type": "image_url", "image_url": {"url": seeing.data_url(A)}},
        {"type": "image", "image": A},
        {"type": "image", "image": seeing.saved(B)},
    ]
    chat = make()
    replies = chat.batch([*map(asking, blocks), "No image"])
    plain = seeing.stock_text(*built, [turn("No image")]).strip()
    assert [reply.content.strip() for reply in replies] == [*[answer(built, A)] * 6, answer(built, B), plain]
    assert answer(built, A) != answer(built, B)
    assert "".join(chunk.content for chunk in chat.stream(asking(blocks[0]))) == replies[0].content
    assert chat.get_num_tokens_from_messages(asking(blocks[0])) == replies[0].usage_metadata["input_tokens"]


def test_a_schemas_instruction_keeps_the_image(make):
    schema = {"title": "Seen", "type": "object", "properties": {}, "additionalProperties": False}
    shaped = make().with_structured_output(schema, include_raw=True)
    with_image, without = shaped.batch([asking({"type": "image", "image": A}), "What is it?"])
    assert with_image["parsed"] == {}
    assert with_image["raw"].usage_metadata["input_tokens"] > without["raw"].usage_metadata["input_tokens"] + 16


@pytest.mark.parametrize("in_loop", [False, True])
def test_the_caches_key_holds_the_image_itself(built, make, tmp_path, in_loop):
    chat, path, held = make(cache=InMemoryCache(), allowed_local_media_path=tmp_path), tmp_path / "a.png", A.copy()

    def ask(block):
        before = pagedllm.stats(built[0]).steps
        reply = asyncio.run(chat.ainvoke(asking(block))) if in_loop else chat.invoke(asking(block))
        return reply.content.strip(), pagedllm.stats(built[0]).steps > before

    for image in (A, B):
        image.save(path)
        held.paste(image)
        for block in ({"type": "image", "url": str(path)}, {"type": "image", "image": held}):
            assert [ask(block), ask(block)] == [(answer(built, image), True), (answer(built, image), False)]


def test_what_is_not_allowed_or_not_read_is_refused(built, make):
    for cache in (None, InMemoryCache()):
        with pytest.raises(InvalidRequestError, match="allowed_local_media_path"):
            make(cache=cache).invoke(asking({"type": "image_url", "image_url": {"url": __file__}}))
    with pytest.raises(InvalidRequestError, match="exactly one of"):
        make().invoke(asking(create_image_block(file_id="file-1")))
    with pytest.raises(InvalidRequestError, match="'audio' block"):
        make().invoke(asking({"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}))
    with pytest.raises(InvalidRequestError, match="Use ChatPagedLLM"):
        PagedLLM(built[0], tokenizer=built[1]).invoke(asking({"type": "image", "image": A}))
