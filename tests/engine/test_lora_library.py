"""`lora_request`, against PEFT's own model with the same checkpoint."""

import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import torch

import architectures
import seeing
import stand_in
import tiny
from kernel_cases import load_implementation
from loras import engine_of, peft, saved, with_adapters
from pagedllm import LLM, InvalidRequestError, LoRARequest, UnsupportedError
from pagedllm.engine import adapters, lora_library
from pagedllm.models.adapters import checkpoint
from pagedllm.models.watching import changes
from pagedllm.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")

ROW = tiny.prompts(37)[0]
SETTINGS = [
    {},
    {"r": 9, "use_rslora": True, "target_modules": ["q_proj", "lm_head"]},
    {"rank_pattern": {"up_proj": 2, r"1\.mlp.down_proj": 6}, "alpha_pattern": {"k_proj": 30}},
    {"layers_to_transform": [1], "target_modules": ["v_proj"]},
    {"lora_alpha": 3},
]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """They all have one name and one id."""
    return [saved(tmp_path_factory.mktemp("lora"), seed, **each) for seed, each in enumerate(SETTINGS)]


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(), max_loras=2, max_cpu_loras=2)


def assert_are_pefts(llm, pairs, tokens=3, row=ROW):
    params = tiny.greedy(tokens, logprobs=tiny.VOCAB)
    outputs = llm.generate(tiny.as_prompts([row] * len(pairs)), params, lora_request=[lora for lora, _ in pairs])
    for (_, model), output in zip(pairs, outputs, strict=True):
        answer = output.outputs[0]
        expected = tiny.stock_logprobs(model, row + answer.token_ids)[len(row) - 1 : -1]
        torch.testing.assert_close(tiny.table(answer.logprobs), expected, atol=2e-4, rtol=0)
    return outputs


def test_adapters_run_in_one_batch_and_never_appear_in_the_users_model(pairs):
    model = tiny.model()
    before, llm = changes.inspect(model), LLM(model)
    assert_are_pefts(llm, [*pairs, (None, model)])
    assert llm.stats().peak_running == len(pairs) + 1
    assert changes.inspect(model) == before
    engine = engine_of(model)
    assert (engine.model.invariant, engine.model.report.gaps()) == (True, [])
    assert [output.num_cached_tokens for output in assert_are_pefts(llm, pairs)] == [32] * len(pairs)
    assert engine_of(model) is engine


def test_more_adapters_than_slots_take_turns_and_keep_their_pages(llm, pairs):
    assert_are_pefts(llm, pairs * 2)
    assert llm.stats().peak_running == 4
    assert {output.num_cached_tokens for output in assert_are_pefts(llm, pairs)} == {32}


def test_threads_preemption_and_drafts(pairs):
    speculation = {"model": tiny.model(), "num_speculative_tokens": 2}
    llm = LLM(tiny.model(), max_loras=2, kv_cache_memory_bytes=14 * tiny.PAGE_BYTES, speculative_config=speculation)
    rows = tiny.prompts(14, 15, 13)

    def call(lora):
        outputs = llm.generate(tiny.as_prompts(rows), tiny.greedy(48), lora_request=lora)
        return [output.outputs[0].token_ids for output in outputs]

    assert_are_pefts(llm, pairs[:3], 1)
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(call, [lora for lora, _ in pairs[:3]]))
    assert answers == [[tiny.solo(model, row, 48) for row in rows] for _, model in pairs[:3]]
    assert llm.stats().preemptions
    assert llm.stats().draft_tokens


def test_the_least_recently_used_are_dropped(llm, pairs, monkeypatch):
    monkeypatch.setattr(lora_library, "_SETTLED_NANOSECONDS", 0)
    loaded, read = [], checkpoint.read

    def noting(*given):
        loaded.append(weakref.ref(found := read(*given)))
        return found

    for index in (3, 4):
        assert_are_pefts(llm, [pairs[index]], 1)
    gc.collect()
    with mock.patch.object(checkpoint, "read", noting):
        for index in (0, 1, 0, 2):
            assert_are_pefts(llm, [pairs[index]], 1)
    gc.collect()
    assert [each() is not None for each in loaded] == [True, False, True]


@pytest.mark.parametrize("young", [True, False])
def test_a_folder_that_is_saved_again_is_another_adapter(llm, tmp_path, monkeypatch, young):
    monkeypatch.setattr(lora_library, "_SETTLED_NANOSECONDS", 10**12 * young)
    for seed, alpha in ((7, 8), (8, 8), (8, 16)):
        pair = saved(tmp_path, seed + 10 * young, lora_alpha=alpha)
        assert [assert_are_pefts(llm, [pair])[0].num_cached_tokens for _ in range(2)] == [0, 32]


def test_it_takes_the_place_of_the_models_own_adapter(pairs):
    model = with_adapters(tiny.model(), own={"target_modules": ["q_proj", "up_proj"]})
    assert_are_pefts(LLM(model), [*pairs[:2], (None, model)])
    model.merge_adapter()
    with pytest.raises(UnsupportedError, match=r"lora_request.*merged"):
        assert_are_pefts(LLM(model), pairs[:1])


def test_enable_lora_makes_room_at_the_start(pairs):
    model = tiny.model()
    llm = LLM(model, enable_lora=True, max_lora_rank=8)
    engine = engine_of(model)
    assert_are_pefts(llm, pairs[2:])
    assert engine_of(model) is engine
    with pytest.raises(InvalidRequestError, match="rank 9, but max_lora_rank is 8"):
        assert_are_pefts(llm, pairs[1:2])


KINDS = {
    "a depth that no kernel takes": (lambda: tiny.model(intermediate_size=72), {}),
    "gpt2": (lambda: tiny.model("gpt2"), {"fan_in_fan_out": True}),
    "latent": (lambda: architectures.build("deepseek_v3", vocab_size=tiny.VOCAB), {"target_modules": ["kv_b_proj"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_layer(tmp_path, kind):
    build, settings = KINDS[kind]
    assert_are_pefts(LLM(build()), [saved(tmp_path, 1, build, **settings), (None, build())])


def test_a_quantised_model_takes_one_unless_it_holds_the_head(pairs):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := tiny.model(), quantization.Int8WeightOnlyConfig())
    dense, llm = tiny.model(), LLM(model)
    for own, quantised in zip(dense.modules(), model.modules(), strict=True):
        if isinstance(own, torch.nn.Linear):
            own.weight.data = quantised.weight.dequantize().float()
    assert_are_pefts(llm, [(pairs[0][0], peft.PeftModel.from_pretrained(dense, pairs[0][0].lora_path))])
    with pytest.raises(InvalidRequestError, match="holds lm_head"):
        assert_are_pefts(llm, pairs[1:2])


def test_a_checkpoint_from_another_class_of_the_model_and_with_an_untrained_tower(tmp_path):
    lora, expected = saved(tmp_path, 1, lambda: seeing.build()[0], target_modules=["q_proj", "v_proj"])
    llm, processor = LLM(*seeing.build()), seeing.build()[1]
    chat, file = [seeing.turn(seeing.picture(0), "Hi")], tmp_path / "adapter_model.safetensors"
    with pytest.raises(InvalidRequestError, match=r"adapts model\.vision_tower"):
        llm.chat(chat, lora_request=lora)
    for name, parameter in expected.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            parameter.data.zero_()
    expected.save_pretrained(tmp_path)
    answer = seeing.stock(expected, seeing.inputs_of(processor, chat))
    assert seeing.tokens_of(llm.chat(chat, tiny.greedy(8))[0]) != answer
    tensors = safetensors.torch.load(file.read_bytes())
    for way_in in ("model.language_model", "language_model.model", "model"):
        renamed = {key.replace("model.language_model", way_in): tensor for key, tensor in tensors.items()}
        safetensors.torch.save_file(renamed, file)
        assert seeing.tokens_of(llm.chat(chat, tiny.greedy(8), lora_request=lora)[0]) == answer


@pytest.mark.slow
def test_graphs_of_triton_launches_serve_each_adapter_that_comes_into_a_slot(tmp_path):
    def build():
        return tiny.model(num_hidden_layers=1)

    own = [saved(tmp_path / str(n), n, build, target_modules=["v_proj", "up_proj", "lm_head"]) for n in range(3)]
    kernels, row = load_implementation("triton-interpreted")[0], ROW[:3]
    with stand_in.installed(kernels=kernels) as card:
        llm = LLM(build(), max_loras=2, max_num_seqs=2, max_num_batched_tokens=16, speculative_config=None)
        engine = llm._calls.engine(None, [own[0][0]])
        replayed = card.steps
        outputs = llm.generate(tiny.as_prompts([row] * 3), tiny.greedy(2), lora_request=[lora for lora, _ in own])
        assert (llm._calls.engine(), engine.model.kernels, engine.model.fused) == (engine, kernels, True)
        assert card.steps - replayed == llm.stats().steps
    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(model, row, 2) for _, model in own]


def test_it_is_refused_where_workers_hold_the_weights(pairs):
    engine = mock.Mock(model=engine_of(pairs[0][1]).model.facts(), options=Options())
    with pytest.raises(UnsupportedError, match=r"lora_request.*split over processes"):
        adapters.choose(tiny.model(), engine, pairs[0][0])


def test_a_hub_id(llm, pairs, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--adapter", "0" * 40
    shutil.copytree(pairs[0][0].lora_path, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_are_pefts(llm, [(LoRARequest("hub", 1, "someone/adapter"), pairs[0][1])])
    with pytest.raises(InvalidRequestError, match="no such folder, and the hub did not give it"):
        assert_are_pefts(llm, [(LoRARequest("hub", 1, "someone/other"), None)])


def edited(**changes):
    def make(folder):
        saved(folder)
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return make


def cut_short(folder):
    saved(folder)
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


NAMES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
BAD = {
    "no such folder": lambda folder: None,
    "needs adapter_config.json and adapter_model.safetensors": lambda folder: folder.mkdir(),
    "cannot be read": cut_short,
    "is for another model": lambda folder: saved(folder, 0, lambda: tiny.model(intermediate_size=128)),
    "adapts model.layers.2": lambda folder: saved(folder, 0, lambda: tiny.model(num_hidden_layers=3)),
    "holds lm_head": lambda folder: saved(folder, 0, lambda: tiny.model(seed=1), target_modules=["lm_head"]),
    "holds model.embed_tokens": lambda folder: saved(folder, target_modules=["embed_tokens"]),
    "use_dora": lambda folder: saved(folder, use_dora=True),
    "modules_to_save": lambda folder: saved(folder, modules_to_save=["norm"]),
    "init_lora_weights": edited(init_lora_weights="pissa"),
    "peft_type": edited(peft_type="IA3"),
    "0.mlp.down_proj, which its config does not target": edited(target_modules=["q_proj"]),
    "q_proj, which its config does not target": edited(exclude_modules=".*q_proj"),
    "1.mlp.down_proj, which its config does not target": edited(target_modules=NAMES, layers_to_transform=0),
    "exclude_modules that are not valid": edited(target_modules="("),
    "lora_alpha=1000": edited(lora_alpha=10**400),
    "config gives r=5": edited(r=5),
    "alpha_pattern that is not valid": edited(alpha_pattern={"(": 1}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_adapter_gets_an_error_that_names_the_cause(llm, tmp_path, cause):
    BAD[cause](folder := tmp_path / "adapter")
    engine = llm._calls.engine()
    with pytest.raises(InvalidRequestError, match=cause):
        assert_are_pefts(llm, [(LoRARequest("bad", 1, folder), None)])
    assert llm._calls.engine() is engine


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": False}, "enable_lora is False"),
        ({"max_loras": 0}, "max_loras"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "max_cpu_loras"),
        ({"enable_lora": True, "tensor_parallel_size": 2}, "enable_lora cannot be combined"),
    ],
)
def test_options_that_rule_it_out(pairs, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        assert_are_pefts(LLM(tiny.model(num_hidden_layers=1), **options), pairs[:1])
