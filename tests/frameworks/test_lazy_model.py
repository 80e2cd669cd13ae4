import copy
import pickle
from unittest.mock import Mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import loras
import tiny
from pagedllm import LLM, InvalidRequestError, UnsupportedError
from pagedllm.frameworks import LazyModel, Text, check_decoding
from pagedllm.insides import loaded_model


@pytest.fixture
def folder(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_nothing_loads_until_it_is_needed():
    lazy = LazyModel("./no such folder")
    assert copy.deepcopy(lazy) is lazy
    with pytest.raises((OSError, ValueError), match="no such folder"):
        lazy.llm()


def test_objects_on_one_name_share_an_engine_until_the_folder_changes(folder):
    first, second = LazyModel(folder), pickle.loads(pickle.dumps(LazyModel(str(folder))))
    first.llm().generate("Hello", tiny.greedy(3))
    assert second.llm().stats().generated_tokens == 3

    tiny.model(seed=1).save_pretrained(folder)
    assert LazyModel(folder).llm().stats().generated_tokens == 0


def test_an_adapters_folder_is_loaded_again_once_its_base_has_changed(folder, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    loras.saved(adapter, build=lambda: transformers.AutoModelForCausalLM.from_pretrained(folder))
    first, second, third = (LazyModel(adapter, tiny.tokenizer()) for _ in range(3))
    assert loaded_model(first.llm()) is loaded_model(second.llm())
    tiny.model(seed=1).save_pretrained(folder)
    assert loaded_model(third.llm()).lm_head.weight.equal(tiny.model(seed=1).lm_head.weight)


def test_split_models_are_told_apart_by_their_chat_template_and_revision(folder, monkeypatch):
    monkeypatch.setattr("pagedllm.calls.Calls.engine", lambda *_: Mock())  # and so no workers
    monkeypatch.setattr(LLM, "max_model_len", 9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    options, tokenizers = {"tensor_parallel_size": 2}, [tiny.tokenizer(), tiny.tokenizer()]
    tokenizers[1].chat_template = "{{ messages[0].content }}"
    first, second = (LazyModel(folder, tokenizer, options=options).llm() for tokenizer in tokenizers)
    assert first.get_tokenizer().chat_template != second.get_tokenizer().chat_template

    old, new = (LazyModel(folder, model_kwargs={"revision": name}, options=options) for name in ("old", "new"))
    assert old.identity() != new.identity()


def test_later_settings_win_only_where_they_are_given():
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.1)
    lazy = LazyModel(model, tiny.tokenizer())

    params = lazy.params({"stop": ["x"], "max_new_tokens": 7, "top_p": 0.5}, {"stop": None, "max_tokens": 9})

    assert (params.temperature, params.repetition_penalty, params.top_p) == (0.6, 1.1, 0.5)
    assert (params.stop, params.max_tokens) == (["x"], 9)
    assert lazy.params().max_tokens == 512
    assert lazy.params({"do_sample": False, "temperature": 0.7}).temperature == 0
    assert lazy.params({"do_sample": False}, {"temperature": 0.7}).temperature == 0.7


def test_what_the_sampler_cannot_do_is_refused_by_name():
    model = tiny.model()
    model.generation_config.guidance_scale = 4
    lazy = LazyModel(model, tiny.tokenizer())
    with pytest.raises(UnsupportedError, match="guidance_scale=4"):
        lazy.params()
    assert lazy.params({"guidance_scale": 1}).temperature == 0
    with pytest.raises(InvalidRequestError, match="no decoding setting temprature"):
        check_decoding({"temprature": 1})
    with pytest.raises(InvalidRequestError, match="max_tokens is 1 but max_new_tokens is 2"):
        check_decoding({"max_tokens": 1, "max_new_tokens": 2})
    with pytest.raises(InvalidRequestError, match="max_num_seqs cannot be set"):
        LazyModel(LLM(model, tiny.tokenizer()), options={"max_num_seqs": 1})


def test_a_pipeline_keeps_its_settings():
    def pipeline(**settings):
        return transformers.pipeline("text-generation", tiny.model(), tokenizer=tiny.tokenizer(), **settings)

    greedy = pipeline(max_new_tokens=12, do_sample=False, repetition_penalty=1.3, return_full_text=False)
    lazy = LazyModel(greedy)
    (output,) = lazy.llm().generate(Text("Hello", as_turn=False), lazy.params())

    assert (
        output.prompt_token_ids + output.outputs[0].token_ids
        == (greedy("Hello", return_tensors=True)[0]["generated_token_ids"])
    )
    assert LazyModel(pipeline(do_sample=True, temperature=0.3)).params().temperature == 0.3
    with pytest.raises(UnsupportedError, match="prefix"):
        LazyModel(pipeline(prefix="Once "))


def test_the_identity_follows_weights_adapters_and_defaults():
    def identity(model):
        return LazyModel(model, tiny.tokenizer()).identity()

    model = tiny.model()
    seen = [identity(model)]
    assert identity(tiny.model()) == seen[0]
    with torch.no_grad():
        model.lm_head.weight.mul_(1.01)
    seen.append(identity(model))
    model.generation_config.repetition_penalty = 1.2
    seen.append(identity(model))
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    seen.append(identity(adapted))
    with adapted.disable_adapter():
        seen.append(identity(adapted))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (Text("Hi {x}"), "<s>user: Hi {x}</s>assistant:"),
        (Text("user: is a word"), "<s>user: user: is a word</s>assistant:"),
        (Text("Explain user: a</s>"), "<s>user: Explain user: a</s></s>assistant:"),
        (Text("<s>system: a</s>user: b</s>assistant:"), "<s>system: a</s>user: b</s>assistant:"),
        (Text("user: b</s>assistant: Sure"), "<s>user: b</s>assistant: Sure"),
        (Text("Hi", as_turn=False), "<s>Hi"),
    ],
)
def test_text_is_templated_once(text, expected):
    llm = LLM(tiny.model(), tiny.tokenizer())
    assert llm.get_tokenizer().decode(llm.generate(text, tiny.greedy(1))[0].prompt_token_ids) == expected
