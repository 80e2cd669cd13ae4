"""TypedDicts as Pydantic can read them.

It refuses those of `typing` before Python 3.12, and overlooks LangChain's `Annotated[type, default, description]`.
"""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typing_extensions
from pydantic import Field


def readable(hint: Any, copies: dict[Any, Any] | None = None) -> Any:
    """`hint` with a copy in place of each TypedDict."""
    copies = {} if copies is None else copies
    if typing_extensions.is_typeddict(hint):
        return copies.get(hint) or _copy(hint, copies)
    origin: Any = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        inner, *notes = arguments
        if isinstance(notes[-1], str):
            notes = [Field(description=notes[-1]), *notes[:-1]]
        return Annotated[readable(inner, copies), *notes]
    if origin in (None, Literal) or (changed := tuple(readable(each, copies) for each in arguments)) == arguments:
        return hint
    return (Union if origin is UnionType else origin)[changed[0] if len(changed) == 1 else changed]


def _copy(original: Any, copies: dict[Any, Any]) -> Any:
    hints = typing_extensions.get_type_hints(original, localns={original.__name__: original}, include_extras=True)
    create: Any = typing_extensions.TypedDict
    # Its fields come last, since they may refer to it.
    copy = copies[original] = create(original.__name__, hints, total=original.__total__)
    for name in "__doc__", "__module__", "__required_keys__", "__optional_keys__", "__pydantic_config__":
        if hasattr(original, name):
            setattr(copy, name, getattr(original, name))
    copy.__annotations__ = {key: readable(hint, copies) for key, hint in hints.items()}
    return copy
