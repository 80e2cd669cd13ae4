import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny

ROOT = Path(__file__).parents[1]
JOB = """
import sys, pagedllm, pagedllm_kernels
from pagedllm.cli import app
assert all(package.__file__.startswith(sys.argv[1]) for package in (pagedllm, pagedllm_kernels))
app(["generate", "Hello", "--model", "model", "--max-tokens", "4", "--dtype", "float32", "--compare"])
"""


def run(*arguments, **more):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(source, tmp_path):
    if source == "wheel":
        run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--target", site, package)
    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")

    done = run("-c", JOB, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "1 of 1 answers are the same" in done.stderr
    assert (site / "bin" / "pagedllm").exists()
    assert (site / "langchain_pagedllm" / "py.typed").exists()
    # A file above it would hide LlamaIndex's other packages.
    assert [path.parent.name for path in site.glob("llama_index/**/__init__.py")] == ["pagedllm"]
