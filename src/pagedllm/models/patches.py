"""The functions that a model's modules call, and those of them that somebody has replaced."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import nn
from transformers import masking_utils, modeling_rope_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pagedllm.models import private_names
from pagedllm.models.user_code import from_library

# Stock runs these and the kernels take their place, so a patch of one would be lost.
_REPLACED_FILES = (masking_utils, sdpa_attention)
_REPLACED_NAMES = ("attention_forward", "_mask", "repeat_kv")
_HOMES = ("transformers.models.", "transformers.activations", "transformers.modeling_layers", "transformers_modules.")


def functions_of(model: Any, modules: Iterable[nn.Module]) -> list[object]:
    """A patch changes this list."""
    spaces = _spaces(modules)
    return [
        *_attention(model).values(),
        *(value for space in spaces for value in vars(space).values() if callable(value)),
    ]


def patched(model: Any, modules: Iterable[nn.Module]) -> tuple[list[str], list[str]]:
    """The names of those that are no longer a library's: the ones that a shadow runs, and the ones that it does not."""
    run: list[str] = []
    lost = [name for name, function in _attention(model).items() if not from_library(function)]
    for space in _spaces(modules):
        for name in _foreign(space):
            replaced = space in _REPLACED_FILES or (isinstance(space, ModuleType) and name.endswith(_REPLACED_NAMES))
            (lost if replaced else run).append(f"{space.__name__}.{name}")
    return run, lost


def _attention(model: Any) -> dict[str, Any]:
    name = private_names.attention_implementation(model.config.get_text_config(decoder=True))
    return {f"the {name} attention function": ALL_ATTENTION_FUNCTIONS[name]} if name in ALL_ATTENTION_FUNCTIONS else {}


def _spaces(modules: Iterable[nn.Module]) -> list[Any]:
    """The modules' classes, and the files that define them."""
    bases = (base for kind in dict.fromkeys(map(type, modules)) for base in kind.__mro__)
    classes = [base for base in dict.fromkeys(bases) if base.__module__.startswith(_HOMES)]
    files = [sys.modules[name] for name in dict.fromkeys(each.__module__ for each in classes) if name in sys.modules]
    return [*classes, *files, *_REPLACED_FILES, modeling_rope_utils]


def _foreign(space: Any) -> Iterator[str]:
    for name, value in list(vars(space).items()):
        is_function = callable(value) and not isinstance(value, type) and "typing" not in type(value).__module__
        foreign = is_function and not from_library(value)
        # What a file imports from other packages was never transformers' own.
        if foreign and (not name.startswith("__") if isinstance(space, type) else name in _own_names(space)):
            yield name


@functools.cache
def _own_names(file: ModuleType) -> set[str]:
    """The functions that it defines, or imports from transformers."""
    names = set()
    for node in ast.parse(inspect.getsource(file)).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and (node.level or str(node.module).startswith("transformers")):
            names |= {alias.asname or alias.name for alias in node.names}
    return names
