"""PEFT's own adapters as a column: `adapter_names`, and switching."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import architectures
import loras
import pagedllm
import pictures
import seeing
import tiny
from loras import engine_of, peft, with_adapters
from pagedllm import LLM, InvalidRequestError, UnsupportedError
from pagedllm.text import batch

pytestmark = pytest.mark.filterwarnings("ignore:Adapter name", "ignore:Already found")

ROWS = tiny.prompts(5, 3, 5, 9, shared=32)
NAMES = ["a", "__base__", "b", "a"]
CALL = {**tiny.padded(ROWS), "max_new_tokens": 5}
LOGITS = {"output_logits": True, "return_dict_in_generate": True}
OTHER = {"r": 7, "use_rslora": True, "target_modules": ["q_proj", "down_proj", "lm_head"]}


@pytest.fixture(scope="module")
def shared():
    return with_adapters(tiny.model(), a={}, b=OTHER)


@pytest.fixture
def model(shared):
    shared.set_adapter("a")
    return shared


@pytest.mark.parametrize("more", [LOGITS, {"num_beams": 2}, {"guidance_scale": 2.0}], ids=["free", "beams", "guided"])
def test_rows_with_their_own_adapters_run_together_and_equal_stock(model, more):
    tiny.assert_paged_is_stock(model, **CALL, **more, adapter_names=NAMES)
    assert pagedllm.stats(model).peak_running >= len(ROWS)
    paged = engine_of(model).model
    assert paged.invariant
    assert not paged.report.gaps()


def test_equal_prompts_share_no_page_across_adapters(model):
    call = {**tiny.padded(ROWS[:1] * 3), "max_new_tokens": 4, "adapter_names": NAMES[:3]}
    for more in ({}, {"num_beams": 2}):
        assert len({*map(str, tiny.assert_paged_is_stock(model, **call, **more).tolist())}) == 3


def test_each_sample_of_a_prompt_has_its_adapter(model):
    call = CALL | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    repeated = [name for name in NAMES for _ in range(2)]
    expected = tiny.assert_paged_is_stock(model, **call, adapter_names=repeated)
    assert torch.equal(model.generate(**call, adapter_names=NAMES, backend="paged"), expected)


@pytest.mark.parametrize("names", [[], NAMES[:1], NAMES[:2], NAMES * 2])
def test_too_few_or_too_many_names_are_an_error(model, names):
    with pytest.raises(ValueError, match="adapter_names"):
        model.generate(**CALL, adapter_names=names)
    with pytest.raises(InvalidRequestError, match="adapter_names needs a name for each of 4 rows"):
        model.generate(**CALL, adapter_names=names, backend="paged")


def test_hidden_states_come_from_layers_own_code_with_each_rows_adapter(model):
    call = {**tiny.padded(tiny.prompts(6, 6, 6, 6)), "max_new_tokens": 2, "adapter_names": NAMES}
    call |= {"output_hidden_states": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**call, backend=backend) for backend in ("paged", "transformers"))
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, atol=5e-4, rtol=1e-4)


def with_a_hook():
    model = tiny.model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: 2 * out)
    return pagedllm.enable(model, per_token_hooks=True)


def with_int8():
    quantization = pytest.importorskip("torchao.quantization")
    model = with_adapters(tiny.model(), a={}, b=OTHER)
    chosen = lambda _, name: name.endswith("proj.base_layer")  # noqa: E731
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), chosen)
    return model


HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
KINDS = {
    "unfused": lambda: with_adapters(with_a_hook(), a={}, b=OTHER),
    "a depth that no kernel takes": lambda: with_adapters(tiny.model(intermediate_size=72), a={}, b=OTHER),
    "quantised": with_int8,
    "gpt2": lambda: with_adapters(tiny.model("gpt2"), a={"fan_in_fan_out": True}, b={"fan_in_fan_out": True}),
    "recurrent": lambda: with_adapters(architectures.build("qwen3_5_text", **HYBRID), a={}, b=OTHER),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_layer(kind):
    model = KINDS[kind]()
    tiny.assert_paged_is_stock(model, **CALL, **LOGITS, adapter_names=NAMES)
    assert not any(choice.failed for choice in engine_of(model).model.choices)


def test_switching_rebuilds_nothing_and_keeps_each_adapters_pages(model):
    llm, engine, prompt = LLM(model), engine_of(model), tiny.prompts(40, seed=5)

    def cached():
        return tiny.assert_logits_are_stocks(llm, model, prompt, 2)[0].num_cached_tokens

    for expected in (0, 32):
        for name in "ab":
            model.set_adapter(name)
            assert cached() == expected
        with model.disable_adapter():
            assert cached() == expected
    model.get_base_model().model.layers[0].mlp.down_proj.lora_B["b"].weight.data.neg_()
    assert cached() == 0
    assert engine_of(model) is engine


def test_transformers_own_adapters_and_several_at_once(tmp_path):
    model = tiny.model()
    for seed, name in enumerate("ab"):
        model.load_adapter(loras.saved(tmp_path / name, seed, use_dora=name == "b")[0].lora_path, name)
    model.set_adapter(["b", "a"])
    engine, answers = engine_of(model.eval()), set()
    switches = [lambda each=each: model.set_adapter(each) for each in (["b", "a"], "a", "b")]
    for switch in (*switches, model.disable_adapters):
        switch()
        answers.add(str(tiny.assert_paged_is_stock(model, **CALL, **LOGITS).sequences))
    assert (len(answers), engine_of(model)) == (4, engine)
    model.enable_adapters()
    model.set_adapter(["a", "b"])
    tiny.assert_paged_is_stock(model, **CALL, **LOGITS)


def test_a_request_keeps_its_adapter_when_the_model_is_switched(model):
    llm, expected = LLM(model), tiny.solo(model, ROWS[0], 40)
    stream = llm.stream(tiny.as_prompts(ROWS)[0], tiny.greedy(40))
    model.set_adapter("b")
    tiny.assert_logits_are_stocks(llm, model, ROWS[:1], 2)
    assert [token for delta in stream for token in delta.outputs[0].token_ids] == expected

    def switch(_, scores):
        model.set_adapter("b")
        return scores

    model.set_adapter("a")
    call = CALL | {"guidance_scale": 2.0}
    expected = model.generate(**call)
    assert torch.equal(model.generate(**call, logits_processor=[switch], backend="paged"), expected)


def gathered(llm, model, names):
    async def ask(name):
        model.set_adapter(name)
        return (await llm.agenerate(tiny.as_prompts(ROWS)[0], tiny.greedy(5)))[0].outputs[0].token_ids

    async def ask_all():
        return await asyncio.gather(*map(ask, names), return_exceptions=True)

    return asyncio.run(ask_all())


def answer_of(model, name):
    model.set_adapter(name)
    return tiny.solo(model, ROWS[0], 5)


def test_each_task_keeps_the_adapter_that_it_has_set(model):
    first, second = gathered(LLM(model), model, "ab")
    assert first == answer_of(model, "a") != answer_of(model, "b") == second


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_task_is_refused_where_a_later_switch_is_a_rebuild(method):
    settings = {"target_modules": ["v_proj"], "modules_to_save": ["norm"]}
    config = loras.config(**settings) if method == "lora" else peft.IA3Config(init_ia3_weights=False, **settings)
    model = peft.get_peft_model(tiny.model(num_hidden_layers=1), config, "a")
    model.add_adapter("b", config)
    first, second = gathered(LLM(model.eval()), model, "ab")
    assert isinstance(first, UnsupportedError)
    assert "switched after this call was made" in str(first)
    assert second == answer_of(model, "b")


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_merged_model_keeps_its_weights_under_disable_adapter(method):
    config = loras.config() if method == "lora" else peft.IA3Config(init_ia3_weights=False)
    model = peft.get_peft_model(tiny.model(num_hidden_layers=1), config).eval()
    model.merge_adapter()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with model.disable_adapter(), pytest.raises(UnsupportedError, match="merged and also disabled"):
        model.generate(**CALL, backend="paged")
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    model.unmerge_adapter()
    with model.disable_adapter():
        tiny.assert_paged_is_stock(model, **CALL)


def test_a_switch_does_not_reach_the_later_parts_of_a_batch(monkeypatch):
    base, processor = seeing.build()
    model = with_adapters(base, **{name: {"target_modules": ".*language_model.*_proj"} for name in "ab"})
    chats = [[seeing.turn(seeing.picture(0), "Parts")]] * 2
    expected = seeing.stock(model, seeing.inputs_of(processor, chats[0]), 5)
    collect = batch.Batch.collect
    monkeypatch.setattr(batch, "_PART_BYTES", 1)
    monkeypatch.setattr(batch.Batch, "collect", lambda *given: (model.set_adapter("b"), collect(*given)))
    assert list(map(seeing.tokens_of, LLM(model, processor).chat(chats, tiny.greedy(5)))) == [expected] * 2
    assert seeing.stock(model, seeing.inputs_of(processor, chats[0]), 5) != expected


def test_a_call_never_gets_half_of_another_threads_switch(model):
    llm, engine, done, answers = LLM(model), engine_of(model), threading.Event(), []
    for name in "ab":
        model.set_adapter(name)
        answers.append(tiny.solo(model, ROWS[0], 3))

    def keep_switching():
        while not done.wait(0.003):
            name = "a" if model.active_adapter == "b" else "b"
            model.active_adapter = name
            for module in model.modules():
                if isinstance(module, peft.tuners.lora.LoraLayer):
                    module.set_adapter(name)
                    done.wait(0.0002)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_switching)
        try:
            for _ in range(15):
                assert llm.generate(tiny.as_prompts(ROWS)[0], tiny.greedy(3))[0].outputs[0].token_ids in answers
        finally:
            done.set()
    assert engine_of(model) is engine


def test_a_cache_that_is_computed_later_has_the_adapters_of_its_call():
    model = pagedllm.enable(with_adapters(tiny.model(), a={}, b=OTHER), kv_cache_memory_bytes=4 * tiny.PAGE_BYTES)
    call = {**tiny.padded(tiny.prompts(6, 6, 6, 6)), "max_new_tokens": 2, "return_dict_in_generate": True}
    for more in ({}, {"adapter_names": NAMES}):
        model.set_adapter("a")
        actual, expected = (model.generate(**call, **more, backend=x)[tiny.CACHE] for x in ("paged", "transformers"))
        assert type(actual).__name__ == "ReturnedCache"
        model.set_adapter("b")
        torch.testing.assert_close(actual.layers[1].values, expected.layers[1].values)


@pytest.mark.parametrize("tower", [False, True])
def test_with_pictures(tower):
    base = pictures.build("qwen2_vl")
    rows = pictures.batch(base, [[5, pictures.Picture(1), *pictures.words(20)]] * 2)
    call = {**rows, **LOGITS, "max_new_tokens": 2, "suppress_tokens": pictures.MARKS}
    targets = {"target_modules": ["v_proj", "qkv"] if tower else ["v_proj"]}
    model = with_adapters(base, a=targets, b=targets)
    for name in "ab":
        model.set_adapter(name)
        tiny.assert_paged_is_stock(model, **call)
    if tower:
        with pytest.raises(UnsupportedError, match=r"adapter_names.*visual"):
            model.generate(**call, adapter_names=["a", "b"], backend="paged")
    else:
        tiny.assert_paged_is_stock(model, **call, adapter_names=["a", "b"])


NO_COLUMNS = {
    "ModulesToSaveWrapper": {"modules_to_save": ["norm"]},
    "lora's Embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "DoRA": {"use_dora": True},
}


@pytest.mark.parametrize("cause", NO_COLUMNS)
def test_other_adapters_can_be_switched_but_not_mixed(cause):
    model = with_adapters(tiny.model(num_hidden_layers=1), a={}, b=NO_COLUMNS[cause])
    for name in "ab":
        model.set_adapter(name)
        tiny.assert_paged_is_stock(model, **CALL, **LOGITS)
    with pytest.raises(UnsupportedError, match=f"adapter_names.*{cause}"):
        model.generate(**CALL, adapter_names=NAMES, backend="paged")
