"""A checkpoint's own Python code runs only when it is asked for."""

import json
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils
from typer.testing import CliRunner

import pagedllm
import tiny
from pagedllm import LLM, UnsupportedError
from pagedllm.cli import app

CODE = """
import pathlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

pathlib.Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnTokenizer(PreTrainedTokenizerFast):
    pass


class Mixing(torch.nn.Identity):
    def forward(self, x):
        return x + torch.nn.functional.pad(x, (0, 0, 1, -1))


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        if config.mixes:
            self.model.layers[0].mlp.act_fn = Mixing()
"""


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def folder(tmp_path, marker, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds to the path is undone
    path = tmp_path / "own"
    tiny.model().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    (path / "own_code.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    edit(path / "config.json", model_type="own", mixes=False, auto_map=classes)
    classes = {"AutoTokenizer": [None, "own_code.OwnTokenizer"]}
    edit(path / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)
    with mock.patch("builtins.input", return_value="y") as asking:
        yield str(path)
    assert not asking.called
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(*arguments, trust_remote_code=False):
    result = CliRunner().invoke(app, [*arguments, *["--trust-remote-code"] * trust_remote_code])
    if result.exit_code:
        raise ValueError(result.output)


def langchain(folder, **trust):
    return pytest.importorskip("langchain_pagedllm").ChatPagedLLM(folder, max_tokens=1, **trust).invoke("Hi")


def llamaindex(folder, **more):
    pytest.importorskip("llama_index.core")
    from llama_index.llms.pagedllm import PagedLLM

    return PagedLLM(folder, max_tokens=1, set_global_tokenizer=False, **more).complete("Hi")


LOADERS = {
    "LLM": LLM,
    "tokenizer": lambda folder, **trust: LLM(tiny.model(), folder, **trust),
    "generate": lambda folder, **trust: command("generate", "Hi", "--max-tokens", "1", "--model", folder, **trust),
    "check": lambda folder, **trust: command("check", folder, **trust),
    "LangChain": langchain,
    "LlamaIndex": llamaindex,
    "tokenizer_kwargs": lambda folder, **trust: llamaindex(folder, tokenizer_kwargs={"use_fast": True}, **trust),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_runs_only_when_asked_for(name, folder, marker):
    with pytest.raises(ValueError, match=r"trust.remote.code"):
        LOADERS[name](folder)
    assert not marker.exists()
    LOADERS[name](folder, trust_remote_code=True)
    assert marker.exists()


def test_trust_in_a_model_is_not_trust_in_its_draft(folder, marker):
    with pytest.raises(ValueError, match="trust_remote_code"):
        LLM(tiny.model(), trust_remote_code=True, speculative_config={"model": folder})
    assert not marker.exists()


def test_trusted_code_is_paged_unless_it_mixes_tokens_in_its_own_way(folder):
    call = {**tiny.padded(tiny.prompts(20)), "max_new_tokens": 6}
    tiny.assert_paged_is_stock(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), **call)

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, mixes=True)
    with pytest.raises(UnsupportedError, match="mix tokens"):
        model.generate(**call, backend="paged")
    with pytest.warns(UserWarning, match="mix tokens"):
        assert torch.equal(model.generate(**call, backend="auto"), model.generate(**call))
    assert pagedllm.stats(model).steps == 0
