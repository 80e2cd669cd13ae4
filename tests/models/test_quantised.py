"""Models that bitsandbytes, torchao and compressed-tensors have quantised, with the real libraries."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import pagedllm
import quantisers
import tiny
from pagedllm import LLM
from pagedllm.engine.lifecycle import registry
from pagedllm.models.watching import changes
from pagedllm.models.watching.weights import Weights
from pagedllm_kernels import reference

pytest.importorskip("bitsandbytes", exc_type=ImportError)
ao = pytest.importorskip("torchao.quantization", exc_type=ImportError)

CONFIGS = {
    "nf4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "int8": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: TorchAoConfig(ao.Int8WeightOnlyConfig()),
}
# Of logits' spread. Where bitsandbytes rounds activations, a difference in the last bit can grow to a whole step.
TOLERANCE = {"nf4": 1e-4, "nf4, rounding": 0.01, "int8": 0.03, "torchao": 1e-4}
ROWS = tiny.prompts(37, 7, 20)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two checkpoints. bitsandbytes' CPU kernel takes only whole blocks of 64 weights."""
    made = [tmp_path_factory.mktemp("checkpoint") for _ in range(2)]
    for seed, folder in enumerate(made):
        tiny.model(seed=seed, intermediate_size=128).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return made


def settings(kind):
    return {"quantization_config": CONFIGS[kind](), "device_map": "cpu"}


def load(folder, kind):
    return AutoModelForCausalLM.from_pretrained(folder, **settings(kind))


def exact(model):
    """On a CPU with AVX-512 bf16, bitsandbytes would repack its weights for a kernel that rounds their inputs."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False))


def assert_close_to_stock(logprobs, row, answer, stock, kind):
    expected = tiny.stock_logprobs(stock, row + answer)[len(row) - 1 : -1]
    assert (logprobs - expected).std() < TOLERANCE[kind] * expected.std()


def assert_llm_is_stock(llm, stock, kind):
    for row, output in zip(ROWS, llm.generate(tiny.as_prompts(ROWS), tiny.greedy(4, logprobs=tiny.VOCAB)), strict=True):
        assert_close_to_stock(tiny.table(output.outputs[0].logprobs), row, output.outputs[0].token_ids, stock, kind)


@pytest.mark.parametrize(("kind", "lora"), [("nf4", False), ("nf4", True), ("int8", False), ("torchao", False)])
def test_generate_gives_stocks_logits_and_leaves_the_model_as_stock_would(folders, kind, lora):
    model, untouched, oracle = (load(folders[0], kind) for _ in range(3))
    if lora:
        model, untouched, oracle = (with_lora(each).eval() for each in (model, untouched, oracle))

    scored = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**tiny.padded(ROWS), **scored, backend="paged")

    assert pagedllm.stats(model).steps > 0
    for row, tokens, logits in zip(ROWS, output.sequences, torch.stack(output.logits, 1), strict=True):
        assert_close_to_stock(logits.log_softmax(-1), row, tokens[-4:].tolist(), exact(oracle), kind)
    assert torch.equal(tiny.stock_logprobs(model, ROWS[0]), tiny.stock_logprobs(untouched, ROWS[0]))
    assert checksums(model) == checksums(untouched)


@pytest.mark.parametrize("kind", CONFIGS)
def test_llm_quantises_as_it_loads(folders, kind):
    assert_llm_is_stock(LLM(str(folders[0]), model_kwargs=settings(kind)), exact(load(folders[0], kind)), kind)


def test_nf4_still_runs_once_stock_may_have_repacked_it(folders):
    model = load(folders[0], "nf4")
    llm = LLM(model)
    tiny.stock_logprobs(model, ROWS[0])
    assert_llm_is_stock(llm, model, "nf4, rounding")


def checksums(model):
    return Weights(changes.inspect(model).tensors, reference, model.device).checksums()


def scales(layer, kind):
    if kind == "nf4":
        state = layer.weight.quant_state
        return state.state2.absmax if state.nested else state.absmax
    return layer.state.SCB if kind == "int8" else layer.weight.scale


@pytest.mark.parametrize("kind", CONFIGS)
def test_cached_pages_serve_until_a_weight_or_a_scale_changes(folders, kind):
    model, other = (exact(load(folder, kind)) for folder in folders)
    llm, layer = LLM(model), model.model.layers[0].self_attn.v_proj

    def hits():
        before = llm.stats().cached_tokens
        assert_llm_is_stock(llm, model, kind)
        return llm.stats().cached_tokens - before

    # Stock runs between the calls too.
    assert [hits(), hits()] == [0, 48]
    scales(layer, kind).data.mul_(2)
    assert [hits(), hits()] == [0, 48]
    layer.weight = other.model.layers[0].self_attn.v_proj.weight
    assert [hits(), hits()] == [0, 48]


def test_models_that_differ_only_in_quantised_weights_have_other_contents(folders):
    model = load(folders[0], "torchao")

    def contents(folder):
        model.model.layers[0].mlp = load(folder, "torchao").model.layers[0].mlp
        return registry.attachment(model).identity(model)

    first, again, other = (contents(folders[index]) for index in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("training", [True, False])
def test_generating_leaves_nf4_trainable(folders, training):
    model, untouched = (with_lora(load(folders[0], "nf4")).train(training) for _ in range(2))
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True  # as on a CPU where bitsandbytes repacks weights in eval mode
    LLM(model, tiny.tokenizer())
    model.generate(**tiny.padded(ROWS), max_new_tokens=2, backend="paged")
    model.train(), untouched.train()

    tokens = torch.tensor(ROWS[:1])
    for one in (model, untouched):
        one(tokens, labels=tokens).loss.backward()
    for actual, expected in zip(model.parameters(), untouched.parameters(), strict=True):
        torch.testing.assert_close((actual.data, actual.grad), (expected.data, expected.grad), atol=0, rtol=0)


def compressed(folder, *settings):
    model = tiny.model(intermediate_size=128)
    compressor = quantisers.compress(model, *settings)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    compressor.update_config(folder)
    return [AutoModelForCausalLM.from_pretrained(folder) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["awq", "fp8"])
def test_a_compressed_checkpoint_stays_packed_until_stock_runs_it(tmp_path, kind):
    model, stock = compressed(tmp_path, *quantisers.COMPRESSED[kind])
    before, llm = checksums(model), LLM(model)

    assert_llm_is_stock(llm, stock, "torchao")

    assert checksums(model) == before
    assert registry.attachment(model).engine(model).model.fused
    assert torch.equal(tiny.stock_logprobs(model, ROWS[0]), tiny.stock_logprobs(stock, ROWS[0]))
    assert checksums(model) != before

    assert_llm_is_stock(llm, stock, "torchao")

    engine = registry.attachment(model).engine(model)
    assert engine.model.fused
    assert registry.attachment(model).engine(model) is engine


def test_one_scale_for_a_whole_batchs_activations_is_refused(tmp_path):
    inputs = {"num_bits": 8, "strategy": "tensor", "dynamic": True}
    model, _ = compressed(tmp_path, *quantisers.COMPRESSED["bytewise-int8"], inputs)
    with pytest.raises(pagedllm.UnsupportedError, match="one scale for a whole batch"):
        model.generate(**tiny.padded(ROWS), max_new_tokens=2, backend="paged")
