"""The manual's code runs, its links lead somewhere, and public names have docstrings."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import transformers

import pagedllm
import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = [
    "pagedllm",
    "pagedllm.prometheus",
    "pagedllm.ray",
    "pagedllm.server",
    "langchain_pagedllm",
    "llama_index.llms.pagedllm",
]


def code_of(page):
    for kind, block in re.findall(r"^```(python|diff)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        yield block if kind == "python" else "\n".join(re.findall(r"^\+(.*)", block, re.MULTILINE))


@pytest.fixture(scope="module")
def pipe():
    return transformers.pipeline("text-generation", tiny.SMOL, dtype="float32", max_new_tokens=48)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(code_of(page))], ids=lambda page: page.stem)
def test_a_pages_code_runs(page, pipe, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = pytest.importorskip("llama_index.core").Settings
    for place, name in ((settings, "_llm"), (importlib.import_module("llama_index.core"), "global_tokenizer")):
        monkeypatch.setattr(place, name, None)
    inputs = pipe.tokenizer("The capital of France is", return_tensors="pt")
    names = {"__name__": "__main__", "name": tiny.SMOL, "pipe": pipe, "model": pipe.model, "inputs": inputs}
    for code in code_of(page):
        if "ray.data" in code:
            # Ray must be kept off the network, so test_ray.py runs the example that has these lines.
            assert set(code.splitlines()) <= set((ROOT / "examples/ray/parquet.py").read_text().splitlines())
        else:
            exec(compile(code, page.name, "exec"), names)
    if isinstance(names.get("llm"), pagedllm.LLM):
        names["llm"].close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring(name):
    module = pytest.importorskip(name)
    for public in (getattr(module, each) for each in module.__all__):
        assert public.__doc__, public
        assert not public.__doc__.startswith(f"{public.__name__}("), public  # what a dataclass makes up
        for key, member in vars(public).items() if inspect.isclass(public) else ():
            if not key.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                assert inspect.getdoc(getattr(public, key)), f"{public.__name__}.{key}"
