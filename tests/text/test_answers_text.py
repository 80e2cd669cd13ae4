"""vLLM's settings for a prompt's tokens and an answer's text."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import tiny
from pagedllm import LLM, InvalidRequestError, SamplingParams, TextPrompt, TokensPrompt

TOKENIZER = tiny.tokenizer()
ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny.model(), TOKENIZER, max_model_len=64) as llm:
        yield llm


def dictated(tokenizer, text, **settings):
    """Params under which a model writes `text` after "x". No token may come twice."""
    tokens = tokenizer.encode(f"x{text}", add_special_tokens=False)
    biases = {(tokens[n], tokens[n + 1]): 1000.0 for n in range(len(tokens) - 1)}
    return SamplingParams(temperature=0, max_tokens=len(tokens) - 1, sequence_bias=biases, **settings)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "aébc"),
        ({"skip_special_tokens": False}, "a<s>ébc"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>ébc</s>"),
        ({"skip_special_tokens": False, "stop": "s>é"}, "a<"),
        ({"stop": "éb", "include_stop_str_in_output": True}, "aéb"),
        ({"stop_token_ids": TOKENIZER.encode("b")[1:], "include_stop_str_in_output": True}, "aéb"),
        ({"detokenize": False}, ""),
    ],
    ids=str,
)
def test_what_the_text_holds(llm, settings, text):
    params = dictated(TOKENIZER, "a<s>ébc</s>", **settings)
    (answer,) = llm.generate("x", params)[0].outputs
    assert (answer.text, answer.finish_reason, answer.finished()) == (text, "stop", True)
    assert "".join(delta.outputs[0].text for delta in llm.stream("x", params)) == text


def test_spaces_between_special_tokens():
    core = Tokenizer(models.WordLevel({"x": 0, "<a>": 1, "<b>": 2}, "x"))  # with no decoder, it joins with spaces
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=["<a>", "<b>"])
    llm = LLM(tiny.model(), tokenizer)
    for spaced, text in ((True, " <a> <b>"), (False, " <a><b>")):
        params = dictated(tokenizer, "<a><b>", skip_special_tokens=False, spaces_between_special_tokens=spaced)
        assert llm.generate("x", params)[0].outputs[0].text == text


def test_minus_one_gives_every_logprob(llm):
    (output,) = llm.generate("Hi", tiny.greedy(2, logprobs=-1, prompt_logprobs=-1))
    assert {len(each) for each in (*output.prompt_logprobs[1:], *output.outputs[0].logprobs)} == {tiny.VOCAB}
    assert output.metrics is output.lora_request is None


def test_the_forms_of_a_prompt(llm):
    tokens = TOKENIZER.encode("Hi")
    prompts = [TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=tokens, prompt="label"), tokens]
    outputs = [*llm.generate(prompts), *llm.generate(tokens)]
    assert [(x.prompt, x.prompt_token_ids) for x in outputs] == [(x, tokens) for x in ("Hi", "label", None, None)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"add_special_tokens": False, "truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(1, 4)),
        ({"add_special_tokens": False, "truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, slice(-5, None)),
    ],
    ids=str,
)
def test_tokenization_kwargs(llm, options, kept):
    text = "abcdefghijk" * 9
    assert llm.generate(text, tokenization_kwargs=options)[0].prompt_token_ids == TOKENIZER.encode(text)[kept]


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"truncate_prompt_tokens": 5}, 5),
        ({"truncate_prompt_tokens": -1}, 63),
        ({"truncation": True, "max_length": 7}, 7),
    ],
    ids=str,
)
def test_a_text_of_any_length_is_cut_as_the_tokenizer_cuts_it(llm, options, length):
    text, tokenizer = "abcdefghijk" * 10_000, tiny.tokenizer()
    tokenizer.truncation_side = "left"
    expected = tokenizer.encode(text[-99:], truncation=True, max_length=length)
    tokens = TOKENIZER.encode(text[:99])
    outputs = llm.generate([text, tokens], tokenization_kwargs=options)
    assert [output.prompt_token_ids for output in outputs] == [expected, tokens[-length:]]
    assert expected[0] == tiny.BOS


@pytest.mark.parametrize("least", [0, 2, 4])
@pytest.mark.parametrize("penalty", [1.0, 1.1])
def test_min_tokens_bans_an_end_token_even_if_that_is_ignored(llm, least, penalty):
    params = tiny.greedy(4, min_tokens=least, logit_bias={tiny.EOS: 100}, repetition_penalty=penalty)
    (answer,) = llm.generate("Hi", params)[0].outputs
    assert [token == tiny.EOS for token in answer.token_ids] == [False] * least + [True] * (4 - least)


def test_content_may_be_none_or_a_list_of_strings(llm):
    chat = [{"role": "user", "content": ["a", "b"]}, {"role": "assistant", "content": None}, *ASK]
    assert llm.chat(chat)[0].prompt == "<s>user: a\nb</s>assistant: </s>user: Hi</s>assistant:"


@pytest.mark.parametrize(
    "arguments",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template": "{% for m in messages %}{{ m.content }}.{% endfor %}"},
    ],
    ids=range(4),
)
def test_a_chat_is_written_as_transformers_writes_it(llm, arguments):
    chat = [*ASK, {"role": "assistant", "content": "Well"}]
    expected = TOKENIZER.apply_chat_template(chat, **arguments)["input_ids"]
    assert llm.chat(chat, **arguments)[0].prompt_token_ids == expected
    assert list(llm.stream(chat, **arguments))[-1].prompt_token_ids == expected


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_an_open_message_of_any_role_keeps_the_space_that_continues_it(llm, role):
    (output,) = llm.chat([{"role": role, "content": "x"}], dictated(TOKENIZER, " ab"), continue_final_message=True)
    assert output.outputs[0].text == " ab"


def test_mistakes_are_named(llm):
    for arguments, message in (
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot be True too"),
        ({"chat_template": "{{ 1 }}", "chat_template_kwargs": {"chat_template": "{{ 2 }}"}}, "given twice"),
        ({"tokenization_kwargs": {"stride": 1}}, "no key stride"),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens must be"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            llm.chat(ASK, **arguments)
    with pytest.raises(TypeError, match="no argument tools"):
        llm.generate("Hi", tools=[])
