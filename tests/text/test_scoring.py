import pytest
import torch

import architectures
import tiny
from pagedllm import LLM, EngineError, InvalidRequestError


def stocks(model, context, continuation):
    logprobs = tiny.stock_logprobs(model, context + continuation)[len(context) - 1 : -1]
    total = logprobs[range(len(continuation)), continuation].sum().item()
    return pytest.approx(total, abs=2e-3), logprobs.argmax(-1).tolist() == continuation


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_next"])
def test_scores_are_stocks_under_chunking(name):
    model = architectures.build(name)
    contexts = tiny.prompts(1, 7, 16, 30, shared=33)
    greedy = tiny.solo(model, contexts[0], 5)
    pairs = [
        (contexts[0], greedy),
        (contexts[0], [*greedy[:3], 7]),
        *zip(contexts, tiny.prompts(1, 2, 300, 9), strict=True),
    ]
    llm = LLM(model, max_num_batched_tokens=23)
    expected = [stocks(model, *pair) for pair in pairs]
    assert [is_greedy for _, is_greedy in expected[:2]] == [True, False]
    for _ in range(2):  # the second finds the continuations cached too, and must still score them
        assert llm.loglikelihood(*map(tiny.as_prompts, zip(*pairs, strict=True))) == expected
    assert (llm.stats().generated_tokens, llm.stats().pages_in_use) == (0, 0)


def test_a_context_is_computed_once_and_only_the_continuations_get_logits():
    model, rows = tiny.model(), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(output.shape[1]))
    llm, (context,) = LLM(model, per_token_hooks=True), tiny.as_prompts(tiny.prompts(161))
    rows.clear()
    llm.loglikelihood(context, tiny.as_prompts(tiny.prompts(3, 3, 2, 4)))
    assert (llm.stats().cached_tokens, sum(rows)) == (3 * 160, 12)


def test_texts_are_tokenised_as_one():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([" yes"])
    model = tiny.model(vocab_size=len(tokenizer))
    context, (yes,) = tokenizer.encode("Is it?"), tokenizer.encode(" yes", add_special_tokens=False)
    found = LLM(model, tokenizer).loglikelihood(["Is it?", "Is it? ", "Is it? y", ""], [" yes", "yes", "es", " yes"])
    assert found == [stocks(model, context, [yes])] * 3 + [stocks(model, [tiny.BOS], [yes])]


def test_after_a_conversation_a_continuation_is_text():
    model, tokenizer, chat = tiny.model(), tiny.tokenizer(), [{"role": "user", "content": "Hi"}]
    context = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    spelled = [tokenizer.convert_tokens_to_ids(character) for character in "a</s>"]
    assert LLM(model, tokenizer).loglikelihood(chat, "a</s>") == [stocks(model, context, spelled)]


@pytest.mark.parametrize(
    ("contexts", "continuations", "cause"),
    [
        (["a", "b"], ["c"], "2 contexts but 1"),
        ("a", "", "adds no token"),
        ("a", [None], "is a NoneType"),
        ("a", {"prompt_token_ids": [999]}, "outside the model's vocabulary"),
        ("a", "b" * 2000, "max_model_len"),
    ],
)
def test_bad_input_is_named_before_any_work(contexts, continuations, cause):
    llm = LLM(tiny.model(), tiny.tokenizer())
    with pytest.raises(InvalidRequestError, match=cause):
        llm.loglikelihood(contexts, continuations)
    assert llm.stats().steps == 0


def test_logits_of_nan_are_no_score():
    model = tiny.model()
    llm = LLM(model, tiny.tokenizer())
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(EngineError, match="NaN"):
        llm.loglikelihood("a", "b")
