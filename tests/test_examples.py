"""They run in this process, to spare each one its imports."""

import re
import runpy
from pathlib import Path

import pytest

EXPECTED = {
    "pipeline": r"Paris.*Tokyo.*Rome.*one step: [23]",
    "transformers_generate": r"Paris.*Same as stock: True.*steps=[1-9]",
    "from_vllm": r"什么是分页注意力？ .*Name three rivers\. ",
    "images": r"[Rr]ed.*\([1-9]\d prompt tokens were cached.*Paris",
    "chat_and_stream": r"Paris.*Tokyo.*\([1-9]\d prompt tokens were cached",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(EXPECTED[path.stem], printed, re.DOTALL), printed
