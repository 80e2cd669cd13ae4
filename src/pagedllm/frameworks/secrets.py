"""Keeping `cache_salt` and the hub token out of what the frameworks print, serialise and trace."""

from collections.abc import Mapping
from typing import Any

from pagedllm.errors import InvalidRequestError

_NESTED = ("pipeline_kwargs", "llm_kwargs")


def hide_salt(settings: Mapping[str, Any]) -> dict[str, Any]:
    hidden = _hide(settings, "cache_salt")
    return hidden | {name: hide_salt(hidden[name]) for name in _NESTED if isinstance(hidden.get(name), Mapping)}


def reveal_salt(salt: Any) -> Any:
    revealed = _reveal(salt)
    if revealed == "*" * 10:  # which every tenant would share
        raise InvalidRequestError("cache_salt is only the mask that a serialised form has in its place. Give it again.")
    return revealed


def hide_token(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` are for `from_pretrained`."""
    return _hide(arguments, "token")


def reveal_token(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _reveal(value) if name == "token" else value for name, value in arguments.items()}


def _hide(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    from pydantic import SecretStr  # it comes with either framework

    return {**values, name: SecretStr(values[name])} if isinstance(values.get(name), str) else dict(values)


def _reveal(value: Any) -> Any:
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value
