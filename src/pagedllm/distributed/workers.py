"""Starting, watching and ending the processes that hold a model's ranks on this machine.

They are plain subprocesses, so the user's script is not imported again and needs no `__main__` guard. The
parent joins no process group.
"""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from pagedllm.distributed.messages import Failure, Setup
from pagedllm.distributed.sharding import Checkpoint
from pagedllm.errors import EngineError
from pagedllm.options import Options

_PROGRAM = "from pagedllm.distributed.worker import main; main()"


class Workers:
    """If one ends, all do. One thread at a time may talk to them."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        folder = tempfile.mkdtemp(prefix="pagedllm-")
        self._pipes: list[Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._first_to_end: list[str] = []
        self.stop = weakref.finalize(self, _stop, self.processes, folder, os.getpid())
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        settings = {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "LOCAL_WORLD_SIZE": str(options.ranks),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        threads = max(1, torch.get_num_threads() // options.ranks)
        store = os.path.join(folder, "store")
        # First, so that an argument which cannot be pickled leaves no process behind.
        setups = [pickle.dumps(Setup(checkpoint, options, rank, store, threads)) for rank in range(options.ranks)]
        for setup in setups:
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid())]
                process = subprocess.Popen(
                    command, env=os.environ | settings, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            self._pipes.append(ours)
            self.processes.append(process)
            ours.send_bytes(setup)
        for rank in range(options.ranks):
            threading.Thread(target=_watch, args=(self.processes, rank, self._first_to_end), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.stop.alive and not self._first_to_end

    def tell(self, *message: Any) -> None:
        """It never raises: the next reply says what went wrong."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(data)

    def ask(self, *message: Any) -> list[Any]:
        self.tell(*message)
        return [self.reply(rank) for rank in range(len(self._pipes))]

    def reply(self, rank: int = -1) -> Any:
        reply = None
        try:
            with contextlib.suppress(EOFError, OSError):
                reply = self._pipes[rank].recv()
            if reply is None or isinstance(reply, Failure):
                raise self._cause(reply)
        except BaseException:
            self.stop()  # after an interrupt too, since a reply would be left in the pipe
            raise
        return reply

    def _cause(self, first: Failure | None) -> Exception:
        """A rank that fails brings down the others, whose own errors say only that it has gone."""
        failures = [] if first is None else [first]
        for process in self.processes:
            process.wait()
        for pipe in self._pipes:
            with contextlib.suppress(EOFError, OSError):
                while pipe.poll():
                    failures += [message] if isinstance(message := pipe.recv(), Failure) else []
        for failure in failures:
            if failure.kind is not None:
                return failure.kind(failure.message)
        error = EngineError(" ".join([*self._first_to_end[:1], *(failure.message for failure in failures[:1])]))
        for failure in failures:
            error.add_note(failure.traceback)
        return error


def _watch(processes: list[subprocess.Popen[bytes]], rank: int, first_to_end: list[str]) -> None:
    code = processes[rank].wait()
    first_to_end.append(f"The worker of rank {rank} " + (f"was ended by signal {-code}." if code < 0 else "failed."))
    for process in processes:
        process.kill()


def _stop(processes: list[subprocess.Popen[bytes]], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a child that was forked from it
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        shutil.rmtree(folder, ignore_errors=True)
