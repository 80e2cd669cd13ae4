"""Making Triton's interpreter quick enough for a real model."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from pagedllm_kernels.gpu.rowwise import source
from pagedllm_kernels.gpu.tiles import ProductTiles, Tiles, chip_of

_LARGE_TILE = 4096


@functools.cache
def hasten() -> None:
    """Spare it two jobs that have no effect, and take half of its time."""
    # It repeats integer arithmetic in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` at every call of a function, though the patches last until the launch ends.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        # A card overflows silently too, and the lanes that are masked may hold anything.
        with np.errstate(all="ignore"):
            return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


@functools.cache
def hasten_real_models() -> None:
    """Fewer and larger tiles, and less time for each number in them, for the rest of the process.

    The kernels' own tests do without, so that their small inputs have many tiles.
    """
    hasten()
    chip = chip_of(torch.device("cpu"))
    for size, by_width in chip.attention.items():
        chip.attention[size] = dict.fromkeys(by_width, Tiles(128, 128, 4, 1))
    short, medium, large = ((ProductTiles(rows, 512, 512, 4, 1),) * 2 for rows in (16, 64, 128))
    for size, products in chip.products.items():
        chip.products[size] = products._replace(short=short, medium=medium, large=large)
    source.USUAL_LANES = source.MOST_LANES = 16384

    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def create_splat(kind: Any, value: Any) -> Any:
        one = splat(SimpleNamespace(shape=[1]), value)
        return interpreter.TensorHandle(np.broadcast_to(one.data, kind.shape), one.dtype)

    builder.create_splat, builder.create_addptr = create_splat, _add_to_pointers
    builder.create_masked_load = functools.partial(_load, builder.create_masked_load)


def _add_to_pointers(pointers: Any, offsets: Any) -> Any:
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    steps = np.multiply(_unrepeated(offsets.data), size, dtype=np.int64, casting="unsafe").view(np.uint64)
    return interpreter.TensorHandle(pointers.data + steps, pointers.dtype)


def _unrepeated(values: np.ndarray) -> np.ndarray:
    """One of each, along the dimensions that were broadcast."""
    return values[tuple(slice(None) if stride else slice(1) for stride in values.strides)]


def _load(plain: Any, pointers: Any, mask: Any, other: Any, *options: Any) -> Any:
    """The interpreter's own takes each number by itself. This copies a tile's live corner, if that is a matrix."""
    addresses, live = pointers.data, mask.data
    if other is None or addresses.ndim != 2 or addresses.size < _LARGE_TILE or live[:2, :2].sum() != 4:
        return plain(pointers, mask, other, *options)
    rows, columns = np.count_nonzero(live[:, 0]), np.count_nonzero(live[0])
    corner, size = addresses[:rows, :columns], other.data.itemsize
    first, stride = int(corner[0, 0]), int(corner[1, 0]) - int(corner[0, 0])
    matrix = (first + stride * np.arange(rows))[:, None] + size * np.arange(columns)
    is_corner = live[:rows, :columns].all() and np.count_nonzero(live) == corner.size
    if not (is_corner and np.array_equal(corner.view(np.int64), matrix)):
        return plain(pointers, mask, other, *options)
    form = {"data": (first, True), "shape": corner.shape, "strides": (stride, size), "typestr": other.data.dtype.str}
    loaded = other.data.copy()
    loaded[:rows, :columns] = np.asarray(SimpleNamespace(__array_interface__=form | {"version": 3}))
    return interpreter.TensorHandle(loaded, pointers.get_element_ty())
