"""Coming from HuggingFacePipeline, ChatHuggingFace and VLLM."""

import pickle

import pytest
from transformers import pipeline

import pagedllm
import tiny
from pagedllm import LLM, PagedLLMError

pytest.importorskip("langchain_huggingface")

from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

from langchain_pagedllm import ChatPagedLLM, PagedLLM

GREEDY = {"max_new_tokens": 9, "do_sample": False, "repetition_penalty": 1.3, "return_full_text": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


def whole(text):
    """Stock keeps a character that the limit cuts in half."""
    return text.rstrip("\ufffd")


def test_from_model_id_gives_hugging_faces_answers(folder):
    arguments = {
        "model_id": folder,
        "task": "text-generation",
        "device": -1,
        "batch_size": 2,
        "pipeline_kwargs": GREEDY,
    }
    theirs, ours = HuggingFacePipeline.from_model_id(**arguments), PagedLLM.from_model_id(**arguments)
    assert whole(ours.invoke("Once upon", apply_chat_template=False)) == whole(theirs.invoke("Once upon"))

    # Left alone, ChatHuggingFace puts a second BOS before the template's.
    expected = whole(ChatHuggingFace(llm=theirs).invoke("Why?", pipeline_kwargs={"add_special_tokens": False}).content)
    for chat in (ChatPagedLLM(llm=ours), ChatPagedLLM(llm=theirs), ChatPagedLLM.from_model_id(**arguments)):
        assert whole(chat.invoke("Why?").content) == expected


def test_a_pipeline_brings_its_model_and_settings(folder):
    pipe = pipeline("text-generation", folder, **GREEDY)
    expected = HuggingFacePipeline(pipeline=pipe).invoke("Once upon")
    assert whole(PagedLLM(pipeline=pipe, apply_chat_template=False).invoke("Once upon")) == whole(expected)
    assert pagedllm.stats(pipe.model).generated_tokens == 9


def test_vllms_arguments(folder):
    sampling = {"top_k": 10, "top_p": 0.95, "temperature": 0.8, "presence_penalty": 0.5, "seed": 4}
    llm = PagedLLM(
        model=folder,
        **{"tensor_parallel_size": 1, "best_of": None, "use_beam_search": False, "dtype": "float32"},
        **{"max_new_tokens": 12, "ignore_eos": True, "vllm_kwargs": {"max_model_len": 200}, **sampling},
    )
    (expected,) = LLM(folder).chat(
        [{"role": "user", "content": "Hi"}], pagedllm.SamplingParams(max_tokens=12, **sampling)
    )
    assert llm.invoke("Hi") == expected.outputs[0].text
    assert llm.context_window == 200


def test_a_chat_models_settings_lie_over_its_llms_and_they_share_an_engine():
    engine = LLM(tiny.model(), tiny.tokenizer())
    llm = PagedLLM(engine, model_kwargs={"max_new_tokens": 5})
    chats = [ChatPagedLLM(llm=llm), ChatPagedLLM(llm=llm, max_tokens=7), ChatPagedLLM(llm=engine, max_new_tokens=3)]
    assert [chat.invoke("Hi").usage_metadata["output_tokens"] for chat in chats] == [5, 7, 3]
    assert engine.stats().generated_tokens == 15


def test_a_named_model_pickles(folder):
    llm = PagedLLM(folder, max_tokens=6)
    assert llm.invoke("Hi") == pickle.loads(pickle.dumps(llm)).invoke("Hi")


@pytest.mark.parametrize("kind", [PagedLLM, ChatPagedLLM])
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"temprature": 0}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"task": "summarization"}, "task"),
        ({"backend": "openvino"}, "backend"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"logit_bias": {"one": 2}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 3, "max_new_tokens": 4}, "max_new_tokens"),
        ({"pipeline_kwargs": {"num_beams": 0}}, "num_beams"),
        ({"num_beams": 4, "logit_bias": {5: 1.0}}, "logit_bias"),
        ({"timeout": 0}, "timeout"),
        ({"max_retries": -1}, "max_retries"),
        ({"pipeline_kwargs": {"truncation": True}}, "truncation"),
        ({"pipeline_kwargs": {"return_full_text": True}}, "return_full_text"),
        ({"model_kwargs": {"max_length": 0}}, "max_length"),
        ({"vllm_kwargs": {"quantization": "awq"}}, "quantization"),
        ({"device": 0, "device_map": "auto"}, "device"),
        ({"model_id": "another/model"}, "model_id"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_loading(kind, arguments, named):
    with pytest.raises(PagedLLMError, match=named):
        kind("not/loaded", **arguments)


def test_a_temperature_does_not_undo_the_do_sample_given_with_it():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    plain = PagedLLM(model, tokenizer=tokenizer, max_tokens=12)
    both = {"temperature": 9.0, "pipeline_kwargs": {"do_sample": False}}

    assert PagedLLM(model, tokenizer=tokenizer, max_tokens=12, **both).invoke("a") == plain.invoke("a")
    assert plain.invoke("a", **both) == plain.invoke("a")


@pytest.mark.parametrize(("own", "call"), [({"top_logprobs": 2}, {"logprobs": True}), ({}, {"top_logprobs": 2})])
def test_logprobs_and_top_logprobs_may_be_given_apart(own, call):
    llm = PagedLLM(tiny.model(), tokenizer=tiny.tokenizer(), max_tokens=1, logprobs=True, **own)
    (token,) = llm.generate(["a"], **call).generations[0][0].generation_info["logprobs"]["content"]
    assert len(token["top_logprobs"]) == 2
