"""The short form of `scripts/soak`."""

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("langchain_core")
pytest.importorskip("llama_index.core")

from soak import Soak, build

# Both take images. One has windows and spans, and the other recurrent layers and planes of positions.
WITH_IMAGES = [pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "qwen3_5")]


@pytest.mark.parametrize("name", [None, *WITH_IMAGES])
def test_the_engine_holds(name, tmp_path):
    soak = Soak(build(name), 160 if name else 240, seed=0, folder=tmp_path).run()
    assert not soak.problems, soak.report()
