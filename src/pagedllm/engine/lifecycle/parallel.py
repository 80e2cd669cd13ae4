"""Giving an `LLM` a model that is split over ranks: its own workers, or those that torchrun started."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from pagedllm.devices import take_device
from pagedllm.distributed.layout import check_layout
from pagedllm.distributed.peers import Peers
from pagedllm.distributed.remote import RemoteHost
from pagedllm.distributed.sharding import Checkpoint, load_shard
from pagedllm.distributed.workers import Workers
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.lora_request import LoRARequest
from pagedllm.models.attach import attach
from pagedllm.models.split.links import Links
from pagedllm.options import Options

_LAST_STEP_SECONDS = 5.0  # a worker that hangs must not keep `close` from ending it
# Arguments of from_pretrained that would place, replace or fill in modules behind the back of the split.
_CLASHING = (
    "config",
    "device_map",
    "device_mesh",
    "distributed_config",
    "fusion_config",
    "gguf_file",
    "ignore_mismatched_sizes",
    "kernel_config",
    "quantization_config",
    "tp_plan",
    "tp_size",
)


class WorkerAttachment(registry.Attachment):
    """Its model is an outline without weights. Workers that have failed are started again by the next call."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        if os.path.isdir(checkpoint.name):  # later workers may start after a change of directory
            checkpoint = replace(checkpoint, name=os.path.abspath(checkpoint.name))
        self._checkpoint = checkpoint
        self.version = [checkpoint.model_kwargs.get(name) for name in ("revision", "subfolder", "variant")]

    def forget(self) -> None:
        super().forget()
        self.workers: Workers | None = None

    def engine(self, model: Any, asked: int | None = None, loras: Sequence[LoRARequest] = ()) -> Engine:
        with self._lock:
            if self._engine is None or self.workers is None or not self.workers.alive:
                self.release("The workers have ended.")
                options = self.options.current()
                self.workers = Workers(self._checkpoint, options)
                try:
                    host = RemoteHost(self.workers)
                    self._engine = Engine(host, None, options, self.counters, owned=True)
                except BaseException:
                    self.release()  # a notebook keeps the traceback, and with it the workers and their GPUs
                    raise
            return self._engine

    def release(self, reason: str | None = None) -> None:
        with self._lock:
            engine, workers, self._engine, self.workers = self._engine, self.workers, None, None
        try:
            if engine is not None:
                engine.stop(reason or "This LLM has been closed.", _LAST_STEP_SECONDS)
        finally:
            if workers is not None:
                workers.stop()


def open_model(checkpoint: Checkpoint, options: Options) -> Any:
    """The model to hold on to, with its attachment in place."""
    if clashing := [name for name in _CLASHING if checkpoint.model_kwargs.get(name) not in (None, False)]:
        raise InvalidRequestError(
            f"{clashing[0]} in model_kwargs cannot be combined with tensor_parallel_size or pipeline_parallel_size."
        )
    outline = checkpoint.outline()
    launched = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
    if launched == 1:
        check_layout(outline, options, options.ranks)
        registry.register(outline, WorkerAttachment(checkpoint)).options.loaded = options
        return outline

    if launched != options.ranks:
        raise InvalidRequestError(
            f"torchrun started {launched} ranks, but tensor_parallel_size times pipeline_parallel_size is "
            f"{options.ranks}. They must be equal."
        )
    check_layout(outline, options, int(os.environ["LOCAL_WORLD_SIZE"]))
    device, backend = take_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group(backend)
    model, links = load_shard(checkpoint, options, device)
    held = registry.attachment(model)
    held.options.loaded, held.peers = options, Peers(list(range(launched)))
    if links.stages > 1 and (refusal := max(held.peers.compare(_own_refusal(model, links)))):
        raise UnsupportedError(refusal)
    return model


def _own_refusal(model: Any, links: Links) -> str:
    """A stage that refused a layer in the probe that all run together would leave the others waiting."""
    links.alone = True
    try:
        attach(model, Options())
    except UnsupportedError as error:
        return str(error)
    finally:
        links.alone = False
    return ""
