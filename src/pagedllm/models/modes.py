"""torch's modes, on a caller's thread. Ctrl-C inside one of torch's own `with` blocks can leave its mode on."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pagedllm.interrupts import Result, then_surely
from pagedllm.models.watching.user_code import is_library

Arguments = ParamSpec("Arguments")


def without_gradients(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        before = torch.is_grad_enabled()

        def work() -> Result:
            torch.set_grad_enabled(False)
            return function(*args, **kwargs)

        return then_surely(work, lambda: torch.set_grad_enabled(before))

    return run


def in_inference_mode(work: Callable[[], Result]) -> Result:
    guard: Any = torch._C._InferenceMode(True)  # unlike the public one, it can be left twice, or without being entered

    def guarded() -> Result:
        guard.__enter__()
        return work()

    return then_surely(guarded, lambda: guard.__exit__(None, None, None))


def users_modes() -> list[str]:
    """The user's modes that see each of this thread's torch calls, and would see none of the engine's."""
    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return [type(mode).__name__ for mode in modes if not is_library(type(mode).__module__)]
