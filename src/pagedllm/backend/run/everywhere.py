"""Making "auto" the default of every model, as `pagedllm run` and `enable()` do."""

import atexit
import os
from typing import Any
from weakref import WeakSet

from pagedllm.backend.run import closing, following, passes
from pagedllm.backend.run.tally import Tally
from pagedllm.engine.lifecycle.registry import Attachment


class Run:
    def __init__(self, folder: str) -> None:
        self.tally = Tally(folder)
        self.options: dict[str, Any] = {}
        self.models: WeakSet[Attachment] = WeakSet()
        self.end_watch = passes.watch(lambda: self.tally.count("passes"))

    def adopt(self, held: Attachment) -> None:
        """Before each call. An option that the model has been given itself wins."""
        self.tally.watch(held)
        held.options.everywhere = self.options
        self.models.add(held)


current: Run | None = None


def start(options: dict[str, Any]) -> None:
    following.begin(os.environ, options)
    if following.OWNER not in os.environ:
        os.environ[following.OWNER] = str(os.getpid())
        atexit.register(closing.report, os.environ[following.FOLDER], os.getpid())
    _take_part(os.environ[following.FOLDER], options)


def join() -> None:
    """Take part in the run that the environment names."""
    if (folder := os.environ.get(following.FOLDER)) is not None:
        _take_part(folder, {})


def stop() -> None:
    global current
    run, current = current, None
    if run is None:
        return
    owner = int(os.environ.get(following.OWNER, 0))
    following.end()
    run.end_watch()
    for held in list(run.models):
        held.options.everywhere = {}
        if not held.enabled:
            held.release()
    closing.report(run.tally.folder, owner)


def _take_part(folder: str, options: dict[str, Any]) -> None:
    global current
    current = current or Run(folder)
    if current.tally.folder != folder:
        current.tally = Tally(folder)
    current.options = following.inherited_options() | current.options | options


def _after_fork() -> None:
    if current is not None:
        current.tally = Tally(current.tally.folder)  # the parent reports its own calls


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
