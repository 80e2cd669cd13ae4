"""Giving an `LLM` a model that is split over ranks: its own workers, or those that torchrun started."""

import os
from typing import Any

import torch
import torch.distributed as dist

from pagedllm.distributed.layout import check_layout
from pagedllm.distributed.peers import Peers
from pagedllm.distributed.remote import RemoteHost
from pagedllm.distributed.sharding import Checkpoint, load_shard
from pagedllm.distributed.workers import Workers
from pagedllm.engine import registry
from pagedllm.engine.engine import Engine
from pagedllm.errors import InvalidRequestError
from pagedllm.options import Options


class WorkerAttachment(registry.Attachment):
    """Its model is an outline without weights. Workers that have failed are started again by the next call."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint

    def forget(self) -> None:
        super().forget()
        self.workers: Workers | None = None

    def engine(self, model: Any, asked: int | None = None) -> Engine:
        with self._lock:
            if self._engine is None or self.workers is None or not self.workers.alive:
                self.release("The workers have ended.")
                self.workers = Workers(self._checkpoint, self.options)
                host = RemoteHost(self.workers)
                self._engine = Engine(host, None, self.options, self.counters, host.model.device.type == "cuda")
            return self._engine

    def release(self, reason: str | None = None) -> None:
        with self._lock:
            engine, workers, self._engine, self.workers = self._engine, self.workers, None, None
        if engine is not None:
            engine.stop(reason or "This LLM has been closed.")
        if workers is not None:
            workers.stop()


def open_model(checkpoint: Checkpoint, options: Options) -> Any:
    """The model to hold on to, with its attachment in place."""
    if "device_map" in checkpoint.model_kwargs:
        raise InvalidRequestError("device_map cannot be combined with tensor_parallel_size or pipeline_parallel_size.")
    outline = checkpoint.outline()
    launched = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
    if launched == 1:
        check_layout(outline, options, options.ranks)
        registry.register(outline, WorkerAttachment(checkpoint)).options = options
        return outline

    if launched != options.ranks:
        raise InvalidRequestError(
            f"torchrun started {launched} ranks, but tensor_parallel_size times pipeline_parallel_size is "
            f"{options.ranks}. They must be equal."
        )
    check_layout(outline, options, int(os.environ["LOCAL_WORLD_SIZE"]))
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model, _ = load_shard(checkpoint, options, device)
    held = registry.attachment(model)
    held.options, held.peers = options, Peers(list(range(launched)))
    return model
