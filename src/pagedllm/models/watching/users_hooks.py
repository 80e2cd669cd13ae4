"""Handing a user's hook the user's own module, by which it may look things up, though the twin is what runs."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from pagedllm.models.watching.user_code import from_library, users_calls

Values = dict[tuple[str, str], Any]  # a module's tensors and plain values, by their table and name
_FIRST = -1  # a key that torch gives no hook


def hand_over(module: nn.Module, attributes: Mapping[str, Any], state: dict[str, Any]) -> None:
    """`state` is that of the twin, which was made from `attributes`."""
    tables = ("_forward_pre_hooks", "_forward_hooks")
    # Of copies, since PEFT may be adding its hooks for another thread's call.
    given = [(name, key, hook) for name in tables for key, hook in list(attributes[name].items())]
    found = [(name, key, hook) for name, key, hook in given if not from_library(hook)]
    if not found:
        return
    pair = _Pair(module)
    for name, key, hook in found:
        state[name][key] = functools.partial(pair.run, hook)
    # The user's own forward may leave something on the twin for a hook to read.
    if "forward" in attributes or users_calls(type(module)):
        state["_forward_pre_hooks"][_FIRST] = pair.watch_twin
        state["_forward_pre_hooks"].move_to_end(_FIRST, last=False)


class _Pair:
    """Around a hook, a module and its twin are each given what the user's code has set on the other."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._seen: Values | None = None

    def watch_twin(self, twin: nn.Module, _: object) -> None:
        """From its first call on. What is set before that is ours, and must not reach the user's module."""
        if self._seen is None:
            self._seen = _values(twin)

    def run(self, hook: Callable[..., Any], twin: nn.Module, *arguments: Any) -> Any:
        if (module := self._module()) is None:
            return hook(twin, *arguments)
        if self._seen is not None:
            _pass_on(self._seen, twin, module)
        before = _values(module)
        result = hook(module, *arguments)
        _pass_on(before, module, twin)
        if self._seen is not None:
            self._seen = _values(twin)
        return result


def _values(module: nn.Module) -> Values:
    tables = {"": vars(module), "_parameters": module._parameters, "_buffers": module._buffers}
    return {
        (table, name): value
        for table, values in tables.items()
        for name, value in list(values.items())
        if value is None or isinstance(value, Tensor | int | float | str)
    }


def _pass_on(before: Values, source: nn.Module, target: nn.Module) -> None:
    for (table, name), value in _values(source).items():
        if (table, name) not in before or before[table, name] is not value:
            (vars(target)[table] if table else vars(target))[name] = value
