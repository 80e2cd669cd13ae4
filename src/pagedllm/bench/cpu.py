"""Which CPU this is, as Linux tells it."""

import platform
from pathlib import Path

_INFO = Path("/proc/cpuinfo")
# Best first, by Linux's names.
_UNITS = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 with bf16", "avx512f": "AVX-512", "avx2": "AVX2"}


def describe() -> str:
    name, flags = _field("model name") or f"{platform.machine()} CPU", _field("flags").split()
    return next((f"{name} ({unit})" for flag, unit in _UNITS.items() if flag in flags), name)


def has_amx() -> bool:
    return "amx_bf16" in _field("flags").split()


def _field(name: str) -> str:
    lines = _INFO.read_text().splitlines() if _INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
