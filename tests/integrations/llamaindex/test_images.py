"""`ImageBlock` in `PagedLLM`, against stock's processor and `generate`."""

import asyncio
import io
from importlib.metadata import version

import pytest

pytest.importorskip("llama_index.core")

from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
from llama_index.core.prompts import ChatPromptTemplate
from pydantic import BaseModel

import seeing
from llama_index.llms.pagedllm import PagedLLM
from pagedllm import InvalidRequestError, UnsupportedError
from seeing import picture, turn

A = picture(1)


class Seen(BaseModel):
    cat: bool


@pytest.fixture(scope="module")
def built():
    return seeing.build()


def asking(**source):
    return [ChatMessage(blocks=[ImageBlock(**source), TextBlock(text="What is it?")])]


def test_every_source_gives_stocks_answer(built, tmp_path):
    for part in built:
        part.save_pretrained(tmp_path)
    A.save(tmp_path / "a.png")
    llm = PagedLLM(str(tmp_path), max_new_tokens=8, allowed_local_media_path=str(tmp_path))
    expected, content = seeing.stock_text(*built, [turn(A, "What is it?")]).strip(), seeing.saved(A)
    sources = [{"image": content}, {"url": seeing.data_url(A)}]
    if version("llama-index-core") != "0.14.5":  # whose ImageBlock takes no open file
        sources.append({"image": io.BytesIO(content)})
    for source in (*sources, {"path": tmp_path / "a.png"}):
        assert llm.chat(asking(**source)).message.content.strip() == expected
    assert asyncio.run(llm.achat(asking(image=content))).message.content.strip() == expected
    assert list(llm.stream_chat(asking(image=content)))[-1].message.content.strip() == expected
    assert llm.predict(ChatPromptTemplate(asking(image=content))).strip() == expected


@pytest.mark.parametrize("is_chat_model", [None, False])
def test_structured_output_keeps_the_image(built, sent, is_chat_model):
    llm = PagedLLM(*built, max_new_tokens=99, is_chat_model=is_chat_model)
    assert isinstance(llm.structured_predict(Seen, ChatPromptTemplate(asking(image=seeing.saved(A)))), Seen)
    assert "<image>" in sent[0]


def test_what_is_not_allowed_or_would_be_left_out_is_refused(built):
    with pytest.raises(InvalidRequestError, match="allowed_local_media_path"):
        PagedLLM(*built).chat(asking(path=__file__))
    raw, messages = PagedLLM(*built, apply_chat_template=False), asking(image=seeing.saved(A))
    with pytest.raises(InvalidRequestError, match="ImageBlock"):
        raw.chat(messages)
    with pytest.raises(UnsupportedError, match="ImageBlock"):
        raw.predict(ChatPromptTemplate(messages))
