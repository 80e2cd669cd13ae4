"""The process of `pagedllm run`. Run as a file, it imports pagedllm only once the script imports transformers."""

import atexit
import importlib
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEARLY_ALONE = 1.5
_tallies: list[Any] = []


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("transformers", "pagedllm"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if name == "pagedllm":
                    _tallies.append(importlib.import_module("pagedllm.backend.choice").enable_everywhere())
                else:
                    importlib.import_module("pagedllm")

            loader.exec_module = exec_module
        return spec


def _report() -> None:
    def say(line: str) -> None:
        print(f"pagedllm: {line}", file=sys.stderr)

    if not any(tally.paged or tally.fallbacks for tally in _tallies):
        say("this process made no call of generate that could be paged. Plain forward passes are not touched.")
        return
    tally = _tallies[-1]
    say(f"calls of generate: {tally.paged:,} paged, {tally.fallbacks.total():,} on stock.")
    for cause, count in tally.fallbacks.most_common():
        say(f"{count:,} on stock: {cause}")
    if steps := sum(counters.steps for counters in tally.counters.values()):
        size = sum(counters.chunks for counters in tally.counters.values()) / steps
        say(f"the mean batch size was {size:.1f}, over {steps:,} steps.")
        if size < _NEARLY_ALONE:
            say("calls in a loop are not batched. Pass a batch, give a pipeline a list, or call from threads.")


def main() -> None:
    _, kind, *sys.argv = sys.argv
    script = sys.argv[0]
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_report)  # by then the script's threads have ended, and its traceback has been shown
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    main()
