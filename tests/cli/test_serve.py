import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import loras
import tiny
from pagedllm import LLM
from pagedllm.cli import app
from serving import HI, Served, openai


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--host", ""], "needs an API key"),
        (["--api-key", ""], "API key must be"),
        (["--lora-modules", "sql"], "NAME=PATH"),
    ],
)
def test_a_mistake_is_told_before_anything_is_loaded_or_listens(arguments, words, monkeypatch):
    monkeypatch.delenv("PAGEDLLM_API_KEY", raising=False)
    monkeypatch.delattr("pagedllm.server.listening.listen")
    result = CliRunner().invoke(app, ["serve", "./none", *arguments])
    assert result.exit_code == 1
    assert words in result.output


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("pagedllm.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'needs uvicorn. Run: pip install "pagedllm[server]"' in CliRunner().invoke(app, ["serve", "./none"]).output


@pytest.mark.slow
def test_the_command_serves_a_folder_and_its_adapter_until_it_is_interrupted(tmp_path, monkeypatch):
    (lora, _), model, folder = loras.saved(tmp_path / "sql"), tiny.model(), tmp_path / "tiny"
    for part in model, tiny.tokenizer():
        part.save_pretrained(folder)
    monkeypatch.setenv("PAGEDLLM_API_KEY", "sesame")
    flags = ["--port", "0", "--lora-modules", f"sql={lora.lora_path}", "--max-model-len", "64"]
    command = [sys.executable, "-m", "pagedllm", "serve", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match("Serving tiny, sql at (.*)", line)))
            api = Served(url, LLM(model, tiny.tokenizer()), "sesame")
            for name, request in ("tiny", None), ("sql", lora):
                (expected,) = api.llm.chat(HI, tiny.greedy(12), lora_request=request)
                assert api.chat(model=name).choices[0].message.content == expected.outputs[0].content
            with pytest.raises(openai.BadRequestError, match="max_model_len is 64"):
                api.complete("x" * 64, model="tiny")
            assert api.ask("/metrics")[0] == 401
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
