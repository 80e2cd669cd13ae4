"""An environment with only the packages that a bare GPU machine has, and the checkout on its path."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = (
    *("torch", "triton", "transformers", "accelerate", "peft", "numba", "psutil"),
    *("pillow", "matplotlib", "hypothesis", "pytest", "pytest-xdist"),
)
TYPER = "typer==0.20.*"  # the newest needs pydantic


def make(folder):
    """Returns its interpreter and its variables. But for typer, the packages are links to those installed here."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, TYPER], check=True)
    for distribution in _with_dependencies(PACKAGES):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return folder / "bin" / "python", os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT / 'kernels'}"}


def _with_dependencies(names):
    found, wanted = {}, [Requirement(name) for name in names]
    while wanted:
        requirement = wanted.pop()
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if key not in found and key[0] != "typer":
            found[key] = importlib.metadata.distribution(requirement.name)
            for needed in map(Requirement, found[key].requires or ()):
                if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *requirement.extras)):
                    wanted.append(needed)
    return found.values()
