"""The environment by which the Python processes that this one starts take part in its run."""

import json
import os
import tempfile
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from pagedllm.errors import InvalidRequestError
from pagedllm.options import Options

# `startup/sitecustomize.py` spells the first two as well.
FOLDER, OWNER, OPTIONS = "PAGEDLLM_RUN_FOLDER", "PAGEDLLM_RUN_OWNER", "PAGEDLLM_RUN_OPTIONS"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


def begin(environment: MutableMapping[str, str], options: dict[str, Any]) -> None:
    """A run inside another belongs to it, so that there is one report."""
    options = inherited_options() | options
    if Options().updated(options).ranks > 1:
        raise InvalidRequestError(
            "tensor_parallel_size and pipeline_parallel_size split a model as LLM loads it, so they cannot be set "
            "for every model."
        )
    if not os.path.isdir(environment.get(FOLDER, "")):
        environment[FOLDER] = tempfile.mkdtemp(prefix="pagedllm-run-")
        environment.pop(OWNER, None)
    environment[OPTIONS] = _as_json({name: value for name, value in options.items() if _travels(value)})
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *_users_path(environment)])


def end() -> None:
    for name in (FOLDER, OWNER, OPTIONS):
        os.environ.pop(name, None)
    if path := _users_path(os.environ):
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
    else:
        os.environ.pop("PYTHONPATH", None)


def inherited_options() -> dict[str, Any]:
    return json.loads(os.environ.get(OPTIONS, "{}"))


def _users_path(environment: MutableMapping[str, str]) -> list[str]:
    path = environment.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []


def _as_json(value: Any) -> str:
    """An option may hold a path, or one of NumPy's numbers."""
    return json.dumps(value, default=lambda each: each.item() if isinstance(each, np.generic) else os.fspath(each))


def _travels(value: Any) -> bool:
    """A draft model that is already loaded does not."""
    try:
        _as_json(value)
    except TypeError:
        return False
    return True
