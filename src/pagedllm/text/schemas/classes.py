"""The JSON schema of a Python class."""

import dataclasses
import inspect
from typing import Any

from pagedllm.errors import InvalidRequestError, UnsupportedError


def is_record(given: Any) -> bool:
    """Whether it is a TypedDict or a dataclass."""
    return isinstance(given, type) and (hasattr(given, "__required_keys__") or dataclasses.is_dataclass(given))


def class_schema(cls: Any) -> dict[str, Any]:
    """For a Pydantic class, a TypedDict or a dataclass: a schema that says all that validation will demand."""
    try:
        from pydantic import TypeAdapter

        from pagedllm.text.schemas.generator import Generator
        from pagedllm.text.schemas.typed_dicts import readable
    except ModuleNotFoundError as error:
        raise UnsupportedError("A class as a schema needs Pydantic 2: pip install pydantic") from error
    name = getattr(cls, "__name__", cls)
    try:
        if not hasattr(cls, "model_json_schema"):
            return TypeAdapter(readable(cls)).json_schema(schema_generator=Generator)
        if inspect.signature(cls.model_json_schema).parameters.keys() & {"schema_generator", "kwargs"}:
            return dict(cls.model_json_schema(schema_generator=Generator))
        return dict(cls.model_json_schema())  # the class has a schema of its own
    except RecursionError as error:
        raise InvalidRequestError(f"The schema of {name} is nested too deeply for Pydantic.") from error
    except (NameError, RuntimeError, TypeError) as error:  # Pydantic's, as for a field that JSON cannot hold
        raise InvalidRequestError(f"The schema of {name} cannot be read: {error}") from error
