import asyncio
import csv
import io
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import loras
import seeing
import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.cli import answering, app, file_run
from pagedllm.cli.fingerprint import model_identity
from pagedllm.cli.prompt_file import PromptFile
from pagedllm.cli.settings import Settings
from pagedllm.engine.stepper import Stepper

PROMPTS = ["{name} {{ 7 * 7 }} 100%s", "café\u2028au\flait\x85", "  Hi", "Hi", "Hi"]
SEEDED = ("--temperature", "1", "--seed", "3")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(PROMPTS) + "\n", "utf-8")

    def run(*more, input="in.txt", output="out.jsonl", piped=None):
        files = ("--input", input, *(("--output", output) if output else ()))
        return CliRunner().invoke(app, ["generate", "--model", str(folder), "--max-tokens", "6", *files, *more], piped)

    return run


@pytest.fixture
def asked(monkeypatch):
    prompts, agenerate = [], LLM.agenerate

    def recording(self, batch, *arguments, **keywords):
        prompts.extend(batch)
        return agenerate(self, batch, *arguments, **keywords)

    monkeypatch.setattr(LLM, "agenerate", recording)
    return prompts


def forbid_loading(monkeypatch):
    monkeypatch.setattr(file_run, "load_model", lambda *_, **__: pytest.fail("the model was loaded"))


def results(text=None):
    text = Path("out.jsonl").read_text("utf-8") if text is None else text
    return sorted(map(json.loads, text.splitlines()), key=lambda result: result["line"])


def stock(tokens):
    answer = tiny.solo(tiny.model(), tokens, 6, eos_token_id=tiny.EOS)
    return {
        # The bytes of a character that the limit cuts in half are dropped.
        "text": tiny.tokenizer().decode(answer, skip_special_tokens=True).replace("\ufffd", ""),
        "finish_reason": "stop" if answer[-1] == tiny.EOS else "length",
        "prompt_tokens": len(tokens),
        "generated_tokens": len(answer),
    }


def answer(result):
    return {name: result[name] for name in ("finish_reason", "prompt_tokens", "generated_tokens")} | {
        "text": result["text"].replace("\ufffd", "")
    }


def turn(text):
    return tiny.tokenizer().encode(f"<s>user: {text}</s>assistant:", add_special_tokens=False)


@pytest.mark.parametrize("raw", [False, True])
def test_text_lines_get_stocks_answers(run, raw):
    done = run(*["--raw"] * raw, output=None)
    assert done.exit_code == 0, done.stderr
    expected = [stock(tiny.tokenizer().encode(text) if raw else turn(text)) for text in PROMPTS]
    assert [answer(result) for result in results(done.stdout)] == expected
    for shown in ("5/5", "tokens/s", "pages"):
        assert shown in done.stderr


def test_bad_lines_are_reported_and_the_rest_are_answered(run, asked):
    lines = [
        b'"Hi"',
        b'{"id": "\\ud83d\\u2028", "text": 1, "input_text": 2, "error": 3, "prompt": "Hi", "messages": null}',
        b'{"messages": [{"role": "user", "content": "Hi", "tool_calls": null}], "max_tokens": 1}',
        json.dumps({"prompt_token_ids": turn("Hi")}).encode(),
        b"",
    ]
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b'{"id": 7, "question": "Hi"}': 'needs one of "prompt"',
        b'{"prompt": "Hi", "messages": []}': "has prompt and messages",
        b'{"prompt": ""}': "not empty",
        b'"H\\u0000i"': "NUL characters",
        b'{"messages": [{"role": "user", "content": [{"type": "text", "text": "\\u0000"}]}]}': "NUL characters",
        b"[1]": "string or object",
        b'"caf\xe9"': "--encoding",
        b'{"prompt_token_ids": [9999]}': "The prompt holds token id 9999",
        b'{"messages": ["Hi"]}': "list of one or more messages",
        json.dumps("x" * 2000).encode(): "max_model_len",
        b"[" * 5000: "cannot be read",
    }
    Path("in.jsonl").write_bytes(b"\n".join([*lines, *bad]))
    done = run(input="in.jsonl")

    assert done.exit_code == 1
    first = results()
    assert [answer(result) for result in first[:4]] == [stock(turn("Hi"))] * 4
    passed = {"id": "\ud83d\u2028", "input_input_text": 1, "input_text": 2, "input_error": 3}
    assert first[1].items() >= passed.items()
    assert first[5]["id"] == 7
    for number, (result, cause) in enumerate(zip(first[4:], bad.values(), strict=True), 6):
        assert cause in result["error"]
        assert f"line {number}: {result['error']}" in done.stderr
    assert '"max_tokens" is only copied' in done.stderr
    assert "12 of 16 prompts failed" in done.stderr

    asked.clear()
    Path("in.jsonl").write_bytes(b"\n".join([*lines, *[b'"Mended"'] * 13]))
    assert run(input="in.jsonl").exit_code == 0
    assert results()[:4] == first[:4]
    assert [answer(result) for result in results()[4:]] == [stock(turn("Mended"))] * 13
    assert len(asked) == 13


def test_a_prompt_may_be_a_conversation(run):
    Path("in.jsonl").write_text('{"prompt": [{"role": "user", "content": "Hi", "name": null}]}')
    assert run(input="in.jsonl").exit_code == 0
    assert [answer(result) for result in results()] == [stock(turn("Hi"))]


@pytest.mark.parametrize("name", ["in.txt", "IN.JSONL"])
@pytest.mark.parametrize(
    ("start", "between", "end", "encoding"),
    [
        ("\ufeff", "\r\n", "\r\n", "utf-8"),
        ("\n", "\n \t\n", "", "utf-8"),
        ("", "\r", "\r\r", "utf-8"),
        ("\ufeff", "\n\ufeff", "\n", "utf-8"),
        ("", "\r\n", "", "utf-16"),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, name, start, between, end, encoding):
    lines = PROMPTS if name == "in.txt" else [json.dumps({"prompt": text}, ensure_ascii=False) for text in PROMPTS]
    (tmp_path / name).write_bytes((start + between.join(lines) + end).encode(encoding))
    file = PromptFile(tmp_path / name, None, encoding)
    assert [(line.place, file.entry(line).prompt) for line in file.lines()] == list(enumerate(PROMPTS))


@pytest.mark.parametrize(
    ("name", "content", "more", "cause"),
    [
        ("a.json", b'[\n"a",\n"b"', (), "JSON array, but is not one"),
        ("a.json", b'["caf\xe9"]', (), "--encoding"),
        ("a.json", b"[]", (), "no prompts"),
        ("a.txt", b'["a", "b"]', (), "--format jsonl"),
        ("a.txt", b"a\nb\nc\n" + "d\r\n".encode("utf-16-le"), (), "NUL characters on line 4"),
        ("a.csv", b"prompt\na\nb\n" + "d\r\n".encode("utf-16-le"), (), "appends UTF-16"),
        ("a.csv", b"id,question\n1,Hi\n", (), "['id', 'question']"),
        ("a.csv", b"prompt,id,id\nHi,1,2\n", (), 'two columns named "id"'),
        ("a.csv", b'id,prompt\n1,"Hi\n2,Ho\n', (), "Row 2 of a.csv"),
        ("a.csv", b"id,prompt\n", (), "no prompts"),
        ("a.txt", b"Hi", ("--column", "text"), "--column is for"),
        ("a.txt", b"Hi", ("--block-size", "3"), "block_size"),
        ("a.jsonl", json.dumps({"prompt": "a"}, indent=2).encode(), (), "several lines"),
        ("a.txt", b'{"prompt": "a"}\n', (), "--format jsonl"),
        ("a.txt", b'[{"prompt": "a"},\n {"prompt": "b"}]', (), "--format jsonl"),
        ("a.txt", b'["a",\n "b"]', (), "--format jsonl"),
        ("a", b'{"question": "a"}\n', ("--column", "question"), "--format jsonl"),
        ("a.csv", b"prompt,Gr\xf6\xdfe\nHi,1\n", (), "--encoding"),
        ("a.xlsx", b"PK", (), "--format text"),
        ("a.txt", "Hi\nHo".encode("utf-16"), (), "--encoding"),
        ("a.txt", b"Hi", ("--encoding", "klingon"), "klingon"),
        ("a.txt", b"\xef\xbb\xbf\n \n", (), "no prompts"),
        ("a.txt", b"Hi", ("--input", "missing.txt"), "no file missing.txt"),
        ("a.txt", b"Hi", ("--output", "./a.txt"), "is the input"),
        ("a.txt", b"Hi", ("--output", "missing/out.jsonl"), "missing/out.jsonl"),
        ("a.txt", b"Hi", ("--output", "."), "not a regular file"),
        ("a.txt", b"Hi", ("--dtype", "int3"), "dtype"),
        ("a.txt", b"Hi", ("--compare",), "--compare"),
        ("a.txt", b"Hi", ("Hi",), "prompts as arguments"),
    ],
)
def test_mistakes_are_found_before_loading(run, monkeypatch, name, content, more, cause):
    forbid_loading(monkeypatch)
    Path(name).write_bytes(content)
    done = run(*more, input=name)
    assert done.exit_code in (1, 2)
    assert cause in done.stderr
    assert Path(name).read_bytes() == content
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize("arguments", [(), ("Hi", "--output", "out.jsonl")])
def test_prompts_or_an_input_are_needed(arguments):
    done = CliRunner().invoke(app, ["generate", *arguments])
    assert done.exit_code == 2
    assert "--input" in done.stderr


@pytest.mark.parametrize(("cut", "redone"), [(3, 3), (-9, 3), (-1, 2)])
def test_a_killed_run_resumes_with_the_same_samples(run, asked, cut, redone):
    run(*SEEDED)
    whole = results()
    assert whole[3]["text"] != whole[4]["text"]
    lines = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(lines[3] + lines[0] + lines[2][:cut])
    asked.clear()

    assert run(*SEEDED).exit_code == 0
    assert results() == whole
    assert len(asked) == redone


def test_zeros_that_a_loss_of_power_left_are_dropped(run):
    run()
    whole, kept = results(), Path("out.jsonl").read_bytes().splitlines(keepends=True)[:2]
    Path("out.jsonl").write_bytes(b"".join(kept) + bytes(500))
    assert run().exit_code == 0
    assert results() == whole


def test_a_dash_is_standard_output(run):
    assert len(results(run(output="-").stdout)) == len(PROMPTS)
    assert not Path("-").exists()


def test_results_of_something_else_are_left_alone(run, folder, monkeypatch):
    run()
    kept = Path("out.jsonl").read_bytes()
    forbid_loading(monkeypatch)
    shutil.copytree(folder, "moved")
    assert run("--model", "moved", "--max-num-seqs", "2", "--kv-cache-dtype", "auto").exit_code == 0

    tiny.model(seed=1).save_pretrained("moved")
    Path("swapped.txt").write_text("\n".join(PROMPTS[::-1]), "utf-8")
    Path("short.txt").write_text(PROMPTS[0], "utf-8")
    settings = [("--model", "moved"), ("--raw",), ("--max-tokens", "7"), SEEDED, ("--dtype", "bfloat16")]
    settings += [("--kv-cache-dtype", "fp8"), ("--max-model-len", "64"), ("--speculative-config", "null")]
    for content, more, cause in [
        *((kept, more, "other settings") for more in settings),
        (kept, ("--input", "swapped.txt"), "other prompts"),
        (kept, ("--input", "short.txt"), "does not have"),
        (kept * 2, (), "twice"),
        (kept + b"notes", (), "line 6"),
        (b'{"line": 1, "text": "mine"}', (), "not a result"),
        (kept.replace(b'"1:', b'"2:'), (), "not a result"),
    ]:
        Path("out.jsonl").write_bytes(content)
        done = run(*more)
        assert (done.exit_code, cause in done.stderr) == (1, True), done.stderr
        assert Path("out.jsonl").read_bytes() == content


def test_a_file_of_the_first_format_still_resumes(run, monkeypatch):
    forbid_loading(monkeypatch)
    Path("old").mkdir()
    Path("old/config.json").write_text("{}")
    Path("old/model.safetensors").write_bytes(bytes(range(251)) * 20_000)
    Path("old.jsonl").write_text('\n{"prompt": "caf\\u00e9", "id": 1}\n')
    Path("out.jsonl").write_text('{"pagedllm": "1:27c3e59c9b49:49a76a8b0214", "line": 2, "id": 1, "text": "Hi"}\n')
    done = run("--model", "old", *SEEDED, input="old.jsonl")
    assert done.exit_code == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "usual"), [("pytorch_model.bin", "model.safetensors"), ("tekken.json", "tokenizer.json")]
)
def test_a_folder_is_known_by_the_files_that_are_loaded(tmp_path, name, usual):
    def identity(content):
        (tmp_path / name).write_text(content)
        return model_identity(str(tmp_path), False)

    assert identity("before") != identity("after")
    (tmp_path / usual).touch()
    assert identity("before") == identity("after")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "vocab.json", "merges.txt", "additional_chat_templates/tool_use.jinja", "modeling.py"]
)
def test_any_byte_that_is_loaded_counts(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(9_000_000))
    before = model_identity(str(tmp_path), True)
    (tmp_path / "results.jsonl").touch()
    assert model_identity(str(tmp_path), True) == before
    path.write_bytes(bytes(5_000) + b"1" + bytes(8_994_999))
    assert model_identity(str(tmp_path), True) != before


def test_an_adapters_results_are_not_resumed_on_another_base(run, folder, monkeypatch):
    shutil.copytree(folder, "base")
    loras.saved("adapter", build=lambda: AutoModelForCausalLM.from_pretrained("base"))
    tiny.tokenizer().save_pretrained("adapter")
    assert run("--model", "adapter").exit_code == 0
    forbid_loading(monkeypatch)
    assert run("--model", "adapter").exit_code == 0
    tiny.model(seed=1).save_pretrained("base")
    assert "another model" in run("--model", "adapter").stderr


def test_a_first_format_file_on_an_adapter_goes_on_with_the_bases_template(run, folder, monkeypatch):
    loras.saved("adapter", build=lambda: AutoModelForCausalLM.from_pretrained(folder))
    tiny.tokenizer().save_pretrained("adapter")
    Path("adapter/chat_template.jinja").write_text("{{ messages[0].content }}")
    with monkeypatch.context() as as_then:
        as_then.setattr(Settings, "digest", Settings.first_digest)
        as_then.setattr("pagedllm.models.loading._has_own_preprocessors", lambda *_: False)
        run("--model", "adapter")
    whole = results()
    Path("out.jsonl").write_text(json.dumps(whole[0]) + "\n")
    assert run("--model", "adapter").exit_code == 0
    assert results() == whole
    assert results(run("--model", "adapter", output=None).stdout)[-1]["prompt_tokens"] == len("Hi")


def test_weights_in_a_bin_file_count_beside_other_safetensors(tmp_path):
    (tmp_path / "value_head.safetensors").touch()
    (tmp_path / "pytorch_model.bin").write_text("before")
    before = model_identity(str(tmp_path), False)
    (tmp_path / "pytorch_model.bin").write_text("after")
    assert model_identity(str(tmp_path), False) != before


@pytest.mark.parametrize(("lines", "status"), [(PROMPTS[:2], 1), (PROMPTS[::-1], 1), ([*PROMPTS, "More"], 0)])
def test_an_input_that_is_rewritten_during_the_run_is_reported(run, monkeypatch, lines, status):
    def loading(*arguments, load=file_run.load_model, **named):
        Path("in.txt").write_text("\n".join(lines), "utf-8")
        return load(*arguments, **named)

    monkeypatch.setattr(file_run, "load_model", loading)
    done = run()
    assert (done.exit_code, "was changed during the run" in done.stderr) == (status, bool(status))


def test_joined_tables_must_have_their_columns_in_one_order(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,prompt\n1,first\nID, Prompt\n2,second\n")
    file = PromptFile(path, None, "utf-8")
    assert [file.entry(line).prompt for line in file.lines()] == ["first", "second"]
    path.write_text("id,prompt\n1,first\nprompt,id\nsecond,2\n")
    with pytest.raises(InvalidRequestError, match=r"Row 3 .* another order"):
        PromptFile(path, None, "utf-8")


def test_two_runs_do_not_share_a_file(run):
    fcntl = pytest.importorskip("fcntl")
    with open("out.jsonl", "ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in run().stderr


def test_the_engines_failures_end_the_run_and_are_retried(run, monkeypatch):
    Path("in.txt").write_text("Hi\n" * 30)
    with monkeypatch.context() as broken:
        broken.setattr(answering, "IN_FLIGHT", 2)
        broken.setattr(Stepper, "_run", lambda _: 1 / 0)
        done = run()
    assert done.exit_code == 1
    assert "keeps failing" in done.stderr
    assert 4 < len(results()) < 30
    assert all("ZeroDivisionError" in result["error"] for result in results())

    assert run().exit_code == 0
    assert [answer(result) for result in results()] == [stock(turn("Hi"))] * 30


def test_results_are_written_as_they_come_and_ctrl_c_keeps_them(run, monkeypatch):
    agenerate = LLM.agenerate

    async def first_never_ends(self, batch, *arguments, **keywords):
        if batch == [{"prompt": PROMPTS[0]}]:
            async with asyncio.timeout(30):
                while Path("out.jsonl").read_bytes().count(b"\n") < 4:
                    await asyncio.sleep(0.01)
                signal.raise_signal(signal.SIGINT)
                await asyncio.Event().wait()
        return await agenerate(self, batch, *arguments, **keywords)

    monkeypatch.setattr(answering, "IN_FLIGHT", 2)
    monkeypatch.setattr(LLM, "agenerate", first_never_ends)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        done = run("--raw")
    finally:
        signal.signal(signal.SIGINT, before)
    assert done.exit_code == 130
    assert "same command again to resume" in done.stderr
    assert [result["line"] for result in results()] == [2, 3, 4, 5]


def test_a_bounded_number_are_in_flight_and_the_engine_stays_full():
    total, ahead, ended = 3 * answering.IN_FLIGHT, [], []

    def items():
        for item in range(total):
            ahead.append(item - len(ended))
            yield item

    async def slow(item):
        for _ in range(item % 50 * 4):
            await asyncio.sleep(0)
        return item

    async def main():
        async for news in answering.as_they_end(items(), slow):
            ended.extend(news)

    asyncio.run(main())
    assert sorted(ended) == list(range(total))
    assert max(ahead) < answering.IN_FLIGHT
    assert min(ahead[answering.IN_FLIGHT :]) >= answering.IN_FLIGHT // 2


CELLS = ['Say "hi", twice;\tplease', "Two\n\nlines", "caf\u00e9"]


def table(start="", header=("id", "Question"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *([str(n), cell] for n, cell in enumerate(CELLS))])
    return start + text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table()),
        ("a.csv", table("\ufeff", quoting=csv.QUOTE_ALL)),
        ("a.csv", table(lineterminator="\n").replace("\n", "\r\n")),
        ("a.csv", table(delimiter=";") + ";\r\n\r\n"),
        ("a.csv", table("sep=|\r\n", delimiter="|")),
        ("a.tsv", table("\n", delimiter="\t", header=("id ", "question"))),
        ("a.csv", 'id, "Question"\n0, "Say ""hi"", twice;\tplease"\n1, "Two\n\nlines"\n2, caf\u00e9'),
        ("a.json", "\ufeff" + json.dumps([{"id": str(n), "Question": x} for n, x in enumerate(CELLS)], indent=1)),
        ("a.json", json.dumps([{"id": str(n), "Question": x} for n, x in enumerate(CELLS)])),
    ],
)
def test_tables_and_arrays_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    file = PromptFile(tmp_path / name, None, "utf-8", "Question")
    entries = list(map(file.entry, file.lines()))
    assert [(entry.fields, entry.prompt) for entry in entries] == [({"id": str(n)}, x) for n, x in enumerate(CELLS)]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", None), ("a.csv", r"\t")])
def test_a_table_of_one_column_keeps_its_commas_where_tabs_divide_it(tmp_path, name, delimiter):
    (tmp_path / name).write_text("prompt\nHi, you\n")
    file = PromptFile(tmp_path / name, None, "utf-8", None, delimiter)
    assert [file.entry(line).prompt for line in file.lines()] == ["Hi, you"]


def test_piped_json_is_not_answered_as_text(run, monkeypatch):
    forbid_loading(monkeypatch)
    assert "--format jsonl" in run(input="-", piped='{"question": "Hi"}\n').stderr


@pytest.mark.skipif(os.name != "posix", reason="an open file has a name")
def test_a_killed_run_would_leave_no_copy_of_its_pipe(run, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    seen = []

    def look(prompts):
        seen.extend([os.listdir("temporary"), [line.content for line in prompts.lines()]])

    monkeypatch.setattr(file_run._FileRun, "run", lambda self, _: look(self._prompts))
    lines = [f"Prompt {number}" for number in range(5000)]
    run(input="-", piped="\n".join(lines))
    assert seen == [[], lines]


def test_a_piped_table_is_answered_and_resumed(run, asked):
    bad = b"3,Hi, you\r\n4,\r\n5,caf\xe9\r\n"
    done = run("--column", "Question", input="-", piped=table().encode() + bad)
    first = results()
    assert [(result["line"], result["id"]) for result in first[:3]] == [(2, "0"), (3, "1"), (4, "2")]
    assert [answer(result) for result in first[:3]] == [stock(turn(text)) for text in CELLS]
    for cause in ("line 5: It has 3 cells", 'line 6: Its "Question" is empty', "line 7: It is not valid utf-8"):
        assert cause in done.stderr

    assert "other prompts" in run("--column", "id", input="-", piped=table()).stderr
    asked.clear()
    assert run("--column", "Question", input="-", piped=table() + '3,"Hi, you"').exit_code == 0
    assert (results()[:3], answer(results()[3]), len(asked)) == (first[:3], stock(turn("Hi, you")), 1)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs a path for a pipe")
def test_an_array_from_a_pipe_is_numbered_by_its_items(run):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        json.dump(["Hi", {"prompt": "Ho"}], pipe, indent=1)
    with open(reading):
        assert run("--format", "json", input=f"/dev/fd/{reading}").exit_code == 0
    assert [(each["line"], answer(each)) for each in results()] == [(1, stock(turn("Hi"))), (2, stock(turn("Ho")))]


def test_the_engines_options_reach_it(run, folder):
    assert "max_model_len is 8" in run("--max-model-len", "8").stderr
    done = CliRunner().invoke(app, ["generate", "Hi there", "--model", str(folder), "--max-model-len", "8"])
    assert "max_model_len is 8" in done.stderr


def write_batch(*bodies):
    urls = ["/v1/completions" if "prompt" in body else "/v1/chat/completions" for body in bodies]
    lines = [{"custom_id": f"r{n}", "method": "POST", "url": urls[n], "body": body} for n, body in enumerate(bodies)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))


HI = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}


def test_batch_lines_get_what_their_bodies_ask_for(run):
    schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": ["yes"]}}}
    tool = {"type": "function", "function": {"name": "wave", "parameters": {"type": "object", "properties": {}}}}
    write_batch(
        HI | {"temperature": 0, "user": "al", "stream": False, "stop": None},
        {"prompt": "Hi", "temperature": 0},
        {"prompt": turn("Hi"), "temperature": 0},
        HI | {"temperature": 0, "max_completion_tokens": 1, "logprobs": True, "top_logprobs": 2},
        HI | {"n": 3, "seed": 1},
        HI | {"response_format": schema, "max_tokens": 30},
        HI | {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200, "seed": 1},
    )
    done = run(input="in.jsonl")
    assert done.exit_code == 0, done.stderr
    chat, text, tokens, scored, drawn, structured, called = results()

    assert answer(chat) == answer(tokens) == stock(turn("Hi"))
    assert (chat["custom_id"], chat["user"]) == ("r0", "al")
    assert answer(text) == stock(tiny.tokenizer().encode("Hi"))
    best = tiny.model()(torch.tensor([turn("Hi")])).logits[0, -1].log_softmax(-1).topk(2)
    (step,) = scored["logprobs"]
    assert [each["id"] for each in step["top"]] == best.indices.tolist()
    assert step["logprob"] == pytest.approx(best.values[0].item(), abs=1e-4)
    assert len({choice["text"] for choice in drawn["choices"]}) > 1  # OpenAI's temperature is 1
    assert json.loads(structured["text"]) == "yes"
    assert [call["name"] for call in called["tool_calls"]] == ["wave"]
    assert done.stderr.count('name the model "gpt-4o"') == 1


def test_a_batch_line_may_keep_special_tokens(run):
    write_batch(HI | {"skip_special_tokens": False, "allowed_token_ids": turn("")[:1], "prompt_cache_key": "k"})
    run(input="in.jsonl")
    assert results()[0]["text"] == "<s>" * 6


def test_a_line_with_an_image_gets_the_vision_tower(run):
    model, processor = seeing.build("gemma3")  # which also has a class for text alone
    model.save_pretrained("seer")
    processor.save_pretrained("seer")
    image = seeing.picture(0)
    parts = [{"type": "image_url", "image_url": {"url": seeing.data_url(image)}}, {"type": "text", "text": "Hi"}]
    write_batch({"messages": [{"role": "user", "content": parts}], "temperature": 0})
    done = run("--model", "seer", input="in.jsonl")
    assert done.exit_code == 0, done.stderr
    assert (
        results()[0]["prompt_tokens"] == seeing.inputs_of(processor, [seeing.turn(image, "Hi")])["input_ids"].shape[1]
    )


def test_a_setting_outside_a_batch_lines_body_is_named(run):
    Path("in.jsonl").write_text(json.dumps(HI | {"response_format": {"type": "json_object"}, "max_new_tokens": 1}))
    said = run(input="in.jsonl").stderr
    assert '"response_format" is only copied' in said
    assert '"max_new_tokens" is only copied' in said


def test_nothing_in_a_batch_line_is_ignored_even_on_resuming(run):
    refused = {"stream": True, "audio": {}, "top_logprobs": 2, "response_format": {"type": "xml"}, "best_of": 2}
    write_batch(
        HI,
        {"prompt": ["a", "b"]},
        {"prompt": "a", "tools": []},
        {"input": "a"},
        *(HI | {name: value} for name, value in refused.items()),
    )
    run(input="in.jsonl")
    for result, cause in zip(results()[1:], ["line of its own", "tools", '"messages"', *refused], strict=True):
        assert cause in result["error"]
        assert "custom_id" in result

    write_batch(HI)
    assert "already answers 1 of the 1" in run(input="in.jsonl").stderr
    assert "other prompts" in run("--temperature", "0", input="in.jsonl").stderr
    write_batch(HI | {"top_p": 0.5})
    assert "other prompts" in run(input="in.jsonl").stderr
