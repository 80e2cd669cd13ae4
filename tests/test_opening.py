"""What `LLM` loads by name, and vLLM's arguments for that."""

import base64
import json
import os
import shutil
from importlib.resources import files

import pytest
import torch
import transformers
from transformers import AutoTokenizer, set_seed

import loras
import seeing
import tiny
from pagedllm import LLM, InvalidRequestError, LoRARequest, SamplingParams, UnsupportedError

(ROW,) = tiny.prompts(20)
ASK = [{"role": "user", "content": "Hi"}]


def answer(llm, params=None):
    return llm.generate(ROW, params or tiny.greedy(8))[0].outputs[0].token_ids


def saved(folder, model=None):
    (model or tiny.model()).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_a_revision_is_found_in_the_download_dir(tmp_path):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "v2")):
        (repository / "refs" / branch).write_text(commit := str(seed) * 40)
        (saved(repository / "snapshots" / commit, tiny.model(seed=seed)) / "chat_template.jinja").write_text(branch)
    place = {"download_dir": tmp_path, "model_kwargs": {"local_files_only": True}}

    llm = LLM("some/model", revision="v2", **place)
    assert (answer(llm), llm.get_tokenizer().chat_template) == (tiny.solo(tiny.model(seed=1), ROW, 8), "v2")
    llm = LLM("some/model", tokenizer_revision="v2", **place)
    assert (answer(llm), llm.get_tokenizer().chat_template) == (tiny.solo(tiny.model(), ROW, 8), "v2")
    assert LLM("some/model", "some/model", revision="v2", **place).get_tokenizer().chat_template == "v2"


def test_a_draft_model_and_an_adapter_are_found_in_the_download_dir(tmp_path):
    def snapshot(name):
        (refs := tmp_path / f"models--some--{name}" / "refs").mkdir(parents=True)
        (refs / "main").write_text("0" * 40)
        return refs.parent / "snapshots" / ("0" * 40)

    saved(snapshot("model"))
    _, tuned = loras.saved(snapshot("adapter"))
    place = {"download_dir": tmp_path, "model_kwargs": {"local_files_only": True}}
    with LLM("some/model", spec_model="some/model", **place) as llm:
        (output,) = llm.generate(ROW, tiny.greedy(8), lora_request=LoRARequest("a", 1, "some/adapter"))
        assert output.outputs[0].token_ids == tiny.solo(tuned, ROW, 8)
        assert answer(llm) == tiny.solo(tiny.model(), ROW, 8)


def test_an_adapters_folder_loads_on_its_base_with_its_own_tokenizer_if_it_has_one(tmp_path):
    base, adapter = saved(tmp_path / "base"), tmp_path / "adapter"
    _, tuned = loras.saved(adapter, build=lambda: transformers.AutoModelForCausalLM.from_pretrained(base))
    llm = LLM(adapter, hf_overrides={"max_position_embeddings": 99})
    assert (answer(llm), llm.max_model_len) == (tiny.solo(tuned, ROW, 8), 99)
    assert llm.get_tokenizer().chat_template == tiny.tokenizer().chat_template
    tiny.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert LLM(adapter).chat(ASK, tiny.greedy(1))[0].prompt == "Q: Hi A:"
    (adapter / "chat_template.jinja").unlink()
    own = LLM(adapter).get_tokenizer()
    assert (own.name_or_path, own.chat_template) == (str(adapter), tiny.tokenizer().chat_template)


def test_a_token_with_a_line_break_is_refused_but_not_shown(tmp_path):
    for arguments in ({"hf_token": "hf_made_up\n"}, {"model_kwargs": {"token": "hf_made_up\n"}}):
        with pytest.raises(InvalidRequestError, match="token holds whitespace") as caught:
            LLM(tmp_path, **arguments)
        assert "made_up" not in str(caught.value)


def test_ngram_is_no_draft_models_name():
    llm = LLM(tiny.model(), spec_model="ngram", spec_tokens=2)
    assert llm._attachment.options.current().speculative_config == {"method": "ngram", "num_speculative_tokens": 2}


def test_a_bin_file_gives_its_weights_and_runs_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (saved(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), tmp_path / "pytorch_model.bin")
    assert answer(LLM(tmp_path)) == tiny.solo(tiny.model(), ROW, 8)

    torch.save({**tiny.model().state_dict(), "more": Code()}, tmp_path / "pytorch_model.bin")
    for more, message in (({}, "could run code"), ({"weights_only": False}, "weights_only=False")):
        with pytest.raises(InvalidRequestError, match=message):
            LLM(tmp_path, model_kwargs=more)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_hears_answers_text(tmp_path):
    ears = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.Qwen2AudioConfig(audio_config=ears, text_config=tiny.model("qwen2").config.to_dict())
    config.initializer_range = 0.2
    model = transformers.Qwen2AudioForConditionalGeneration(config).eval()
    assert answer(LLM(saved(tmp_path, model))) == tiny.solo(model, ROW, 8)


def test_an_image_text_checkpoint_sees_unless_it_is_told_not_to(tmp_path):
    model, processor = seeing.build()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    chat = [seeing.turn(seeing.picture(0), "Hi")]
    expected = seeing.stock(model, seeing.inputs_of(processor, chat))
    assert seeing.tokens_of(LLM(tmp_path).chat(chat, tiny.greedy(8))[0]) == expected
    with pytest.raises(InvalidRequestError, match="may have 0"):
        LLM(tmp_path, language_model_only=True).chat(chat)


def test_hf_overrides_change_the_config(tmp_path):
    def rope(**more):
        return tiny.model(rope_parameters={"rope_type": "default", "rope_theta": 50.0, **more})

    saved(tmp_path, rope())
    scaling = {"rope_type": "linear", "factor": 4.0}
    assert (expected := tiny.solo(rope(**scaling), ROW, 8)) != tiny.solo(rope(), ROW, 8)
    for changes in ({"rope_scaling": scaling}, lambda _: rope(**scaling).config):
        assert answer(LLM(tmp_path, hf_overrides=changes)) == expected


def test_a_seed_repeats_a_script_and_minus_one_is_none():
    model = tiny.model()

    def script(torch_seed, params=None, **arguments):
        set_seed(torch_seed)
        llm = LLM(model, **arguments)
        return [answer(llm, params or SamplingParams()) for _ in range(2)]

    first, second = script(0, seed=0)
    assert first != second
    assert script(1, seed=0) == [first, second] != script(0, seed=1)
    assert script(2, seed=-1) == script(2, SamplingParams(seed=-1)) == script(2) != script(3)


def test_default_params_follow_vllms_rule_only_when_asked():
    model = tiny.model()
    model.generation_config.update(top_p=0.5, max_new_tokens=3, do_sample=False)
    llm = LLM(model, tiny.tokenizer())
    assert llm.get_default_sampling_params() == SamplingParams(top_p=0.5, max_tokens=3)
    assert llm.generate(ROW)[0].outputs[0].token_ids == tiny.solo(model, ROW, 3)
    llm = LLM(model, generation_config="vllm", override_generation_config={"temperature": 0})
    assert llm.generate(ROW)[0].outputs[0].token_ids == tiny.solo(model, ROW, 16)


def test_max_model_len_minus_one_is_what_the_pool_holds():
    assert LLM(tiny.model(), max_model_len=-1).max_model_len == 1024
    llm = LLM(tiny.model(), max_model_len=-1, kv_cache_memory_bytes=2 * tiny.PAGE_BYTES)
    assert llm.max_model_len == len(ROW) + len(answer(llm, tiny.greedy(500))) == 32


def test_a_chat_template_is_a_text_or_a_file_and_leaves_the_tokenizer_alone(tmp_path):
    (file := tmp_path / "template.jinja").write_text(template := "[{{ messages[0].content }}]")
    model, tokenizer = tiny.model(), tiny.tokenizer()
    for given in (template, file, str(file)):
        assert LLM(model, tokenizer, chat_template=given).chat(ASK)[0].prompt == "[Hi]"
    assert tokenizer.chat_template == tiny.tokenizer().chat_template


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"revision": "a", "model_kwargs": {"revision": "b"}}, "revision is given, and model_kwargs has another"),
        ({"chat_template": "no-such-file"}, "neither Jinja nor a file"),
        ({"hf_overrides": {"architectures": ["Other"]}}, "hf_overrides sets architectures"),
        ({"hf_overrides": {"unknown": 1}}, "hf_overrides sets unknown"),
        ({"hf_overrides": {"hidden_act": "gelu"}, "tensor_parallel_size": 2}, "hf_overrides cannot be combined"),
        ({"quantization": "fp8"}, "not quantised in that way"),
        ({"generation_config": "a/folder"}, "generation_config must be"),
        ({"override_generation_config": {"top_p": 7}}, "top_p must be"),
        ({"seed": "1"}, "seed must be"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal=True"),
        ({"gpu_memory_utilization": 10**5000}, "is too large to print"),
    ],
    ids=range(11),
)
def test_a_mistake_is_named_before_any_weight_is_read(tmp_path, arguments, message):
    tiny.model().config.save_pretrained(tmp_path)
    with pytest.raises((InvalidRequestError, UnsupportedError), match=message):
        LLM(tmp_path, **arguments)


def test_a_loaded_model_takes_no_loading_argument_but_its_own_quantization():
    with pytest.raises(InvalidRequestError, match="revision is for loading"):
        LLM(tiny.model(), revision="v2")
    with pytest.raises(UnsupportedError, match="not quantised in that way"):
        LLM(tiny.model(), quantization="awq")


def test_a_tekken_file_gives_a_tokenizer_with_its_bos_and_eos(tmp_path):
    tiny.model("mistral", vocab_size=300).save_pretrained(tmp_path)
    words = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 300, "default_num_special_tokens": 44}
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[TOOL_CALLS]", "[PREFIX]", "[SUFFIX]"]
    names += [f"[{end}{name}]" for name in ("AVAILABLE_TOOLS", "TOOL_RESULTS") for end in ("", "/")]
    special = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    tekken = {"config": {"pattern": r"\S+|\s+", "version": "v3", **sizes}, "vocab": words, "special_tokens": special}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    llm = LLM(tmp_path)
    assert llm.generate("Hi")[0].prompt_token_ids == [1, 44 + ord("H"), 44 + ord("i")]
    assert llm.get_tokenizer().eos_token_id == 2


@pytest.mark.slow
def test_prompts_have_mistral_commons_own_tokens(tmp_path):
    data = files(pytest.importorskip("mistral_common")) / "data"
    tiny.model("mistral", vocab_size=131072).save_pretrained(tmp_path)
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    theirs, llm = AutoTokenizer.from_pretrained(tmp_path), LLM(tmp_path, tokenizer_mode="mistral")
    assert type(theirs).__name__ == "MistralCommonBackend"

    text = "Hello, 'The' 12345 wörld\n\n  x"
    (output,) = llm.generate(text, tiny.greedy(8))
    assert output.prompt_token_ids == theirs.encode(text)
    assert output.outputs[0].text == theirs.decode(output.outputs[0].token_ids, skip_special_tokens=True)
    chat = [{"role": "system", "content": "Be brief."}, *ASK, {"role": "assistant", "content": "Yes?"}]
    chat.append({"role": "user", "content": "What is [INST]?"})
    assert llm.chat(chat)[0].prompt_token_ids == theirs.apply_chat_template(chat)["input_ids"]

    model, _ = seeing.build()
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), theirs, image_token="[IMG]")
    model.resize_token_embeddings(131072, mean_resizing=False)
    assert LLM(model, processor).chat(chat)[0].prompt_token_ids == theirs.apply_chat_template(chat)["input_ids"]
