"""The functions of torch and the methods of its tensors, and those of them that somebody has replaced."""

from collections.abc import Iterable
from typing import Any

import torch

from pagedllm.models.watching.user_code import from_library, is_library

# Only what computes on tensors. A patch of `torch.load` or `Tensor.__repr__`, or a new method, changes no answer.
_FUNCTIONS = {name for name in dir(torch._C._VariableFunctions) if not name.startswith("_")}
_FUNCTIONS |= set(torch.functional.__all__)
_METHODS = _FUNCTIONS | vars(torch._C.TensorBase).keys()
_METHODS |= {"__pow__", "__rpow__", "__ipow__", "__rtruediv__", "__itruediv__", "__rfloordiv__", "__rmod__", "__rsub__"}
_METHODS |= {"__rmatmul__", "__neg__", "__pos__", "__abs__", "__iter__"}
# Tools that look for waits on the device wrap these, which only carry values to or from the host.
_METHODS -= {"cpu", "numpy", "tolist", "pin_memory", "record_stream"}


def _space(home: str, space: Any, names: Iterable[str]) -> tuple[str, Any, list[str]]:
    public = (name for name in names if not name.startswith("_") or name.endswith("__"))
    found = {name: getattr(space, name, None) for name in sorted(public) if name not in ("__new__", "__hash__")}
    return home, space, [name for name, value in found.items() if callable(value) and not isinstance(value, type)]


_SPACES = [
    _space("torch", torch, _FUNCTIONS & vars(torch).keys()),
    _space("torch.Tensor", torch.Tensor, _METHODS),
    _space("torch.nn.Parameter", torch.nn.Parameter, _METHODS),
    _space("torch.special", torch.special, torch.special.__all__),
    _space("torch.linalg", torch.linalg, vars(torch.linalg)),
    _space("torch._C._nn", torch._C._nn, vars(torch._C._nn)),  # most of torch.nn.functional ends here
]


def functions() -> list[object]:
    """A patch changes this list. A method that a class only inherits is `None`."""
    found: list[object] = []
    for _, space, names in _SPACES:
        found += map(vars(space).get, names)
    return found


def patched() -> list[str]:
    return [
        f"{home}.{name}"
        for home, space, names in _SPACES
        for name in names
        if (value := vars(space).get(name)) is not None and not _is_torchs(value)
    ]


def _is_torchs(value: Any) -> bool:
    """`from_library`, which does not know methods that are written in C, nor torch's wrappers of them."""
    if from_library(value) or getattr(value, "__objclass__", None) is torch._C.TensorBase:
        return True
    home = getattr(value, "__globals__", {}).get("__name__", "")
    return is_library(home) and _is_torchs(value.__wrapped__)
