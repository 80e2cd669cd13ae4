"""What a result was made from. Result files hold these digests, so how they are computed must never change."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

_MODEL_FILES = ("*.safetensors", "*config.json", "chat_template.*", "tokenizer.*")
# The second counts only in a folder without the first. It is then what is loaded, and older digests stay as they are.
_STAND_INS = {"*.safetensors": "*model*.bin", "tokenizer.json": "tekken.json"}
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def model_identity(model: str) -> Any:
    """A folder's contents, since training rewrites it and people move it; or a hub id and its commit."""
    if os.path.isdir(model):
        stand_ins = (second for first, second in _STAND_INS.items() if not any(Path(model).glob(first)))
        files = (path for pattern in (*_MODEL_FILES, *stand_ins) for path in Path(model).glob(pattern))
        return {path.name: _sample(path) for path in files if path.is_file()}
    for name in ("config.json", "adapter_config.json"):
        with contextlib.suppress(OSError):  # loading will say what is wrong
            return [model, Path(cached_file(model, name)).parent.name]
    return [model]


def _sample(path: Path) -> str:
    """All of a small file, and evenly spread parts of a large one."""
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            hashed.update(file.read(_SAMPLE_BYTES))
    return hashed.hexdigest()
