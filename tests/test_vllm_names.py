"""Each of vLLM's names works, is accepted and changes nothing, or is refused by name."""

import inspect
import json
from functools import partial
from unittest import mock

import pytest
import torch
from tqdm import tqdm
from transformers import set_seed

import seeing
import tiny
import vllm_arguments as vllms
from pagedllm import LLM, BeamSearchParams, LoRARequest, PagedLLMError, SamplingParams, StructuredOutputsParams
from pagedllm import UnsupportedError as Refused
from pagedllm.insides import with_options_of
from pagedllm.models import loading

ODD = object()  # a value that asks for something, whatever the name
ASK = [{"role": "user", "content": "Hi"}]
IMAGE = {"prompt": "<image>Hi", "multi_modal_data": {"image": seeing.picture(0)}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


def walk(names, run, working):
    """`working` gives each such name a value, or the arguments before and after. `run` returns all that it shows."""
    assert working.keys() <= set(names)
    usual, accepted = run(), {}
    for name in names:
        if name in working:
            before, after = working[name] if isinstance(working[name], tuple) else (None, {name: working[name]})
            assert name in after
            assert run(**after) != (usual if before is None else run(**before)), f"{name} changes nothing"
            continue
        try:
            run(**{name: ODD})
        except Refused as error:
            refusal = str(error)
        else:
            accepted[name], refusal = ODD, None
        assert refusal is None or refusal.startswith(f"pagedllm does not support vLLM's {name}. ")
    assert run(**accepted) == usual


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny.model(), tiny.tokenizer()) as llm:
        yield llm


@pytest.fixture(scope="module")
def seer():
    with LLM(*seeing.build("idefics3")) as llm:
        yield llm


def shown(outputs):
    return [(x.prompt_token_ids, x.prompt_logprobs, x.outputs) for x in outputs]


ENGINE_OPTIONS = {  # the engine's own tests show what each does
    "block_size": 32,
    "enable_lora": True,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.1,
    "kv_cache_dtype": "fp8",
    "kv_cache_memory_bytes": 2**20,
    "kv_offloading_size": 0.5,
    "max_cpu_loras": 3,
    "max_lora_rank": 8,
    "max_loras": 2,
    "max_model_len": 99,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 3,
    "pipeline_parallel_size": 2,
    "spec_method": ({"spec_tokens": 2}, {"spec_tokens": 2, "spec_method": "ngram"}),
    "spec_model": "a/draft",
    "spec_tokens": 2,
    "speculative_config": None,
    "tensor_parallel_size": 2,
}


def test_the_arguments_of_llm(tmp_path, monkeypatch):
    """With no engine, for there are 270 of them. test_opening.py shows the answers."""
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    monkeypatch.setattr("pagedllm.calls.Calls.engine", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(loading, "_load_tokenizer", loads_tokenizer := mock.Mock(return_value=tokenizer))
    model = tiny.model()
    model.name_or_path = str(tmp_path)

    def load(*arguments):
        loads.append(repr(arguments))
        twin = object.__new__(type(model))  # each has options of its own
        vars(twin).update(vars(model))
        return twin

    monkeypatch.setattr(loading, "load_model", load)
    loads = []

    def run(model=tmp_path, **arguments):
        try:
            llm = LLM(model, **arguments)
        except Refused as error:
            if "quantization" not in arguments:
                raise
            return str(error)
        calls, own = llm._calls, llm.get_tokenizer()
        set_seed(0)
        defaults = llm._defaults.of_call(calls.model().generation_config)
        text = own and (own.chat_template, loads_tokenizer.call_args)
        with with_options_of(llm):
            options = llm._attachment.options.current()
        return loads[-1], text, options, vars(calls.images), calls._draw_seed(), defaults

    working = ENGINE_OPTIONS | {
        **dict.fromkeys(("model", "tokenizer", "revision", "code_revision", "tokenizer_revision", "hf_token"), "other"),
        **dict.fromkeys(("trust_remote_code", "skip_tokenizer_init", "language_model_only"), True),
        **dict.fromkeys(("download_dir", "allowed_local_media_path"), tmp_path),
        "allowed_media_domains": ["example.com"],
        "chat_template": "{{ messages }}",
        "dtype": "bfloat16",
        "generation_config": "vllm",
        "hf_overrides": {"hidden_act": "gelu"},
        "limit_mm_per_prompt": {"image": {"count": 2, "width": 512}},
        "mm_processor_kwargs": {"do_resize": False},
        "override_generation_config": {"temperature": 0.5},
        "quantization": "awq",
        "seed": 0,
    }
    walk(vllms.LLM, run, working)


def test_the_fields_of_sampling_params(llm):
    def run(**settings):
        return shown(llm.generate("abab", SamplingParams(**{"seed": 1, "max_tokens": 40, **settings})))

    def pair(name, value, **both):
        return {name: (both, {**both, name: value})}

    first = run()[0][2][0].token_ids[0]
    letter, ending = {"allowed_token_ids": llm.get_tokenizer().encode("a")[1:]}, {"logit_bias": {tiny.EOS: 100}}
    working = {
        **{"n": 2, "temperature": 0, "top_p": 0.2, "top_k": 2, "min_p": 0.9, "seed": 2, "max_tokens": 1},
        **{"logprobs": 0, "prompt_logprobs": 0, "detokenize": False, "stop_token_ids": [first]},
        **{"logit_bias": {first: -100}, "allowed_token_ids": [5], "structured_outputs": {"regex": "a"}},
        **pair("presence_penalty", -2, temperature=0),
        **pair("frequency_penalty", -2, temperature=0),
        **pair("repetition_penalty", 0.2, temperature=0),
        **pair("ignore_eos", True, **ending),
        **pair("min_tokens", 2, **ending),
        **pair("stop", "aa", **letter),
        **pair("include_stop_str_in_output", True, stop="aa", **letter),
        **pair("bad_words", ["a"], logit_bias={letter["allowed_token_ids"][0]: 100}),
        **pair("skip_special_tokens", False, allowed_token_ids=[tiny.BOS]),
    }
    # That one shows only with a tokenizer that puts spaces there, as in test_answers_text.py.
    walk([name for name in vllms.SAMPLING if name != "spaces_between_special_tokens"], run, working)
    assert run(spaces_between_special_tokens=False) == run()


def test_the_fields_of_the_other_classes(llm):
    def constrained(**fields):
        kind = {} if fields.keys() & forms.keys() else {"regex": "b"}
        params = SamplingParams(seed=0, max_tokens=4, structured_outputs=StructuredOutputsParams(**kind, **fields))
        return shown(llm.generate("Hi", params))

    forms = {
        "json": json.dumps({"const": 1}),
        "regex": "a",
        "choice": ["c"],
        "grammar": 'start: "d"',
        "json_object": True,
    }
    walk(vllms.STRUCTURE, constrained, forms)

    model, tokenizer = tiny.model(), tiny.tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tiny.solo(model, tokenizer.encode("Hi"), 1)[0])
    ending = LLM(model, tokenizer)

    def searched(**fields):
        return ending.beam_search(["Hi"], BeamSearchParams(**{"beam_width": 2, "max_tokens": 2, **fields}))

    working = {"beam_width": 1, "max_tokens": 1, "length_penalty": 9, "ignore_eos": True, "skip_special_tokens": False}
    walk(vllms.BEAM_PARAMS, searched, working)

    def adapter(**fields):
        lora = LoRARequest(**{"lora_name": "a", "lora_int_id": 1, "lora_path": "b", **fields})
        return lora.name, lora.adapter_id, lora.path

    walk(vllms.LORA, adapter, {"lora_name": "c", "lora_int_id": 2, "lora_path": "d"})


def test_the_arguments_of_the_methods_and_the_keys_of_a_prompt(seer, capsys):
    def run(method, inputs, **arguments):
        before = seer.stats().steps
        try:
            outputs = method(**{"use_tqdm": False, **inputs, **arguments})
        except PagedLLMError as error:
            if "lora_request" not in arguments:
                raise
            return str(error)  # which says that it was looked for
        found = outputs if "params" in inputs else shown(outputs)
        return found, bool(capsys.readouterr().err), seer.stats().steps - before if "params" in inputs else None

    params, small = tiny.greedy(2), {"do_image_splitting": False}
    shared = {"use_tqdm": tqdm, "lora_request": LoRARequest("a", 1, "./none")}
    both = shared | {"sampling_params": tiny.greedy(1), "mm_processor_kwargs": small}
    cut = {"tokenization_kwargs": {"truncate_prompt_tokens": 2}}
    inputs = {"prompts": IMAGE, "sampling_params": params}
    working = both | {"prompts": "Hi", "tokenization_kwargs": ({"prompts": "Hi"}, {"prompts": "Hi", **cut})}
    walk(vllms.GENERATE, partial(run, seer.generate, inputs), working)

    inputs = {"messages": [seeing.turn(seeing.picture(0), "Hi")], "sampling_params": params}
    unopened, template = {"messages": ASK, "add_generation_prompt": False}, {"chat_template": "{{ x }}{{ messages }}"}
    working = both | {
        "messages": ASK,
        "tools": [TOOL],
        "add_generation_prompt": False,
        "continue_final_message": (unopened, {**unopened, "continue_final_message": True}),
        "chat_template": ({"messages": ASK}, {"messages": ASK, **template}),
        "chat_template_kwargs": (
            {"messages": ASK, **template},
            {"messages": ASK, **template, "chat_template_kwargs": {"x": 1}},
        ),
        "tokenization_kwargs": ({"messages": ASK}, {"messages": ASK, **cut}),
    }
    walk(vllms.CHAT, partial(run, seer.chat, inputs), working)

    inputs = {"prompts": ["a", "b"], "params": BeamSearchParams(2, 2)}
    working = shared | {"prompts": ["c"], "params": BeamSearchParams(1, 1), "concurrency_limit": 1}
    walk(vllms.BEAM_SEARCH, partial(run, seer.beam_search, inputs), working)

    def prompted(**keys):
        prompt = {**IMAGE, **keys}
        seer.generate(IMAGE, params)
        (output,) = seer.generate(prompt, params)
        return shown([output]), output.num_cached_tokens

    text = {"prompt": "Hi", "multi_modal_data": None}
    working = {
        "prompt": "Hi<image>",
        "multi_modal_data": {"image": seeing.picture(1, 60, 9)},
        "mm_processor_kwargs": small,
        "cache_salt": "a",
        "prompt_token_ids": (text, {**text, "prompt_token_ids": [5]}),
    }
    walk(vllms.PROMPT, prompted, working)


def test_each_method_exists_or_is_refused_by_name(llm):
    for name in vllms.METHODS:
        if not hasattr(llm, name):
            with pytest.raises(Refused, match=rf"vLLM's LLM.{name}\. \w"):
                getattr(llm, name)
    with pytest.raises(AttributeError, match="no attribute 'other'"):
        _ = llm.other


def test_arguments_have_vllms_order():
    for method, names in ((LLM.chat, vllms.CHAT), (LLM.beam_search, vllms.BEAM_SEARCH)):
        assert list(inspect.signature(method).parameters)[1 : len(names) + 1] == names
    values = [2, 0.1, 0.2, 1.3, 0.4, None, 0.5, 6, 0.7, 8, "x", [9], True, 10, 1, 2, 3]
    assert SamplingParams(*values) == SamplingParams(**dict(zip(vllms.SAMPLING, values, strict=False)))
    assert BeamSearchParams(2, 3, True, 0.0, 0.5).length_penalty == 0.5
    assert StructuredOutputsParams(None, "a").regex == "a"
    assert LoRARequest("a", 1, "b", "base", True) == LoRARequest("a", 1, "b")
    for values, named in (([2], {"n": 2}), ([1] * 18, {}), ([], {"other": 1})):
        with pytest.raises(TypeError):
            SamplingParams(*values, **named)


def test_a_value_that_asks_for_nothing_is_not_refused():
    usual = {"runner": "auto", "cpu_offload_gb": 0, "quantization": None, "data_parallel_size": 1, "block_size": None}
    llm = LLM(tiny.model(), logits_processors=[], tokenizer_mode="mistral", swap_space=4, max_num_seqs=None, **usual)
    assert llm.generate([5, 6], SamplingParams(best_of=1, extra_args={}, thinking_token_budget=-1))[0].finished


def test_a_field_that_is_assigned_later_is_refused_too(llm):
    params = llm.get_default_sampling_params()
    params.thinking_token_budget = 5
    with pytest.raises(Refused, match="thinking_token_budget=5"):
        llm.generate("Hi", params)
    assert SamplingParams.from_optional(top_p=None, max_tokens=None) == SamplingParams(max_tokens=None)
