"""What a result was made from. Result files hold these digests, so how they are computed must never change."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from pagedllm.models.loading import base_of

_MAIN_FILES = ("*.safetensors", "*config.json", "chat_template.*", "tokenizer.*")
_OTHER_FILES = (
    *("*.index.json", "additional_chat_templates/*", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)
# The second counts only in a folder without the first. It is then what is loaded, and older digests stay as they are.
_STAND_INS = {"*.safetensors": "*model*.bin", "tokenizer.json": "tekken.json"}
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def model_identity(model: str, with_code: bool) -> Any:
    """That of the checkpoint, and for an adapter that of its base too."""
    return [_checkpoint(name, with_code) for name in (model, base_of(model)) if name is not None]


def sampled_identity(model: str) -> Any:
    """What the first release's results hold. It leaves out most of a large file, and an adapter's base."""
    if not os.path.isdir(model):
        return _commit(model)
    return {path.name: _sample(path) for path in _files(model, _MAIN_FILES)}


def _checkpoint(name: str, with_code: bool) -> Any:
    """A folder's contents, since training rewrites it and people move it; or a hub id and its commit."""
    if not os.path.isdir(name):
        return _commit(name)
    has_safetensors = any(Path(name).glob("model.safetensors*"))  # or its index. No .bin file is loaded then.
    more = ["adapter_model.bin", *["*model*.bin"] * (not has_safetensors), *["*.py"] * with_code]
    files = _files(name, (*_MAIN_FILES, *_OTHER_FILES, *more))
    with ThreadPoolExecutor() as threads:
        return dict(zip((path.relative_to(name).as_posix() for path in files), threads.map(_whole, files), strict=True))


def _files(folder: str, patterns: Iterable[str]) -> list[Path]:
    stand_ins = (second for first, second in _STAND_INS.items() if not any(Path(folder).glob(first)))
    return list({path for pattern in (*patterns, *stand_ins) for path in Path(folder).glob(pattern) if path.is_file()})


def _commit(model: str) -> list[str]:
    for name in ("config.json", "adapter_config.json"):
        with contextlib.suppress(OSError):  # loading will say what is wrong
            return [model, Path(cached_file(model, name)).parent.name]
    return [model]


def _whole(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sample(path: Path) -> str:
    """All of a small file, and evenly spread parts of a large one."""
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            hashed.update(file.read(_SAMPLE_BYTES))
    return hashed.hexdigest()
