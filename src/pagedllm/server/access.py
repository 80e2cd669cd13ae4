"""Who is answered: whoever has the key, or without one, only the programs on this machine."""

import hashlib
import hmac
import ipaddress
import os
import re

from fastapi import Request

from pagedllm.errors import InvalidRequestError
from pagedllm.server.errors import ApiError

KEY_VARIABLE = "PAGEDLLM_API_KEY"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]+)?")
_FROM_A_PROXY = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def find_key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    # An empty one is more likely a variable that was never set than a wish to have none.
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        raise InvalidRequestError("The API key must be one or more ASCII characters, with no space among them.")
    return key


class Access:
    def __init__(self, key: str | None) -> None:
        self._digest = None if key is None else _digest(key)

    def check(self, request: Request, needs_key: bool = True) -> None:
        if self._digest is None:
            _check_connection(request)
            _check_site(request)
        elif needs_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(_digest(key.strip()), self._digest) and scheme.lower() == "bearer"):
                raise ApiError(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests have one length, so the time of a comparison does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()


def _check_connection(request: Request) -> None:
    """On each request, since an app cannot know where its user has made it listen."""
    server, client = request.scope.get("server"), request.scope.get("client")
    is_unix_socket = server and server[1] is None and not client
    is_local = is_unix_socket or all(end and is_loopback(end[0]) for end in (server, client))
    if not is_local or any(name in request.headers for name in _FROM_A_PROXY):
        raise ApiError(403, "This server has no API key, so it answers only on loopback, and through no proxy.")


def _check_site(request: Request) -> None:
    """A web page can reach loopback, by its address or by a name that the page's own site resolves to it."""
    headers = request.headers
    host = ",".join(headers.getlist("host")).lower()
    if not ((parts := _HOST.fullmatch(host)) and is_loopback(parts[1] or parts[2])):
        raise ApiError(403, "This server has no API key, so the Host header must be localhost or a loopback address.")
    is_foreign = any(origin.lower() != f"{request.scope['scheme']}://{host}" for origin in headers.getlist("origin"))
    # A browser sends no Origin for an image or a script.
    if is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise ApiError(403, "This server has no API key, so it answers no web page of another Origin.")
