"""Noticing the forward passes that a script makes for their logits alone, which the engine cannot speed up.

A hook or a patched `forward` would change the model. So this watches for the output that such a pass builds.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from transformers.utils import ModelOutput

from pagedllm.backend.run.tally import modules_from


def watch(notify: Callable[[], None]) -> Callable[[], None]:
    """Returns what ends the watch."""
    stock = ModelOutput.__post_init__

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        stock(self)
        if not torch.compiler.is_compiling() and _is_scored(self, sys._getframe(1)):
            notify()

    def end() -> None:
        if ModelOutput.__post_init__ is post_init:  # or somebody's later patch would be lost
            ModelOutput.__post_init__ = stock

    ModelOutput.__post_init__ = post_init
    return end


def _is_scored(output: Any, frame: FrameType) -> bool:
    kind = type(output).__name__  # the plain CausalLMOutput is that of speech recognisers
    logits = output.get("logits") if "CausalLMOutput" in kind and kind != "CausalLMOutput" else None
    if not isinstance(logits, torch.Tensor) or logits.requires_grad:
        return False
    while frame.f_code.co_name.startswith("__") and frame.f_back is not None:  # past the output's constructors
        frame = frame.f_back
    # A library that moves or casts an output builds it again. And stock's generate too runs inside our wrapper.
    return frame.f_code.co_name == "forward" and not any(name.startswith("pagedllm.") for name in modules_from(frame))
