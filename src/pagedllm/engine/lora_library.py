"""The adapters that have been loaded for one model, in host memory. Any thread may use it."""

import os
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import huggingface_hub

from pagedllm.engine.engine import Engine
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.lora_request import LoRARequest
from pagedllm.models.adapters import checkpoint, places
from pagedllm.models.adapters.checkpoint import FILES, Checkpoint
from pagedllm.models.adapters.roster import SPLIT, Roster
from pagedllm.models.paged_model import PagedModel

_KEPT = 16  # unless the options say otherwise
# File times are coarse, so a file that is younger than this could be written again with no change to them.
_SETTLED_NANOSECONDS = 2 * 10**9


def roster_of(engine: Engine) -> Roster:
    return engine.model.roster if isinstance(engine.model, PagedModel) else SPLIT


class LoraLibrary:
    """It takes no lock, since each change of a dict is one operation."""

    def __init__(self) -> None:
        self._snapshots: dict[str, Path] = {}  # by hub id
        self._by_files: WeakValueDictionary[object, Checkpoint] = WeakValueDictionary()
        self._by_key: WeakValueDictionary[bytes, Checkpoint] = WeakValueDictionary()  # requests hold them too
        self._recent: OrderedDict[bytes, Checkpoint] = OrderedDict()

    def get(self, model: Any, engine: Engine, lora: LoRARequest, hub: dict[str, Any]) -> Checkpoint:
        """As its files are now. It fits the model, though perhaps not this engine's slots."""
        title, options = f"The adapter {lora.lora_name!r} in {lora.lora_path}", engine.options
        if options.enable_lora is False:
            raise InvalidRequestError("lora_request was given, but enable_lora is False. Leave that option out.")
        if objection := roster_of(engine).objection:
            raise UnsupportedError(f"lora_request cannot be used with this model, since {objection}.")
        folder = self._folder(lora.lora_path, title, hub)
        before = _stamp(folder, title)
        if (found := self._by_files.get(before)) is None:
            found = checkpoint.read(folder, model, title)
            found = self._by_key.setdefault(found.key, found)
            if before is not None and before == _stamp(folder, title):
                self._by_files[before] = found
        _check(found, engine.kept("places", lambda: places.find(model)), options.max_lora_rank, title)
        self._recent.pop(found.key, None)
        self._recent[found.key] = found
        for key in list(self._recent)[: -(options.max_cpu_loras or max(options.max_loras or 0, _KEPT))]:
            self._recent.pop(key, None)
        return found

    def _folder(self, path: str | os.PathLike[str], title: str, hub: dict[str, Any]) -> Path:
        if os.path.isdir(folder := os.path.expanduser(path)):
            return Path(folder)
        if not isinstance(path, str) or path.startswith((".", "~")) or os.path.isabs(path) or os.path.exists(path):
            raise InvalidRequestError(f"{title} cannot be loaded: there is no such folder.")
        if path not in self._snapshots:
            try:
                self._snapshots[path] = Path(huggingface_hub.snapshot_download(path, allow_patterns=list(FILES), **hub))
            except Exception as error:
                raise InvalidRequestError(
                    f"{title} cannot be loaded: there is no such folder, and the hub did not give it. {error}"
                ) from error
        return self._snapshots[path]


def _stamp(folder: Path, title: str) -> object:
    """It differs once the files have changed. `None` if they are too young to say."""
    try:
        stats = [(folder / name).stat() for name in FILES]
    except OSError as error:
        raise InvalidRequestError(
            f"{title} needs {' and '.join(FILES)}, as PEFT's save_pretrained writes them. Pickled weights are "
            f"never read. {error}"
        ) from error
    if any(time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns) < _SETTLED_NANOSECONDS for stat in stats):
        return None
    return tuple((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def _check(found: Checkpoint, linears: dict[str, places.Place], most_rank: int | None, title: str) -> None:
    for name, (down, up, _) in found.factors.items():
        if (place := linears.get(name)) is None:
            raise InvalidRequestError(
                f"{title} adapts {name}, which is not a linear of this language model with a row for each token. It "
                "may be for another model. If it adapts a vision tower or experts, load it with PEFT instead."
            )
        if (len(up), down.shape[1]) != (place.columns, place.depth):
            raise InvalidRequestError(
                f"{title} is for another model: its {name} goes from {down.shape[1]:,} to {len(up):,} features, and "
                f"this model's from {place.depth:,} to {place.columns:,}."
            )
        if most_rank is not None and len(down) > most_rank:
            raise InvalidRequestError(
                f"{title} has the rank {len(down)}, but max_lora_rank is {most_rank}. Raise that."
            )
