"""JSON as it is sent."""

import json
from typing import Any

from fastapi import Response

from pagedllm.server.errors import ApiError

# In ASCII, since some clients split a stream's lines at Unicode's other line breaks too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def encoded(data: Any) -> bytes:
    return _encode(data).encode()


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % encoded(data)


def json_response(data: Any) -> Response:
    return Response(encoded(data), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(encoded(error.body()), error.status, error.headers, "application/json")
