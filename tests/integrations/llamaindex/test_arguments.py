"""Moving over from HuggingFaceLLM and Vllm."""

import asyncio
import copy
import inspect
import pickle
import threading

import pytest
import torch

pytest.importorskip("llama_index.core")

from llama_index.core import PromptTemplate, Settings
from llama_index.core.llms import ChatMessage
from tokenizers import decoders
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline

import pagedllm
import tiny
from llama_index.llms.pagedllm import PagedLLM
from pagedllm import PagedLLMError
from pagedllm.insides import loaded_model


@pytest.fixture
def loads(monkeypatch):
    """The thread of each load of weights."""
    threads, load = [], AutoModelForCausalLM.from_pretrained

    def recording(*args, **kwargs):
        threads.append(threading.current_thread())
        return load(*args, **kwargs)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", recording)
    return threads


@pytest.mark.parametrize(
    "own_format",
    [
        {"completion_to_prompt": lambda text: f"Q: {text} A:", "messages_to_prompt": lambda chat: f"[{chat[0]}]"},
        {"query_wrapper_prompt": "Q: {query_str} A:", "messages_to_prompt": lambda chat: f"[{chat[0]}]"},
        {"messages_to_prompt": lambda chat: f"[{chat[0]}]"},
    ],
)
def test_the_arguments_of_huggingfacellm_give_its_answers(folder, own_format):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    defaults = {name: parameter.default for name, parameter in inspect.signature(stock.__init__).parameters.items()}
    del defaults["self"]
    arguments = defaults | own_format
    arguments.update(
        model_name=folder,
        tokenizer_name=folder,
        context_window=1024,
        max_new_tokens=12,
        device_map="cpu",
        stopping_ids=[2],
        tokenizer_kwargs={"max_length": 1024},
        tokenizer_outputs_to_remove=["token_type_ids"],
        model_kwargs={"torch_dtype": torch.float32},
        generate_kwargs={"do_sample": False, "repetition_penalty": 1.3},
    )

    def answers(llm):
        texts = [
            llm.complete("Hi").text,
            llm.predict(PromptTemplate("Hi")),
            llm.chat([ChatMessage("Hi")]).message.content,
        ]
        return texts

    assert answers(PagedLLM(**arguments)) == answers(stock(**arguments))


def test_the_arguments_of_vllm_work(folder, tmp_path, tokenizer):
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": -1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    sampling |= {"n": 1, "stop": ["END"], "ignore_eos": True, "logprobs": None}
    llm = PagedLLM(
        model=folder,
        tensor_parallel_size=1,
        trust_remote_code=False,
        best_of=None,
        max_new_tokens=12,
        dtype="float32",
        download_dir=str(tmp_path),
        vllm_kwargs={"swap_space": 1, "gpu_memory_utilization": 0.5, "max_model_len": 256},
        api_url="",
        is_chat_model=False,
        **sampling,
    )
    expected = pagedllm.LLM(folder).generate("Hi", pagedllm.SamplingParams(max_tokens=12, seed=1, **sampling))
    assert llm.complete("Hi", formatted=True, seed=1).text == expected[0].outputs[0].text
    assert 200 < llm.metadata.context_window <= 256


@pytest.mark.parametrize(
    "arguments",
    [
        {"temprature": 1},
        {"tensor_parallel_size": 2},
        {"api_url": "anywhere"},
        {"n": 2},
        {"best_of": 3},
        {"device_map": "cpu"},
        {"download_dir": "here"},
        {"tokenizer_kwargs": {"legacy": False}},
        {"max_tokens": 9},
        {"prompt_logprobs": 1},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(make, arguments):
    with pytest.raises(PagedLLMError, match=next(iter(arguments))):
        make(**arguments)


def test_a_dtype_in_model_kwargs_counts(folder):
    llm = PagedLLM(folder, model_kwargs={"torch_dtype": torch.bfloat16})
    assert loaded_model(llm._model.llm()).dtype == torch.bfloat16


def test_objects_on_one_model_share_its_engine(make, model, tokenizer):
    pipe = pipeline("text-generation", model, tokenizer=tokenizer)
    adapters = [
        make(),
        PagedLLM(pagedllm.LLM(model, tokenizer), max_tokens=8),
        PagedLLM(pipeline=pipe, max_tokens=8, do_sample=False, stock_text=False),
    ]
    assert len({each.complete("Hi", formatted=True).text for each in adapters}) == 1
    assert pagedllm.stats(model).generated_tokens == 24


@pytest.mark.parametrize(("method", "prompt"), [("acomplete", "Hi"), ("apredict", PromptTemplate("Hi"))])
def test_the_model_loads_once_on_first_use_and_off_the_event_loop(folder, loads, method, prompt):
    Settings.llm, other = PagedLLM(folder, max_tokens=1), PagedLLM(folder, max_tokens=1)
    assert loads == []
    asyncio.run(getattr(Settings.llm, method)(prompt))
    other.complete("Hi")
    assert len(loads) == 1
    assert loads[0] is not threading.current_thread()


def test_defaults_come_from_the_model(make, model):
    assert make(max_new_tokens=None).metadata.num_output == 512
    assert make(max_new_tokens=None, context_window=1024).metadata.num_output == 256
    model.generation_config.max_new_tokens = 3
    assert make(max_new_tokens=None).complete("Hi").raw["usage"]["completion_tokens"] == 3


def test_every_end_token_of_the_generation_config_is_honoured(make, model, tokenizer):
    ids = tokenizer.encode("Hi")
    model.generation_config.eos_token_id = [tiny.EOS, tiny.solo(model, ids, 5)[-1]]
    expected = ("stop", len(tiny.solo(model, ids, 30)))
    llm = make(max_new_tokens=30)
    for response in (llm.complete("Hi", formatted=True), list(llm.stream_complete("Hi", formatted=True))[-1]):
        assert (response.raw["finish_reason"], response.raw["usage"]["completion_tokens"]) == expected


def test_copies_answer_alike(folder):
    llm = PagedLLM(folder, max_tokens=8, temperature=0.9, seed=3, system_prompt="S", dtype="bfloat16")
    copies = [pickle.loads(pickle.dumps(llm)), copy.deepcopy(llm), PagedLLM.from_json(llm.to_json())]
    assert [each.complete("Hi").text for each in copies] == [llm.complete("Hi").text] * 3


@pytest.mark.parametrize("has_own", [True, False])
def test_a_template_in_chat_template_kwargs_is_the_one_in_use(make, tokenizer, sent, has_own):
    tokenizer.chat_template = tokenizer.chat_template if has_own else None
    template = "{% for m in messages if m.role != 'system' %}[Q]{{ m.content }}[A]{% endfor %}"
    llm = make(chat_template_kwargs={"chat_template": template}, system_prompt="Be brief.")

    llm.complete("Hi")
    make(chat_template_kwargs={"chat_template": template}).complete("[Q]Hi[A]")

    assert [text.removeprefix("<s>") for text in sent] == ["[Q]Be brief.\n\nHi[A]", "[Q]Hi[A]"]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "length_penalty": 0.5}, {"max_length": 9}])
def test_a_migration_sends_a_string_raw_and_answers_as_huggingfacellm(folder, settings):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    arguments = {"model_name": folder, "tokenizer_name": folder, "max_new_tokens": 8, "generate_kwargs": settings}
    ours, theirs, shots = PagedLLM(**arguments), stock(**arguments), "a=1 b=2 c="
    expected = theirs.complete(shots).text

    texts = [ours.complete(shots).text, ours.predict(PromptTemplate(shots)), list(ours.stream_complete(shots))[-1].text]

    assert texts == [expected] * 3
    assert ours.stats().steps > 0
    assert PagedLLM(**arguments, template_text=True).complete(shots).text.rstrip("\ufffd") != expected.rstrip("\ufffd")
    assert not PagedLLM.from_json(ours.to_json()).template_text
    assert PagedLLM.from_json(PagedLLM(folder).to_json()).template_text
    assert PagedLLM(model_name=folder).metadata.num_output == stock.model_fields["max_new_tokens"].default


@pytest.mark.parametrize(
    "more",
    [
        {"generate_kwargs": {"sequence_bias": [[[tiny.EOS], 99.0], [[40], 98.0]], "no_repeat_ngram_size": 1}},
        {
            "generate_kwargs": {
                "eos_token_id": tiny.EOS,
                "sequence_bias": [[[tiny.EOS], 99.0], [[40], 98.0]],
                "min_new_tokens": 1,
            }
        },
        {"generate_kwargs": {"eos_token_id": 40, "sequence_bias": [[[40], 99.0]]}},
        {"generate_kwargs": {"eos_token_id": 40, "sequence_bias": [[[40], 99.0]], "num_beams": 2}},
        {"generate_kwargs": {"sequence_bias": [[[40], 99.0]]}, "stopping_ids": [40]},
        {"generate_kwargs": {"sequence_bias": [[[40], 99.0]], "min_new_tokens": 2}, "stopping_ids": [50278, 40]},
        {"generate_kwargs": {"sequence_bias": [[[40], 99.0]], "eos_token_id": 41}, "stopping_ids": [40]},
        {"generate_kwargs": {"sequence_bias": [[[40], 99.0]], "eos_token_id": 40}, "stopping_ids": []},
        {"generate_kwargs": {"sequence_bias": [[tiny.tokenizer().encode("€", add_special_tokens=False)[:1], 99.0]]}},
        {"generate_kwargs": {"sequence_bias": [[[tiny.EOS], 99.0], [[tiny.EOS, 40], 999.0]], "min_new_tokens": 2}},
    ],
)
def test_a_migration_ends_where_huggingfacellm_does(folder, more):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    arguments = {"model_name": folder, "tokenizer_name": folder, "max_new_tokens": 2, **more}
    ours, expected = PagedLLM(**arguments), stock(**arguments).complete("a=1").text
    assert expected
    assert ours.complete("a=1").text == list(ours.stream_complete("a=1"))[-1].text == expected
    assert PagedLLM.from_json(ours.to_json()).complete("a=1").text == expected


@pytest.mark.parametrize("drops_first_space", [True, False])
def test_a_migration_begins_as_huggingfacellm_does(folder, tokenizer, drops_first_space):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    if drops_first_space:
        backend = tokenizer.backend_tokenizer
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", 1, 0)])
        tokenizer.save_pretrained(folder)
    settings = {"sequence_bias": [[tokenizer.encode(" ", add_special_tokens=False), 99.0]]}
    arguments = {"model_name": folder, "tokenizer_name": folder, "max_new_tokens": 3, "generate_kwargs": settings}
    ours, expected = PagedLLM(**arguments), stock(**arguments).complete("a=1").text
    assert expected == " " * (3 - drops_first_space)
    assert ours.complete("a=1").text == "".join(each.delta for each in ours.stream_complete("a=1")) == expected


def test_a_temperature_in_a_migrations_generate_kwargs_does_not_turn_sampling_on(folder):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    arguments = {"model_name": folder, "tokenizer_name": folder, "max_new_tokens": 12}
    hot = {"generate_kwargs": {"temperature": 50.0}}
    greedy, ours = stock(**arguments, **hot).complete("a=1").text, PagedLLM(**arguments, **hot)
    assert ours.complete("a=1").text == PagedLLM.from_json(ours.to_json()).complete("a=1").text == greedy
    assert ours.complete("a=1", temperature=50.0).text != greedy
    by_name = PagedLLM.from_json(PagedLLM(**arguments, temperature=50.0).to_json())
    assert by_name.complete("a=1").text != greedy
    GenerationConfig(do_sample=True).save_pretrained(folder)
    assert PagedLLM(**arguments, **hot).complete("a=1").text != greedy


@pytest.mark.parametrize(
    "more",
    [{}, {"is_chat_model": True}, {"query_wrapper_prompt": "Q: {query_str}", "completion_to_prompt": "<{}>".format}],
)
def test_a_loaded_model_migrates_and_has_its_system_prompt_where_huggingfacellm_does(model, tokenizer, more):
    stock = pytest.importorskip("llama_index.llms.huggingface").HuggingFaceLLM
    tokenizer.chat_template = tokenizer.chat_template.removeprefix("<s>")  # the tokenizer still adds one
    letters = {"suppress_tokens": [token for token in range(tiny.VOCAB) if not tokenizer.decode(token).isalnum()]}
    arguments = {"model": model, "tokenizer": tokenizer, "system_prompt": "Be a pirate.", "generate_kwargs": letters}

    def answers(kind):
        llm = kind(**arguments, **more, max_new_tokens=8)
        streamed = "".join(each.delta for each in llm.stream_complete("Hi"))
        chat = llm.chat([ChatMessage("Hi")]).message.content
        return llm.complete("Hi").text, streamed, chat, llm.predict(PromptTemplate("Hi"))

    assert answers(PagedLLM) == answers(stock)
    assert pagedllm.stats(model).generated_tokens == 32


def test_a_migrated_chat_marks_a_last_character_that_is_cut(folder, tokenizer):
    first_byte = tokenizer.encode("€", add_special_tokens=False)[:1]
    llm = PagedLLM(model_name=folder, max_new_tokens=1, generate_kwargs={"sequence_bias": [[first_byte, 99.0]]})
    assert llm.chat([ChatMessage("Hi")]).message.content == tokenizer.decode(first_byte) != ""


def test_a_migration_refuses_stopping_ids_with_beams(folder):
    with pytest.raises(PagedLLMError, match="stopping_ids"):
        PagedLLM(model_name=folder, stopping_ids=[40], num_beams=2).complete("a=1")


def test_a_calls_max_completion_tokens_is_not_capped_as_a_default(make):
    llm = make(max_new_tokens=None, context_window=40, ignore_eos=True)
    assert llm.complete("Hi", max_completion_tokens=12).raw["usage"]["completion_tokens"] == 12


def test_max_length_includes_the_prompt(make):
    assert make(max_new_tokens=None, max_length=40).complete("Hi").raw["usage"]["total_tokens"] == 40


def test_metadata_follows_the_fields_that_shape_a_prompt(make, tokenizer):
    llm = make()
    window = llm.metadata.context_window
    llm.chat_template_kwargs["mood"] = "12345"
    assert llm.metadata.context_window == window - 5
    tokenizer.chat_template += "123"
    assert llm.metadata.context_window == window - 8
