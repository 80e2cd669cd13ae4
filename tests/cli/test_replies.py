import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import reciter
from pagedllm.cli import app, file_run
from pagedllm.models.loading import load_model

FILES = ("--input", "in.jsonl", "--output", "out.jsonl")
ESCAPES = "\x1b]0;title\x07 \x9b2J \r\x7f"
# Release 0.1's results for the first two of `OLD_PROMPTS`, from a model folder that holds only `{}` as its config.
OLD_RESULTS = Path(__file__).with_name("results_v1.jsonl")
OLD_PROMPTS = ["Sum?", {"prompt": "And?", "reasoning": "Mine."}, {"prompt": "Then?", "reasoning": "Mine too."}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def thinker():
    return reciter.saved("thinker", *reciter.THOUGHT, "Four.")


def generate(model, *arguments):
    # Without `color`, click would strip some escapes itself.
    return CliRunner().invoke(app, ["generate", "--model", model, *arguments], color=True)


def write(*prompts):
    Path("in.jsonl").write_text("\n".join(map(json.dumps, prompts)))


def results():
    return sorted(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()), key=lambda each: each["line"])


def controls(text):
    return re.findall(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_reasoning_goes_to_standard_error(thinker):
    done, plain = generate(thinker, "Sum?"), generate(thinker, "Sum?", "--no-thinking")
    assert done.stdout == plain.stdout == "> Sum?\nFour.\n\n"
    assert "reasoning: Two and two.\n" in done.stderr
    assert "reasoning" not in plain.stderr


@pytest.mark.parametrize(("flags", "reasoning"), [((), "Two and two."), (("--no-thinking",), None)])
def test_reasoning_has_a_field_of_its_own(thinker, flags, reasoning):
    write("Sum?", {"messages": [{"role": "user", "content": "Sum?"}]})
    assert generate(thinker, *FILES, *flags).exit_code == 0
    assert [(result["text"], result.get("reasoning")) for result in results()] == [("Four.", reasoning)] * 2


@pytest.mark.parametrize("source", [("Sum?",), FILES])
def test_a_limit_inside_the_reasoning_is_reported(thinker, source):
    write("Sum?")
    assert "1 of the replies were cut while still reasoning" in generate(thinker, *source, "--max-tokens", "3").stderr


def test_a_control_token_counts_only_if_it_is_trusted(thinker):
    write("a</s>b")
    plain, trusted = (generate(thinker, *FILES[:2], *flags) for flags in ((), ("--trust-control-tokens",)))
    assert json.loads(plain.stdout)["prompt_tokens"] - json.loads(trusted.stdout)["prompt_tokens"] == 3


def test_a_file_of_the_first_release_resumes(thinker, monkeypatch):
    # The digest covers a folder's bytes, which a saved model's would change with every release of transformers.
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    monkeypatch.setattr(file_run, "load_model", lambda _, *rest, **named: load_model(thinker, *rest, **named))
    write(*OLD_PROMPTS)
    shutil.copy(OLD_RESULTS, "out.jsonl")

    for flag in ("--thinking", "--no-thinking", "--trust-control-tokens"):
        assert "other settings" in generate("model", *FILES, flag).stderr
    assert "already answers 2 of the 3" in generate("model", *FILES).stderr

    assert Path("out.jsonl").read_text().splitlines()[:2] == OLD_RESULTS.read_text().splitlines()
    assert [result.get("reasoning") for result in results()] == [None, "Mine.", "Mine too."]
    assert (results()[2]["text"], results()[2]["generated_reasoning"]) == ("Four.", "Two and two.")


def test_no_escape_reaches_the_terminal():
    model = reciter.saved("model", "<think>", f"Hm {ESCAPES}.", "</think>", f"So {ESCAPES}.")
    done = generate(model, f"Tab\t{ESCAPES}")
    assert done.stdout.startswith("> Tab\t\\x1b]0;title\\x07 \\x9b2J \\x0d\\x7f\nSo \\x1b")
    assert "Hm \\x1b" in done.stderr
    assert not controls(done.stdout + done.stderr.replace("\r", ""))  # progress bars write returns

    write({"prompt": "Sum?", "id": ESCAPES})
    lines = generate(model, *FILES[:2]).stdout
    assert not controls(lines)
    assert (json.loads(lines)["id"], json.loads(lines)["text"]) == (ESCAPES, f"So {ESCAPES}.")


def test_an_error_quotes_no_escape(thinker):
    Path(thinker, "chat_template.jinja").write_text("{{ raise_exception(messages[-1].content) }}")
    write("\x1b[2J")
    for source in (("\x1b[2J",), FILES):
        errors = generate(thinker, *source).stderr
        assert "\\x1b[2J" in errors
        assert "\x1b[2J" not in errors
