"""Keeping `cache_salt` out of what the frameworks print, serialise and trace, as a Pydantic `SecretStr`."""

from collections.abc import Mapping
from typing import Any

from pagedllm.errors import InvalidRequestError

_NESTED = ("pipeline_kwargs", "llm_kwargs")


def hide_salt(settings: Mapping[str, Any]) -> dict[str, Any]:
    from pydantic import SecretStr  # it comes with either framework

    hidden = dict(settings)
    if isinstance(salt := hidden.get("cache_salt"), str):
        hidden["cache_salt"] = SecretStr(salt)
    return hidden | {name: hide_salt(hidden[name]) for name in _NESTED if isinstance(hidden.get(name), Mapping)}


def reveal_salt(salt: Any) -> Any:
    revealed = salt.get_secret_value() if hasattr(salt, "get_secret_value") else salt
    if revealed == "*" * 10:  # which every tenant would share
        raise InvalidRequestError("cache_salt is only the mask that a serialised form has in its place. Give it again.")
    return revealed
