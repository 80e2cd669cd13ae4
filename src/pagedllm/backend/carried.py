"""Between transformers' caches, which hold a padded batch, and parcels, which hold one row each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from pagedllm.backend import arguments
from pagedllm.backend.history import History
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models.layers.mixers import StateSpec
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.trials.cache_links import Link
from pagedllm.models.watching.user_code import from_library
from pagedllm.step import Parcel

# Those that give attention just what they were given.
_KINDS = ("DynamicCache", "StaticCache")


def refuse(reason: str) -> UnsupportedError:
    return arguments.refuse("these past_key_values", reason)


def length_of(cache: Any) -> int:
    """Of the user's cache, once it is sure to be of a kind that can be read and written."""
    if isinstance(cache, tuple):
        raise InvalidRequestError("past_key_values must be a Cache, such as DynamicCache, and not a tuple.")
    layers = getattr(cache, "layers", ())  # first, since it makes one that we returned a plain one
    if type(cache) not in [getattr(cache_utils, name) for name in _KINDS] or cache.offloading:
        raise refuse(f"it is a {type(cache).__name__}, and only a {' or a '.join(_KINDS)} on the device can be read")
    for layer in layers:
        updates = [getattr(layer, name) for name in dir(layer) if name.startswith("update")]
        own = type(layer).__module__ == cache_utils.__name__ and all(map(from_library, updates))
        if not own or isinstance(layer, cache_utils.QuantizedLayer) or getattr(layer, "record_past", False):
            raise refuse(f"its {type(layer).__name__} may hold something other than plain keys and values")
    if not from_library(cache.update):
        raise refuse("its update has been patched")
    return int(cache.get_seq_length())


def check_fit(cache: Any, paged: PagedModel, links: Sequence[Link], batch: int, width: int) -> None:
    """Raise unless the cache can take `batch` rows of `width` tokens, and would keep all that attention reads."""
    layers = dict(enumerate(cache.layers))
    for link in links:
        layer, window = layers.get(link.layer), paged.layers[link.call].window
        # A sliding layer that is too short drops keys in silence, and stock's answer then goes without them.
        needed = min(width, window or width) if getattr(layer, "is_sliding", False) else width
        sizes = (getattr(layer, name, None) or 0 for name in ("max_cache_len", "sliding_window"))
        if (room := min((size for size in sizes if size > 0), default=needed)) < needed:
            raise refuse(f"it has room for {room:,} tokens, and the call may need {needed:,}")
        if isinstance(layer, cache_utils.StaticLayer) and layer.keys is not None and len(layer.keys) != batch:
            raise InvalidRequestError(f"past_key_values was made for {len(layer.keys)} rows, not {batch} rows.")
    for spec in (spec for mixer in paged.mixers for spec in mixer.states):
        if not hasattr(layers.get(spec.layer), spec.kind):
            raise InvalidRequestError(
                f"Layer {spec.layer} of past_key_values cannot hold this model's state. Give it the model's config."
            )


def to_parcels(cache: Any, mask: np.ndarray, paged: PagedModel, links: Sequence[Link]) -> list[Parcel | None]:
    """`mask` is that of the tokens in the cache. The parcels are views where they can be."""
    (batch, width), parcels = mask.shape, [Parcel(0, int(kept.sum())) for kept in mask]
    for link in links:
        keys, values = _held(cache, link, paged, batch, width)
        for row, (parcel, kept) in enumerate(zip(parcels, mask[:, width - keys.shape[2] :], strict=True)):
            places = slice(None) if kept.all() else torch.from_numpy(kept)
            parcel.layers[link.call] = keys[row][:, places], values[row][:, places]
    for mixer in paged.mixers:
        states = [_state(cache, spec, batch) for spec in mixer.states]
        for row, parcel in enumerate(parcels):
            parcel.states[mixer.name] = [state[row] for state in states]
    return [parcel if parcel.end else None for parcel in parcels]


def append(cache: Any, history: History, parcels: Sequence[Parcel], paged: PagedModel, links: Sequence[Link]) -> None:
    """Give the cache what stock's passes would have added. Masked places get zeros."""
    if history.carried and history.origins != list(range(len(history.origins))):
        cache.reorder_cache(torch.tensor(history.origins, device=paged.device))
    mask = history.mask[:, history.carried :]
    for link in links:
        pair = (padded([parcel.layers[link.call][part][None] for parcel in parcels], mask, 0) for part in (0, 1))
        held = list(pair)[:: -1 if link.swapped else 1]
        cache.update(held[0].to(link.dtypes[0]), held[1].to(link.dtypes[1]), link.layer)
    for mixer in paged.mixers:
        for place, spec in enumerate(mixer.states):
            states = torch.stack([parcel.states[mixer.name][place] for parcel in parcels])
            getattr(cache, f"update_{spec.kind.removesuffix('s')}")(states, spec.layer, spec.number)
            if hasattr(layer := cache.layers[spec.layer], "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(history.width)


def padded(rows: Sequence[Tensor], mask: np.ndarray, dim: int) -> Tensor:
    """Join `rows` along `dim`. Each has, in its last dimension but one, the tokens that its row of `mask` keeps."""
    if mask.all():
        return torch.cat([row[..., : mask.shape[1], :] for row in rows], dim)
    shape = list(rows[0].shape)
    shape[dim], shape[-2] = len(rows), mask.shape[1]
    batch = rows[0].new_zeros(shape)
    for index, (row, kept) in enumerate(zip(rows, mask, strict=True)):
        batch.narrow(dim, index, 1)[..., torch.from_numpy(kept), :] = row[..., : int(kept.sum()), :]
    return batch


def joined(first: Parcel | None, second: Parcel) -> Parcel:
    if first is None:
        return second
    layers = {
        call: tuple(torch.cat((old.to(new), new), 1) for old, new in zip(first.layers[call], pair, strict=True))
        for call, pair in second.layers.items()
    }
    return Parcel(
        first.start, second.end, {call: (keys, values) for call, (keys, values) in layers.items()}, second.states
    )


def _held(cache: Any, link: Link, paged: PagedModel, batch: int, width: int) -> tuple[Tensor, Tensor]:
    """As attention takes them. A windowed layer's are only the last."""
    spec, layer = paged.layers[link.call], cache.layers[link.layer] if link.layer < len(cache.layers) else None
    if getattr(layer, "keys", None) is None or layer is None or int(layer.get_seq_length()) != width:
        raise refuse("its layers do not all hold the same tokens")
    pair = [part.detach()[:, :, :width] for part in (layer.keys, layer.values)]
    keys, values = pair[:: -1 if link.swapped else 1]
    held = keys.shape[2]
    expected = [(batch, spec.kv_heads, held, dim) for dim in (spec.key_dim, spec.value_dim)]
    if [keys.shape, values.shape] != expected:
        raise InvalidRequestError(
            f"Layer {link.layer} of past_key_values has the shapes {list(keys.shape)} and {list(values.shape)}, but "
            f"this model and {batch} rows need {list(expected[0])} and {list(expected[1])}."
        )
    needed = width if spec.window is None else min(width, spec.window - 1)
    if held < needed or getattr(layer, "sliding_window", spec.window) != spec.window:
        raise refuse("its windows are not the model's")
    return keys, values


def _state(cache: Any, spec: StateSpec, batch: int) -> Tensor:
    layer = cache.layers[spec.layer] if spec.layer < len(cache.layers) else None
    state = getattr(layer, spec.kind, {}).get(spec.number)
    if state is None or state.shape != (batch, *spec.shape):
        raise InvalidRequestError(f"Layer {spec.layer} of past_key_values has no state of this model for {batch} rows.")
    return state.detach()
