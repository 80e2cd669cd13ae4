"""Checks of the settings that users pass."""

import math
import numbers
from typing import Any

from pagedllm.errors import InvalidRequestError

_MOST_SHOWN = 200  # characters of a wrong value


def require(holds: bool, name: str, expected: str, value: Any) -> None:
    if not holds:
        raise InvalidRequestError(f"{name} must be {expected}, but is {shown(value)}.")


def shown(value: Any) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python prints no integer of more than 4,300 digits
        return "too large to print"
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}.."


def require_flag(name: str, value: Any) -> None:
    require(isinstance(value, bool), name, "True or False", value)


def require_salt(salt: Any) -> None:
    # An empty one is more likely a tenant's missing name than a wish to share with everyone.
    if salt is not None and not (isinstance(salt, str) and salt):
        raise InvalidRequestError("cache_salt must be a string that is not empty.")


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Whether it is finite as a float."""
    try:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def require_integer(name: str, value: Any, least: int, optional: bool = False) -> None:
    if not (optional and value is None):
        require(is_integer(value) and value >= least, name, f"an integer of at least {least}", value)
