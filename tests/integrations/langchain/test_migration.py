"""`pipeline=` and `from_model_id` send and return what HuggingFacePipeline does."""

import asyncio

import pytest
import torch
from transformers import pipeline

import tiny
from pagedllm import InvalidRequestError, LoRARequest, UnsupportedError

pytest.importorskip("langchain_huggingface")

from langchain_core.caches import InMemoryCache
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

from langchain_pagedllm import ChatPagedLLM, PagedLLM

SHOTS = "Q: 1+1 A: 2\nQ: 2+2 A:"
GREEDY = {"do_sample": False, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def both(model, **settings):
    pipe = pipeline("text-generation", model, tokenizer=tiny.tokenizer(), device="cpu", **settings)
    return PagedLLM(pipeline=pipe), HuggingFacePipeline(pipeline=pipe, batch_size=1)


@pytest.mark.parametrize(
    ("settings", "call"),
    [
        (GREEDY, {}),
        (GREEDY, {"skip_prompt": True}),
        (GREEDY, {"pipeline_kwargs": {"temperature": 5.0, "max_new_tokens": 7, "return_full_text": False}}),
        (GREEDY | {"return_full_text": False, "add_special_tokens": False}, {}),
        (GREEDY | {"truncation": True}, {"pipeline_kwargs": {"tokenizer_encode_kwargs": {"max_length": 6}}}),
        ({"do_sample": False, "max_length": 44}, {}),
        (GREEDY | {"num_beams": 3, "no_repeat_ngram_size": 2}, {}),
        ({"do_sample": False, "max_length": 44, "num_beams": 2, "eos_token_id": list(range(3, 60))}, {}),
    ],
)
def test_a_pipeline_gives_the_same_text(model, settings, call):
    ours, theirs = both(model, **settings)
    prompts = [SHOTS, "<s>Hi", [("system", "Be brief."), ("human", "Why?")]]
    expected, before = theirs.batch(prompts, **call), ours.stats().steps

    assert ours.batch(prompts, **call) == expected
    assert asyncio.run(ours.abatch(prompts, return_exceptions=True, **call)) == expected
    assert ours.stats().steps > before
    assert ours.stats().pages_in_use == 0


@pytest.mark.parametrize("call", [{}, {"skip_prompt": False}])
def test_a_stream_gives_the_same_text(model, call):
    ours, theirs = both(model, **GREEDY)
    assert "".join(ours.stream(SHOTS, **call)) == "".join(theirs.stream(SHOTS, **call))


def test_only_the_models_own_end_tokens_end_an_answer(model):
    ours, theirs = both(model, **GREEDY, sequence_bias=[[[tiny.EOS], 99.0]], skip_special_tokens=False)
    assert ours.invoke("Hi") == theirs.invoke("Hi") == "Hi" + "</s>" * 12


def test_langchains_stop_is_left_out_and_a_pipelines_is_kept(model):
    ours, theirs = both(model, **GREEDY, suppress_tokens=[*range(3), *range(90, tiny.VOCAB)])
    answer = theirs.invoke(SHOTS, skip_prompt=True)
    stop, kept = answer[5:7], answer.partition(answer[5:7])[0]
    assert ours.invoke(stop + SHOTS, stop=[stop]).startswith(stop + SHOTS)
    assert ours.invoke(SHOTS, stop=[stop]) == SHOTS + kept
    assert "".join(ours.stream(SHOTS, stop=[stop])) == kept
    assert ours.invoke(SHOTS, pipeline_kwargs={"stop_strings": [stop]}) == SHOTS + kept + stop


def test_from_model_id_has_a_pipelines_defaults(model, tmp_path):
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for settings in (GREEDY, {"top_k": 1, "max_length": 30, "truncation": True}):
        arguments = {"model_id": str(tmp_path), "task": "text-generation", "pipeline_kwargs": settings}
        ours, theirs = PagedLLM.from_model_id(**arguments), HuggingFacePipeline.from_model_id(**arguments)
        assert ours.invoke(SHOTS) == theirs.invoke(SHOTS)

    torch.manual_seed(0)
    result = PagedLLM.from_model_id(str(tmp_path)).generate([SHOTS] * 2)
    assert result.generations[0][0].text != result.generations[1][0].text
    assert result.llm_output["token_usage"]["completion_tokens"] == 2 * 256


def test_apply_chat_template_brings_the_template_back(model):
    ours, _ = both(model, **GREEDY)
    expected = PagedLLM(model, tokenizer=tiny.tokenizer(), **GREEDY).invoke(SHOTS)
    assert PagedLLM(pipeline=ours.model, apply_chat_template=True).invoke(SHOTS) == expected != ours.invoke(SHOTS)


def test_the_cache_tells_apart_what_pipelines_return(model):
    cache, pairs = InMemoryCache(), [both(model, **GREEDY, return_full_text=full) for full in (True, False)]
    for ours, theirs in pairs:
        ours.cache = cache
        assert ours.invoke(SHOTS) == theirs.invoke(SHOTS)


def test_a_chat_model_has_stocks_beams_and_max_length(model):
    tokenizer, ends = tiny.tokenizer(), list(range(3, 40))
    settings = {"num_beams": 4, "num_return_sequences": 3, "max_length": 34, "eos_token_id": ends}
    ids = tokenizer("user: Hi</s>assistant:", return_tensors="pt")
    rows = model.generate(**ids, **settings, pad_token_id=3)[:, ids.input_ids.shape[1] :].tolist()
    expected = [tokenizer.decode([t for t in row if t not in ends], skip_special_tokens=True) for row in rows]
    chat = ChatPagedLLM(model, tokenizer=tokenizer, **settings)

    (answers,) = chat.generate_prompt([chat._convert_input("Hi")]).generations

    assert [each.text.rstrip("\ufffd") for each in answers] == [text.rstrip("\ufffd") for text in expected]
    assert "".join(chunk.text for chunk in chat.stream("Hi", n=1)) == answers[0].text
    with pytest.raises(UnsupportedError, match="tools"):
        chat.bind_tools([{"name": "go", "parameters": {"type": "object"}}]).invoke("Hi")
    with pytest.raises(UnsupportedError, match="lora_request"):
        chat.invoke("Hi", lora_request=LoRARequest("a", 1, "nowhere"))
    for beams in (4, 1):
        with pytest.raises(InvalidRequestError, match="max_length"):
            chat.invoke("x" * 40, num_beams=beams, n=1)


def test_the_cache_tells_a_pipelines_temperature_from_ours(model):
    ours, theirs = both(model, **GREEDY)
    shared = {"pipeline": ours.model, "cache": InMemoryCache(), "seed": 0}
    greedy = PagedLLM(**shared | {"seed": None}, pipeline_kwargs={"temperature": 5.0, "seed": 0}).invoke(SHOTS)
    assert greedy == theirs.invoke(SHOTS) != PagedLLM(**shared, temperature=5.0).invoke(SHOTS)


def test_a_calls_max_length_counts_as_the_pipelines_would(model):
    ours, theirs = both(model, do_sample=False)
    assert ours.invoke(SHOTS, max_length=30) == theirs.invoke(SHOTS, pipeline_kwargs={"max_length": 30})


def test_a_pipelines_labels_are_accepted_and_a_new_model_in_it_is_followed(model):
    _, theirs = both(model, **GREEDY)
    ours = PagedLLM(pipeline=theirs.pipeline, model_id="any", model_kwargs={"device_map": "auto"})
    assert ours.pipeline is theirs.pipeline
    before = ours.invoke(SHOTS)
    ours.pipeline.model = tiny.model(seed=1)
    assert ours.invoke(SHOTS) == theirs.invoke(SHOTS) != before


@pytest.mark.parametrize("more", [{}, {"add_special_tokens": False}])
def test_a_chat_gets_the_bos_that_its_template_leaves_to_the_pipeline(model, more):
    _, theirs = both(model, **GREEDY, **more, return_full_text=False)
    tokenizer = theirs.pipeline.tokenizer
    tokenizer.chat_template = tokenizer.chat_template.removeprefix("<s>")
    reply, expected = (
        ChatPagedLLM(llm=theirs).invoke("Why?"),
        ChatHuggingFace(llm=theirs, tokenizer=tokenizer).invoke("Why?"),
    )
    assert reply.content == expected.content.rstrip("\ufffd")
    assert reply.usage_metadata["input_tokens"] == len("user: Why?.assistant:") + (not more)


@pytest.mark.parametrize("call", [{"repetition_penalty": None}, {"max_new_tokens": None, "max_length": 30}])
@pytest.mark.parametrize("source", ["pipeline", "from_model_id", "generation_config"])
def test_none_in_a_call_takes_a_pipelines_setting_back(tmp_path, source, call):
    model, penalty = tiny.model(), {"repetition_penalty": 0.2}
    if source == "generation_config":
        model.generation_config.update(**penalty)
    ours, theirs = both(model, **GREEDY, **({} if source == "generation_config" else penalty))
    if source == "from_model_id":
        model.save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        ours = PagedLLM.from_model_id(str(tmp_path), "text-generation", pipeline_kwargs=GREEDY | penalty)
    assert ours.invoke(SHOTS) == theirs.invoke(SHOTS)
    assert (
        ours.invoke(SHOTS, pipeline_kwargs=call) == theirs.invoke(SHOTS, pipeline_kwargs=call) != theirs.invoke(SHOTS)
    )
