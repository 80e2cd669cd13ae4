"""The short form of `scripts/soak`."""

import pytest

import architectures
import tiny

pytest.importorskip("langchain_core")
pytest.importorskip("llama_index.core")

from soak import Soak


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3_text", "lfm2"))]
)
def test_the_engine_holds(name):
    requests = 120 if name == "lfm2" else 240  # its states leave room for only a few at once
    soak = Soak(architectures.build(name) if name else tiny.model(), requests, seed=0).run()
    assert not soak.problems, soak.report()
