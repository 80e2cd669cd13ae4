"""A process that holds one rank's part of a model, and runs the plans that its parent sends."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers

from pagedllm.devices import take_device
from pagedllm.distributed.messages import Failure, RankReport, Setup
from pagedllm.distributed.sharding import load_shard
from pagedllm.errors import PagedLLMError
from pagedllm.models.attach import attach
from pagedllm.options import Options
from pagedllm.runner.pool import page_bytes
from pagedllm.runner.runner import Pending, Runner
from pagedllm.step import StepPlan

_PARENT_CHECK_SECONDS = 0.5


class Worker:
    """The parent names a method and its arguments. Whatever is not `None` goes back."""

    def __init__(self, parent: Connection, setup: Setup) -> None:
        self._parent = parent
        self._replies = ThreadPoolExecutor(1)  # waiting for a step must not hold up the start of the next
        self._runner: Runner | None = None
        self._busy_seconds = 0.0
        size = setup.options.ranks
        self._leads = setup.rank == size - 1
        device, backend = take_device(setup.rank)
        torch.set_num_threads(setup.threads)
        dist.init_process_group(backend, store=dist.FileStore(setup.store, size), rank=setup.rank, world_size=size)
        self._source, self._links = load_shard(setup.checkpoint, setup.options, device)
        self._model = attach(self._source, setup.options)

    def serve(self) -> None:
        while True:
            name, *arguments = self._parent.recv()
            if (reply := getattr(self, name)(*arguments)) is not None:
                self._replies.submit(self._parent.send, reply)

    def facts(self) -> Any:
        return self._model.facts()

    def start(self, options: Options) -> int:
        self._runner = Runner(self._model, options, _compare)
        return page_bytes(self._model, options.block_size)

    def page_limit(self) -> tuple[int, str]:
        assert self._runner is not None
        return self._runner.page_limit(None, owned=True)

    def open(self, pages: int, slots: int, preallocate: bool) -> int:
        assert self._runner is not None
        self._runner.open(pages, slots, preallocate)
        return self._runner.pool.pages

    def open_host_tier(self) -> tuple[int, int]:
        assert self._runner is not None
        return self._runner.open_host_tier()

    def run(self, plan: StepPlan) -> None:
        assert self._runner is not None
        start, waited = time.perf_counter(), self._links.waited_seconds
        pending = self._runner.run(plan)
        self._busy_seconds += time.perf_counter() - start - (self._links.waited_seconds - waited)
        if self._leads:
            self._replies.submit(self._reply, pending)

    def free(self) -> None:
        if self._runner is not None:
            self._runner.free()

    def report(self) -> RankReport:
        storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in self._source.parameters()}
        kv_bytes = 0 if self._runner is None else self._runner.kv_bytes
        return RankReport(sum(storages.values()), kv_bytes, self._model.fused, self._links.traffic, self._busy_seconds)

    def _reply(self, pending: Pending) -> None:
        try:
            result = pending()
            result = replace(result, logits={index: rows.cpu() for index, rows in result.logits.items()})
            # `send` would share a tensor's memory, which works only among multiprocessing's own children.
            self._parent.send_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        except BaseException as error:
            _fail(self._parent, error)


def _compare(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    parent = Connection(int(sys.argv[1]))
    threading.Thread(target=_follow, args=(int(sys.argv[2]),), daemon=True).start()
    transformers.logging.disable_progress_bar()
    try:
        Worker(parent, parent.recv()).serve()
    except BaseException as error:
        _fail(parent, error)


def _follow(parent: int) -> None:
    """A rank that waits in a collective would never notice that its parent's end of the pipe had closed."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _fail(parent: Connection, error: BaseException) -> NoReturn:
    try:
        known = type(error) if isinstance(error, PagedLLMError) else None
        parent.send(Failure(known, str(error), "".join(traceback.format_exception(error))))
    finally:
        os._exit(1)  # an orderly exit would wait for the other ranks
