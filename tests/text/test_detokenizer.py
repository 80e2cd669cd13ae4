import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tiny
from pagedllm.text.replies.detokenizer import Detokenizer, Spellings

TOKENIZER = tiny.tokenizer()


def deltas(tokens, stop=(), min_tokens=0, prompt=(5,), tokenizer=TOKENIZER):
    if isinstance(tokens, str):
        tokens = tokenizer.encode(tokens, add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, prompt, stop, min_tokens)
    pieces = []
    for token in tokens:
        stopped = detokenizer.add(token)
        pieces.append(detokenizer.take())
        if stopped:
            break
    detokenizer.finish()
    return [piece for piece in (*pieces, detokenizer.take()) if piece]


def test_characters_come_whole():
    assert deltas("a分页🙂</s>é") == ["a", "分", "页", "🙂", "é"]


def test_a_character_cut_off_by_the_length_is_dropped():
    assert deltas(TOKENIZER.encode("a分", add_special_tokens=False)[:-1]) == ["a"]


@pytest.mark.parametrize("prompt", ["分页分页分", "odd \N{REPLACEMENT CHARACTER}"])
def test_nothing_of_the_prompt_comes_out(prompt):
    assert deltas("ok", prompt=TOKENIZER.encode(prompt)) == ["o", "k"]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("one。两个。three", ["两个"], ["o", "n", "e", "。"]),
        ("aaab!", ["aab"], ["a"]),
        ("abx", ["abc"], ["abx"]),
        ("xab", ["abc"], ["x", "ab"]),
        ("xabc", ["bc", "abc"], ["x"]),
    ],
)
def test_no_part_of_a_stop_string_comes_out(text, stop, expected):
    assert deltas(text, stop) == expected


def test_stop_strings_wait_for_min_tokens():
    assert "".join(deltas("a.b.c.d", ["."], min_tokens=4)) == "a.b.c"


def sentencepiece_like():
    words = ["<s>", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def test_the_space_before_the_first_word_is_kept():
    assert deltas([2], prompt=[0, 1], tokenizer=sentencepiece_like()) == [" world"]


def test_stray_bytes_lose_no_word():
    rng = random.Random(0)
    tokenizer = sentencepiece_like()
    for _ in range(200):
        tokens = rng.choices([2, 3 + 0x41, 3 + 0xC3, 3 + 0xA9, 3 + 0xFF], k=12)
        assert "".join(deltas(tokens, prompt=[1], tokenizer=tokenizer)).count(" world") == tokens.count(2)


def test_a_character_that_the_prompt_begins_comes_out_whole():
    tokens = TOKENIZER.encode("a分页", add_special_tokens=False)
    assert deltas(tokens[2:], prompt=tokens[:2]) == ["分", "页"]


def test_a_stop_string_may_be_a_special_token():
    detokenizer = Detokenizer(TOKENIZER, [5], ["<s>"], 0, {tiny.BOS: "<s>"})
    assert [detokenizer.add(token) for token in TOKENIZER.encode("a<s>", add_special_tokens=False)] == [False, True]
    assert detokenizer.take() == "a"


def test_a_reply_starts_without_a_space_and_a_spelling_keeps_its_own():
    tokenizer = sentencepiece_like()
    detokenizer = Detokenizer(tokenizer, [0, 1], (), 0, is_reply=True)
    detokenizer.add(2)
    assert (detokenizer.take(), Spellings(tokenizer).of(2)) == ("world", " world")
