import pytest

import tiny


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch):
    """LlamaIndex keeps its settings and its tokenizer for the whole process."""
    core = pytest.importorskip("llama_index.core")
    monkeypatch.setattr(core, "global_tokenizer", None)
    for name in vars(core.Settings):
        monkeypatch.setattr(core.Settings, name, None)


@pytest.fixture
def model():
    return tiny.model(max_position_embeddings=2048)


@pytest.fixture
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def make(model, tokenizer):
    from llama_index.llms.pagedllm import PagedLLM

    return lambda **arguments: PagedLLM(model, tokenizer, **{"max_new_tokens": 8, **arguments})


@pytest.fixture
def sent(monkeypatch):
    """The text of each prompt that reaches the engine."""
    from pagedllm.text.batch import Batch

    prompts, prepare = [], Batch.prepare

    def recording(batch, setting, *more):
        prepare(batch, setting, *more)
        prompts.extend(setting.tokenizer.decode(list(request.tokens)) for request in batch.requests)

    monkeypatch.setattr(Batch, "prepare", recording)
    return prompts


@pytest.fixture
def folder(tmp_path, model, tokenizer):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return str(tmp_path)
