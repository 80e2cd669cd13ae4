"""The engine's options as a command's flags, in vLLM's spelling. `Options` is the only list of them."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import fields
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_type_hints

import typer

from pagedllm.options import Options

_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a typer command a flag for each option. Its keyword `options` gets those that were given, for `LLM`."""
    hints, defaults = get_type_hints(Options), Options()
    kinds = {option.name: _kind(hints[option.name]) for option in fields(Options)}

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        flags = {name: given.pop(name) for name in kinds}
        options = {name: _value(name, kinds[name], flag) for name, flag in flags.items() if flag is not None}
        command(**given, options=options)

    signature = inspect.signature(command)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "options"]
    parameters += [_parameter(name, kind, getattr(defaults, name)) for name, kind in kinds.items()]
    vars(wrapped)["__signature__"] = signature.replace(parameters=parameters)
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapped


def _kind(hint: Any) -> Any:
    kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    return next(kind for kind in kinds if kind is not NoneType)


def _whole_number(text: str) -> int:
    scaled = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    return int(Decimal(scaled[1]) * _UNITS[scaled[2]]) if scaled else int(text)


def _reader(kind: Any) -> tuple[Callable[[Any], Any], str, str]:
    """What reads a flag's value, its name in the help, and its name in an error."""
    plain: dict[Any, tuple[Callable[[Any], Any], str, str]] = {
        bool: (bool, "", ""),
        int: (_whole_number, "<int>", "a whole number, such as 8000, 8k or 8K"),
        float: (float, "<float>", "a number"),
        str: (str, "<str>", "text"),
    }
    return plain.get(kind, (json.loads, "<json>", "JSON"))


def _spelling(name: str) -> str:
    return name.replace("_", "-")


def _parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    """Its default is `None`, and its value is read later, so that a given `null` is told from no flag at all."""
    flag = _spelling(name)
    note = "The engine chooses by default." if default is None else f"The engine's default is {json.dumps(default)}."
    annotation: Any
    if kind is bool:
        annotation = Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=note)]
    else:
        option = typer.Option(f"--{flag}", *_SHORT.get(name, ()), metavar=_reader(kind)[1], help=note)
        annotation = Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value(name: str, kind: Any, given: str | bool) -> Any:
    read, _, expected = _reader(kind)
    try:
        return read(given)
    except ValueError:
        raise typer.BadParameter(f"{given!r} is not {expected}.", param_hint=f"--{_spelling(name)}") from None
