"""Putting an error from a kernel into words that say what the user can do about it."""

import os
import subprocess
import sysconfig
from pathlib import Path

import torch

_MOST_CHARACTERS = 300


def cause_of(error: BaseException) -> str:
    # Triton wraps an error once for each function that it was compiling, and quotes their source first.
    while error.__cause__ is not None and type(error).__name__ == "CompilationError":
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error)
    compiler = os.environ.get("CC")
    if "Failed to find C compiler" in text or (isinstance(error, OSError) and compiler and error.filename == compiler):
        return "Triton needs a C compiler, and found none (install gcc or clang, or set CC)"
    if isinstance(error, subprocess.CalledProcessError) and any(str(word).endswith(".c") for word in error.cmd):
        if not _has_python_headers():
            return "Triton needs Python.h, which is missing (install Python's headers, such as python3-dev)"
        return f"the C compiler, {error.cmd[0]}, could not build Triton's launcher"
    if isinstance(error, torch.OutOfMemoryError):
        return "the device had too little free memory for the check"
    return f"{type(error).__name__}: {' '.join(text.split())[:_MOST_CHARACTERS].rstrip('.')}"


def _has_python_headers() -> bool:
    # Debian's own scheme names a folder under /usr/local, where Triton does not look.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists()
