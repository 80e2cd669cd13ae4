"""How much of the host's memory this process may still take, within the limits of its cgroups."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pagedllm.models import quantised
from pagedllm.models.paged_model import PagedModel

_PROCESS = Path("/proc/self")


class _Names(NamedTuple):
    """What a version of cgroups calls its files, and the rows of memory.stat that count descendants too."""

    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]
    mapped: str


# Past memory.high a process is not killed, but is slowed almost to a stop.
_V2 = _Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"), "file_mapped")
_V1 = _Names(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "total_mapped_file",
)


def available_bytes(models: Iterable[PagedModel]) -> int:
    """The least that the machine, this process's cgroup or any of its ancestors has left."""
    rooms = [psutil.virtual_memory().available]
    weights = _mapped_weight_bytes(models)
    for folder, names in _cgroups():
        stat = {row[0]: int(row[1]) for row in _rows(folder / "memory.stat")}
        # Only v1 has this row. It shows the limit of an ancestor that the container cannot see.
        limits = [stat.get("hierarchical_memory_limit"), *(_number(folder / name) for name in names.limits)]
        # The kernel drops page cache on demand, but every step would read mapped weights from the disk again.
        # Those that nothing has touched yet are not in its count.
        cached = sum(stat.get(name, 0) for name in names.cached)
        used = max(0, (_number(folder / names.usage) or 0) - cached) + max(stat.get(names.mapped, 0), weights)
        rooms += [limit - used for limit in limits if limit is not None]
    return max(0, min(rooms))


def _cgroups() -> Iterator[tuple[Path, _Names]]:
    """The folders of this process's memory cgroup and of the ancestors that it can see."""
    groups = [line.split(":", 2) for line in _read(_PROCESS / "cgroup").splitlines()]
    paths = {controller: Path(path) for _, controllers, path in groups for controller in controllers.split(",")}
    for mount in _rows(_PROCESS / "mountinfo"):
        if "cgroup2" in mount[6:-2]:
            own, names = paths.get(""), _V2
        elif "cgroup" in mount[6:-2] and "memory" in mount[-1].split(","):
            own, names = paths.get("memory"), _V1
        else:
            continue
        # Without a cgroup namespace the path is the host's, and the mount may hold only a part of the tree.
        root, top = (Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)) for text in mount[3:5])
        inner = own.relative_to(root) if own is not None and own.is_relative_to(root) else Path()
        yield from ((top / folder, names) for folder in (inner, *inner.parents))


def _mapped_weight_bytes(models: Iterable[PagedModel]) -> int:
    spans = [row[0].split("-") for row in _rows(_PROCESS / "maps") if row[4] != "0"]  # only a file has an inode
    files = [range(int(start, 16), int(end, 16)) for start, end in spans]
    tensors = quantised.plain_tensors([weight for model in models for weight in model.shadow.parameters()])
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu")
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(size for address, size in sizes.items() if any(address in file for file in files))


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None  # "max" where there is no limit


def _rows(path: Path) -> list[list[str]]:
    return [line.split() for line in _read(path).split("\n") if line]


def _read(path: Path) -> str:
    """Empty where the system has no such file, or hides it."""
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
