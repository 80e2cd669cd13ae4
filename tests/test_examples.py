import re
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED = {
    "pipeline": r"Paris.*Tokyo.*Rome.*one step: [23]",
    "transformers_generate": r"Paris.*Same as stock: True.*steps=[1-9]",
    "from_vllm": r"什么是分页注意力？ .*Name three rivers\. ",
    "chat_and_stream": r"Paris.*Tokyo.*\([1-9]\d prompt tokens were cached",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path):
    done = subprocess.run([sys.executable, path], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert re.search(EXPECTED[path.stem], done.stdout, re.DOTALL), done.stdout
