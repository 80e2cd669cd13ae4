"""`lora_request` in `LLM` and both frameworks' classes, against PEFT's own models."""

import asyncio
import shutil

import pytest

import loras
import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, LoRARequest, SamplingParams

PROMPT = "<s>user: Hi</s>assistant:"
CHAT = [{"role": "user", "content": "Hi"}]


def tokens_of(model):
    ids = tiny.tokenizer()(PROMPT, add_special_tokens=False, return_tensors="pt")["input_ids"]
    return model.generate(input_ids=ids, max_new_tokens=12, backend="transformers")[0, ids.shape[1] :].tolist()


def text_of(tokens):
    return tiny.tokenizer().decode(tokens, skip_special_tokens=True).rstrip("\ufffd").strip()


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Stock's tokens for two adapters that have one name and one id, and for none."""
    made = [loras.saved(tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]
    found = {lora: tokens_of(model) for lora, model in [*made, (None, tiny.model())]}
    assert len(set(map(text_of, found.values()))) == 3
    return found


def test_each_prompt_of_llm_has_its_own(answers, tmp_path):
    first, params = next(iter(answers)), SamplingParams(temperature=0, max_tokens=12)
    absent = LoRARequest("absent", 3, tmp_path)
    with LLM(tiny.model(), tiny.tokenizer()) as llm:
        *outputs, error = llm.chat([CHAT] * 4, params, lora_request=[*answers, absent], return_exceptions=True)
        assert [output.outputs[0].token_ids for output in outputs] == list(answers.values())
        assert isinstance(error, InvalidRequestError)
        assert asyncio.run(llm.achat(CHAT, params, lora_request=first))[0].outputs[0].token_ids == answers[first]
        streamed = [t for delta in llm.stream(CHAT, params, lora_request=first) for t in delta.outputs[0].token_ids]
        assert streamed == answers[first]
        scores = llm.loglikelihood(CHAT, [{"prompt_token_ids": answers[first]}] * 3, lora_request=list(answers))
        assert [score.is_greedy for score in scores] == [True, False, False]
        for wrong, message in (([first] * 2, "1 prompts but 2 lora_request"), ("folder", "a LoRARequest or None")):
            with pytest.raises(InvalidRequestError, match=message):
                llm.generate("Hi", lora_request=wrong)


@pytest.mark.parametrize("name", ["PagedLLM", "ChatPagedLLM"])
def test_langchain_takes_one_at_construction_and_for_a_call(answers, name):
    first, second, _ = answers
    kind = getattr(pytest.importorskip("langchain_pagedllm"), name)
    llm = kind(tiny.model(), tokenizer=tiny.tokenizer(), max_tokens=12, lora_request=first)
    replies = [llm.invoke("Hi"), *llm.bind(lora_request=second).batch(["Hi"] * 2)]
    texts = [getattr(reply, "content", reply).strip() for reply in replies]
    assert texts == [text_of(answers[lora]) for lora in (first, second, second)]
    assert "".join(getattr(x, "content", x) for x in llm.stream("Hi", lora_request=second)).strip() == texts[1]


def test_langchains_cache_tells_adapters_apart_by_content(answers, tmp_path):
    caches, model = pytest.importorskip("langchain_core.caches"), tiny.model()
    kind = pytest.importorskip("langchain_pagedllm").ChatPagedLLM
    chat = kind(model, tokenizer=tiny.tokenizer(), max_tokens=12, cache=caches.InMemoryCache())
    reused = LoRARequest("reused", 1, tmp_path)
    assert chat.invoke("Hi").content.strip() == text_of(answers[None])
    for lora in list(answers)[:2]:
        shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
        assert chat.invoke("Hi", lora_request=reused).content.strip() == text_of(answers[lora])
        steps = pagedllm.stats(model).steps
        assert chat.invoke("Hi", lora_request=reused).content.strip() == text_of(answers[lora])
        assert pagedllm.stats(model).steps == steps


def test_llamaindex_takes_one_at_construction_and_for_a_call(answers):
    first, second, _ = answers
    kind = pytest.importorskip("llama_index.llms.pagedllm").PagedLLM
    made = {"max_new_tokens": 12, "set_global_tokenizer": False}
    llm = kind(tiny.model(), tiny.tokenizer(), lora_request=first, **made)
    assert llm.complete("Hi").text.strip() == text_of(answers[first])
    assert list(llm.stream_complete("Hi", lora_request=second))[-1].text.strip() == text_of(answers[second])
    assert kind.from_dict(kind("a/name", lora_request=first, **made).to_dict()).lora_request == first
