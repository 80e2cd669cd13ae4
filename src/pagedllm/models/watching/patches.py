"""The functions that a model's modules call, and those of them that somebody has replaced."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn import functional
from transformers import cache_utils, masking_utils, modeling_rope_utils
from transformers.integrations import sdpa_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pagedllm.models import private_names
from pagedllm.models.watching import torch_patches
from pagedllm.models.watching.user_code import CALLS, from_library

# Stock runs these and the kernels take their place, so a patch of one would be lost.
_REPLACED_FILES = (masking_utils, sdpa_attention)
_REPLACED_NAMES = ("attention_forward", "_mask", "repeat_kv")
_REPLACED_CLASSES = tuple(
    kind
    for name, kind in vars(cache_utils).items()
    if isinstance(kind, type) and name.startswith(("Cache", "Dynamic", "LinearAttention"))
)
_HOMES = ("transformers.models.", "transformers.activations", "transformers.modeling_layers", "transformers_modules.")


def functions_of(model: Any, modules: Iterable[nn.Module]) -> list[object]:
    """A patch changes this list."""
    kinds = _kinds(modules)
    spaces = (*_spaces(kinds), *_REPLACED_CLASSES, functional)
    return [
        *(getattr(kind, name) for kind in kinds for name in CALLS),
        *_attention(model).values(),
        *torch_patches.functions(),
        *(value for space in spaces for value in vars(space).values() if callable(value)),
    ]


def patched(model: Any, modules: Iterable[nn.Module]) -> tuple[list[str], list[str]]:
    """The names of those that are no longer a library's: the ones that a shadow runs, and the ones that it does not."""
    run = [f"torch.nn.functional.{name}" for name in _foreign(functional)] + torch_patches.patched()
    lost = [name for name, function in _attention(model).items() if not from_library(function)]
    # Old remote code needs methods that the caches no longer have, and adding those changes nothing.
    methods = _method_names(cache_utils)
    lost += [f"{kind.__name__}.{name}" for kind in _REPLACED_CLASSES for name in _foreign(kind) if name in methods]
    for space in _spaces(_kinds(modules)):
        for name in _foreign(space):
            replaced = space in _REPLACED_FILES or (isinstance(space, ModuleType) and name.endswith(_REPLACED_NAMES))
            (lost if replaced else run).append(f"{space.__name__}.{name}")
    return run, lost


def is_patched(kind: type) -> bool:
    """Whether one of transformers' classes has a method that is not a library's."""
    return any(any(_foreign(base)) for base in kind.__mro__ if base.__module__.startswith("transformers."))


def _attention(model: Any) -> dict[str, Any]:
    name = private_names.attention_implementation(model.config.get_text_config(decoder=True))
    tables = {"attention": ALL_ATTENTION_FUNCTIONS, "mask": ALL_MASK_ATTENTION_FUNCTIONS}
    found = {f"the {name} {job} function": table[name] for job, table in tables.items() if name in table}
    if name == "sdpa":
        found["torch.nn.functional.scaled_dot_product_attention"] = functional.scaled_dot_product_attention
    return found


def _kinds(modules: Iterable[nn.Module]) -> list[type]:
    return list(dict.fromkeys(map(type, modules)))


def _spaces(kinds: list[type]) -> list[Any]:
    """The modules' classes, and the files that define them."""
    bases = (base for kind in kinds for base in kind.__mro__)
    classes = [base for base in dict.fromkeys(bases) if base.__module__.startswith(_HOMES)]
    files = [sys.modules[name] for name in dict.fromkeys(each.__module__ for each in classes) if name in sys.modules]
    return [*classes, *files, *_REPLACED_FILES, modeling_rope_utils]


def _foreign(space: Any) -> Iterator[str]:
    for name, value in list(vars(space).items()):
        is_function = callable(value) and not isinstance(value, type) and "typing" not in type(value).__module__
        if is_function and not from_library(value) and _is_own(space, name):
            yield name


def _is_own(space: Any, name: str) -> bool:
    if isinstance(space, type):
        return name == "__call__" or not name.startswith("__")
    # What a file imports from other packages was never its own. Many of torch's functions are assigned, not defined.
    return not name.startswith("_") if space is functional else name in _own_names(space)


@functools.cache
def _method_names(file: ModuleType) -> set[str]:
    return {node.name for node in ast.walk(ast.parse(inspect.getsource(file))) if isinstance(node, ast.FunctionDef)}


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
