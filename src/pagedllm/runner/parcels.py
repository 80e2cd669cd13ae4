"""Copying a request's past out of the pool into a parcel, and into the pool from one."""

import functools
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.errors import EngineError
from pagedllm.models.layers.attention import Past
from pagedllm.models.paged_model import PagedModel
from pagedllm.runner.pool import is_out_of_memory
from pagedllm.runner.transfer import to_device
from pagedllm.step import Transfer


def export(model: PagedModel, past: Past, page_size: int, transfer: Transfer) -> None:
    """If memory runs out, only the parcel's own caller hears of it."""
    parcel = transfer.parcel
    first, tokens = parcel.start // page_size, slice(parcel.start % page_size, None)
    tables = _tables(model, transfer)[:, first : -(-parcel.end // page_size)]
    try:
        pages = to_device(np.ascontiguousarray(tables), model.device)
        for number, (layer, cache) in enumerate(zip(model.layers, past.caches, strict=True)):
            if layer.source is None:
                own = pages[layer.table].to(layer.device)
                keys, values = (_in_order(part, own)[:, tokens][:, : parcel.end - parcel.start] for part in cache)
                parcel.layers[number] = keys, values
        parcel.states = {name: [state[transfer.seat].clone() for state in own] for name, own in past.states.items()}
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        parcel.layers, parcel.wait = {}, _no_memory
        return
    events = [torch.cuda.current_stream(device).record_event() for device in model.devices if is_gpu(device)]
    parcel.wait = functools.partial(_wait, events)


def take_in(model: PagedModel, past: Past, page_size: int, transfer: Transfer) -> None:
    parcel, places = transfer.parcel, np.arange(transfer.parcel.end, dtype=np.int32)
    tables = _tables(model, transfer)[:, places // page_size] * page_size + places % page_size
    slots = to_device(np.ascontiguousarray(tables, np.int32), model.device)
    for number, held in parcel.layers.items():
        layer = model.layers[number]
        keys, values = (_whole(part, parcel.end).to(layer.device, layer.dtype).transpose(0, 1) for part in held)
        model.kernels.write_kv(keys, values, *past.caches[number], slots[layer.table].to(layer.device))
    for name, states in parcel.states.items():
        for seats, state in zip(past.states[name], states, strict=True):
            seats[transfer.seat] = state


def _tables(model: PagedModel, transfer: Transfer) -> np.ndarray:
    """`[tables, places]`, as the layers number the pages."""
    parts = np.array(model.placement.parts)
    return (np.frombuffer(transfer.pages, np.int32).reshape(-1, len(parts)) * parts).T


def _in_order(cache: Tensor, pages: Tensor) -> Tensor:
    """A copy, as `[kv_heads, tokens, dim]`."""
    return cache[pages].transpose(0, 1).flatten(1, 2)


def _whole(held: Tensor, tokens: int) -> Tensor:
    return held if held.shape[1] == tokens else torch.nn.functional.pad(held, (0, 0, tokens - held.shape[1], 0))


def _wait(events: list[torch.cuda.Event]) -> None:
    for event in events:
        event.synchronize()


def _no_memory() -> NoReturn:
    raise EngineError("There is no memory for the cache that this call returns. Pass use_cache=False, or fewer rows.")
