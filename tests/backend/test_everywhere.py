import os

import pytest
import torch
import transformers

import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.engine.lifecycle import registry

PROMPTS = torch.tensor([[5, 6, 7], [8, 9, 10], [11, 12, 13]])
LENGTH = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


@pytest.fixture
def report(capsys):
    def report():
        capsys.readouterr()
        pagedllm.disable()
        return capsys.readouterr().err

    yield report
    pagedllm.disable()


def pipeline():
    return transformers.pipeline("text-generation", tiny.model(), tokenizer=tiny.tokenizer(), device="cpu", **LENGTH)


def test_enable_holds_for_every_model_until_disable(report):
    model, own, environment = tiny.model(), tiny.model(seed=1), dict(os.environ)
    expected = model.generate(PROMPTS, **LENGTH)
    pagedllm.enable(own, max_num_seqs=256)
    pagedllm.enable(max_num_seqs=2)
    pagedllm.enable(block_size=32)

    assert torch.equal(model.generate(PROMPTS, **LENGTH), expected)
    own.generate(PROMPTS, **LENGTH)
    assert (pagedllm.stats(model).peak_running, pagedllm.stats(own).peak_running) == (2, 3)
    assert registry.find(own).options.current().block_size == 32
    assert "calls of generate: 2 paged, 0 on stock" in report()

    steps = pagedllm.stats(model).steps
    model.generate(PROMPTS, **LENGTH)
    assert (pagedllm.stats(model).steps, pagedllm.stats(model).pages_total) == (steps, 0)
    model.generate(PROMPTS, backend="paged", **LENGTH)
    assert pagedllm.stats(model).peak_running == 3
    assert dict(os.environ) == environment
    assert not report()


@pytest.mark.parametrize("options", [{"max_seqs": 2}, {"tensor_parallel_size": 2}, {"model": None}])
def test_a_refused_enable_changes_nothing(report, options):
    environment = dict(os.environ)
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        pagedllm.enable(**options)
    assert (dict(os.environ), report()) == (environment, "")


def test_only_scoring_counts_as_a_forward_pass_and_the_engine_does_not_notice(report):
    model = tiny.model()
    model.generate(PROMPTS, backend="paged", **LENGTH)
    engine = registry.find(model).engine(model)
    pagedllm.enable()

    with torch.no_grad():
        model(PROMPTS)
        model.forward(PROMPTS, labels=PROMPTS, return_dict=False)
        output = model(PROMPTS)
        type(output)(**output)
    model(PROMPTS, labels=PROMPTS)  # training
    model.generate(PROMPTS, backend="transformers", **LENGTH)
    model.generate(PROMPTS, **LENGTH)
    tiny.model(seed=1).generate(PROMPTS, **LENGTH)  # whose first call has a trial beside stock

    assert registry.find(model).engine(model) is engine
    lines = report()
    assert "gained nothing, and there were 3. To score text, use LLM.loglikelihood" in lines
    assert "not batched" not in lines


@pytest.mark.parametrize("calls", [1, 2])
def test_one_call_is_no_loop(report, calls):
    model = tiny.model()
    pagedllm.enable()
    for _ in range(calls):
        model.generate(PROMPTS[:1], **LENGTH)
    assert ("not batched" in report()) == (calls > 1)


def test_a_speech_recogniser_is_not_told_to_score_text(report):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=(8,) * 7, **sizes)).eval()
    pagedllm.enable()
    with torch.no_grad():
        model(torch.zeros(1, 800))
    assert "loglikelihood" not in report()


@pytest.mark.parametrize("batch_size", [4, 16])
def test_langchains_wrapper_is_named_if_it_holds_the_batch_back(report, batch_size):
    wrappers = pytest.importorskip("langchain_huggingface")
    llm = wrappers.HuggingFacePipeline(pipeline=pipeline(), batch_size=batch_size)
    llm.pipeline.tokenizer.padding_side = "left"
    llm.pipeline._batch_size = batch_size  # so that the size of a step does not depend on timing
    pagedllm.enable()
    llm.batch([f"Line {number}" for number in range(16)])
    lines = report()
    assert ("PagedLLM(pipeline=...)" in lines) == (batch_size == 4), lines
    assert "not batched" not in lines


def test_llamaindexs_wrapper_is_named_beside_a_full_batch(report):
    wrappers = pytest.importorskip("llama_index.llms.huggingface")
    model = tiny.model()
    llm = wrappers.HuggingFaceLLM(model=model, tokenizer=tiny.tokenizer(), max_new_tokens=4)
    pagedllm.enable()
    model.generate(PROMPTS.repeat(8, 1), **LENGTH)
    llm.complete("Hi")
    assert "HuggingFaceLLM sends one prompt at a time" in report()


def holders():
    pipe = pipeline()
    yield pipe, pipe.model
    yield LLM(pipe.model, tiny.tokenizer()), pipe.model
    wrappers = pytest.importorskip("langchain_huggingface")
    llm = wrappers.HuggingFacePipeline(pipeline=pipe)
    yield llm, pipe.model
    yield wrappers.ChatHuggingFace(llm=llm, tokenizer=tiny.tokenizer()).bind(stop=["a"]), pipe.model
    chat = pytest.importorskip("langchain_pagedllm").ChatPagedLLM(model=pipe.model, tokenizer=tiny.tokenizer())
    settable = chat.configurable_fields(top_k=pytest.importorskip("langchain_core.runnables").ConfigurableField("k"))
    for wrapped in chat, chat.with_fallbacks([llm]), settable, chat.with_structured_output(method="json_mode"):
        yield wrapped, pipe.model
    for name, kind in (("huggingface", "HuggingFaceLLM"), ("pagedllm", "PagedLLM")):
        kind = getattr(pytest.importorskip(f"llama_index.llms.{name}"), kind)
        yield kind(model=pipe.model, tokenizer=tiny.tokenizer()), pipe.model


def test_what_holds_a_model_stands_for_it():
    for holder, model in holders():
        assert pagedllm.enable(holder, max_num_seqs=2) is holder
        before = pagedllm.stats(model).steps
        model.generate(PROMPTS, **LENGTH)
        assert pagedllm.stats(holder).steps > before
        assert pagedllm.stats(holder).peak_running == 2

        pagedllm.disable(holder)
        model.generate(PROMPTS, **LENGTH)
        assert pagedllm.stats(holder).pages_total == 0


def test_looking_at_a_framework_object_loads_nothing(tmp_path):
    chat = pytest.importorskip("langchain_pagedllm").ChatPagedLLM(model=str(tmp_path / "missing"))
    pagedllm.disable(chat)
    assert pagedllm.stats(chat) == pagedllm.Stats()
