"""Remembering what the vision tower made of recent images, by a digest of their pixels."""

import copy
import functools
import hashlib
import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.paged_model import PagedModel
from pagedllm.models.watching import patches
from pagedllm.models.watching.survey import is_remote, users_attributes
from pagedllm.models.watching.user_code import from_library, is_library, is_plain_or_placed
from pagedllm.models.watching.weights import Weights

MOST_BYTES = 256 * 2**20  # of features, in host memory
_METHOD = "get_image_features"
# What a tower gives beside its features, and may be far larger.
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")

# The digest of the weights as this thread's call found them, and its tenant.
_call: ContextVar[tuple[object, bytes]] = ContextVar("pagedllm_features")


class Features:
    def __init__(self, model: Any, shadow: nn.Module, paged: PagedModel) -> None:
        decoder = model.get_decoder()
        layers = {inner for each in decoder.modules() if isinstance(each, nn.ModuleList) for inner in each.modules()}
        modules = [module for module in model.modules() if module not in layers]
        tensors = [tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False))]
        self._weights = Weights(tensors, paged.kernels, paged.device)
        # The user's code in a tower gets the whole batch in every call, as on stock.
        towers = [module for module in modules if decoder not in module.modules()]
        methods = [getattr(module, _METHOD) for module in modules if hasattr(module, _METHOD)]
        plain = all(map(_is_librarys, towers)) and all(map(from_library, methods))
        self.is_usable = plain and self._weights.readable and not any(patches.patched(model, towers))
        self._store = _Store()
        for twin in shadow.modules() if self.is_usable else ():
            if hasattr(twin, _METHOD):  # weakly, since a cycle would keep the weights alive after the model is deleted
                vars(twin)[_METHOD] = functools.partial(_recall, self._store, self._weights, weakref.ref(twin))

    @contextmanager
    def serving(self, salt: bytes) -> Iterator[None]:
        token = _call.set((functools.cache(self._weights.digest), salt))
        try:
            yield
        finally:
            _call.reset(token)


class _Store:
    """The least recently used go first. It takes no lock, since each change of the dict is one operation."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()

    def find(self, key: bytes) -> Any:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def add(self, key: bytes, features: Any, size: int) -> None:
        self._entries[key] = features, size
        entries = self._entries.copy()
        excess = sum(size for _, size in entries.values()) - MOST_BYTES
        for old, (_, size) in entries.items():
            if excess > 0:
                self._entries.pop(old, None)
                excess -= size


def _recall(store: _Store, weights: Weights, module: Any, *arguments: Any, **named: Any) -> Any:
    digest: Any
    digest, salt = _call.get()
    key = hashlib.sha256(repr((digest(), salt, type(module()), _described((arguments, named)))).encode()).digest()
    if (kept := store.find(key)) is not None:
        return _mapped(kept, lambda held: held.tensor.to(held.device, copy=True), _Held)
    output = getattr(type(module()), _METHOD)(module(), *arguments, **named)
    if isinstance(output, Mapping) and output.get("pooler_output") is not None:
        output = type(output)(**{name: value for name, value in output.items() if name not in _UNUSED})
    if weights.digest() == digest():
        held: list[_Held] = []

        def hold(tensor: Tensor) -> _Held:
            held.append(_Held(tensor))
            return held[-1]

        kept = _mapped(output, hold, Tensor)
        store.add(key, kept, sum(each.tensor.nbytes for each in held))
    return output


class _Held:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.device = tensor.to("cpu", copy=True), tensor.device


def _mapped(value: Any, change: Any, kind: type) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, kind) for item in value)
    if isinstance(value, dict):
        value = copy.copy(value)
        for name in list(value):
            value[name] = _mapped(value[name], change, kind)
    return value


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return value.shape, value.dtype, hashlib.sha256(raw.data).digest()
    if isinstance(value, dict):
        return sorted((name, _described(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    # Nothing else has a description that is sure to be whole, so it matches nothing.
    return value if isinstance(value, bool | int | float | str | None) else os.urandom(16)


def _is_librarys(module: nn.Module) -> bool:
    foreign = is_remote(module) or users_attributes(module) or not is_library(type(module).__module__)
    return not foreign and is_plain_or_placed(module)
