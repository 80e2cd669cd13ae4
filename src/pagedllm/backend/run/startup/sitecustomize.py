"""What each Python process runs first, while this folder is on PYTHONPATH. `following.py` puts it there.

It imports pagedllm only once the process imports transformers, since a script may first set the environment that
torch reads. It must run in any Python from 3.7 on that a script starts, and with nothing but the standard library.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

_HERE = os.path.dirname(__file__)


class _AfterImport:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("transformers", "pagedllm"):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a zip file has one loader for all its modules
                    _join(name)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _join(imported: str) -> None:
    try:
        if imported == "pagedllm":
            importlib.import_module("pagedllm.backend.run.everywhere").join()
        else:
            importlib.import_module("pagedllm")  # whose end brings us here again
    except Exception as error:  # this Python lacks pagedllm, and its script must run as ever
        _closing("note_stranger", os.environ.get("PAGEDLLM_RUN_FOLDER"), f"{sys.executable} ({error})")


def _closing(function: str, *arguments: object) -> None:
    """By its path, since the process that reports may never have imported torch."""
    path = os.path.join(_HERE, os.pardir, "closing.py")
    closing = ModuleType("closing")
    SourceFileLoader("closing", path).exec_module(closing)  # runpy would fail if the script has emptied sys.argv
    getattr(closing, function)(*arguments)


def _start() -> None:
    if "PAGEDLLM_RUN_FOLDER" not in os.environ:
        return
    sys.meta_path.insert(0, _AfterImport())
    if os.environ.setdefault("PAGEDLLM_RUN_OWNER", str(os.getpid())) == str(os.getpid()):
        # The first to be registered is the last to run: after the script's threads, children and traceback.
        atexit.register(_closing, "report", os.environ["PAGEDLLM_RUN_FOLDER"], os.getpid())


def _give_way() -> None:
    """To the sitecustomize that Python would have run."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
    _give_way()
