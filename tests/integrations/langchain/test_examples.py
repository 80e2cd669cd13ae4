import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("langchain")
pytest.importorskip("langchain_huggingface")

EXPECTED = {
    "rag": r"25 minutes.*Mill Street.*茶馆几点开门？ \S.*4 euros.*Monday.*north pier",
    "agent": r"ai: .*get_weather.*tool: It is 21 degrees and sunny in Paris.*ai: .*21",
    "extraction": r"Person\(name='Maria', age=34\).*Person\(name='Tom', age=7\)",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("examples/langchain/*.py")), ids=lambda p: p.stem
)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(EXPECTED[path.stem], printed, re.DOTALL), printed
