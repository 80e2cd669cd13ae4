"""The examples, with real models. They run in this process, to spare each one its imports."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("llama_index.core")

from llama_index.llms.pagedllm import PagedLLM

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples" / "llamaindex"
EXPECTED = {
    "agent.py": ["get_weather({'city': 'Oslo'}) -> It is 7 degrees in Oslo.", "weather in Oslo is 7 degrees"],
    "extraction.py": ["Person(name='Maria', age=34)"],
    "query_engine.py": ["Mill Street", "25 minutes", "4 euros", "[teahouse.txt]"],
}


@pytest.fixture(scope="module", autouse=True)
def default_llm():
    """While this one lives, the examples share its weights."""
    return PagedLLM(set_global_tokenizer=False)


def test_the_default_model_answers_a_plain_question(default_llm):
    response = default_llm.complete("What is the capital of France?", stop=["."])
    assert "Paris" in response.text
    assert default_llm.metadata.num_output == 512
    assert 8192 - 64 < default_llm.metadata.context_window < 8192


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example(name, capsys):
    if name == "query_engine.py":
        pytest.importorskip("llama_index.embeddings.huggingface")
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in EXPECTED[name] if text not in printed] == []
