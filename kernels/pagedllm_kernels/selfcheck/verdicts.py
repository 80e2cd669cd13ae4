"""Keeping each trial's verdict on disk, with Triton's compiled kernels. One that cannot be read is found again."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path

import torch
import triton

from pagedllm_kernels.selfcheck.trial import Trial, is_interpreted


def folder() -> Path:
    return Path(triton.knobs.cache.dir, "pagedllm")


def load(trial: Trial) -> dict[str, str] | None:
    """The fault of each kernel that had one."""
    try:
        faults = json.loads(_path(trial).read_bytes())
    except (OSError, ValueError):
        return None
    valid = isinstance(faults, dict) and all(name in trial.kernels and type(faults[name]) is str for name in faults)
    return faults if valid else None


def save(trial: Trial, faults: dict[str, str]) -> None:
    # No part of a JSON object parses, so a reader that comes between two writers only runs the trial itself.
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        _path(trial).write_text(json.dumps(faults))


def card_of(device: torch.device) -> str:
    if is_interpreted():
        return "Triton's interpreter"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} with {card.multi_processor_count} processors"


def _path(trial: Trial) -> Path:
    # TF32 widens the tolerance.
    software = torch.__version__, triton.__version__, _source(), torch.backends.cuda.matmul.fp32_precision
    return folder() / f"{hashlib.sha256(repr((card_of(trial.device), software, trial)).encode()).hexdigest()}.json"


@functools.cache
def _source() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
