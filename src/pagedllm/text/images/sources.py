"""The bytes that a data URL, a path or a remote URL stands for. Only what the user has allowed is opened."""

import base64
import os
import re
import threading
import time
from concurrent.futures import Future
from http.client import HTTPException
from pathlib import Path
from urllib import request
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from pagedllm.errors import InvalidRequestError, LimitError
from pagedllm.text.images.settings import ImageSettings

MOST_BYTES = 64 * 2**20
MOST_SECONDS = 30.0
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
# Of anything else, such as a name with two colons, urllib would connect to another host than the one that it parses.
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:@\[\]]*)(:[0-9]*)?")
_SHOWN = 80  # characters of a path in an error


def read(name: str, source: str | os.PathLike[str], settings: ImageSettings) -> bytes:
    scheme = source[:8].partition(":")[0].lower() if isinstance(source, str) and ":" in source[:8] else ""
    text = os.fspath(source)
    try:
        if scheme == "data":
            return _from_data_url(name, text)
        if scheme in ("http", "https"):
            return _from_host(name, text, settings)
        return _from_file(name, request.url2pathname(urlsplit(text).path) if scheme == "file" else text, settings)
    except InvalidRequestError:
        raise
    except (HTTPException, OSError, ValueError) as error:
        raise InvalidRequestError(f"{name} cannot be read: {str(error)[: 3 * _SHOWN]}") from error


def check_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise LimitError(f"{name} is larger than {MOST_BYTES // 2**20} MiB, the limit for an image. Scale it down.")


def _from_data_url(name: str, url: str) -> bytes:
    check_size(name, len(url) // 3)  # an escape has three characters
    header, _, data = url.partition(",")
    content = unquote_to_bytes(data)
    return base64.b64decode(content) if header.lower().endswith(";base64") else content


def _from_file(name: str, path: str, settings: ImageSettings) -> bytes:
    if settings.folder is None:
        raise InvalidRequestError(
            f"{name} is the path {path[:_SHOWN]!r}, but no files may be opened. Give the image itself, its bytes or "
            "a data URL, or name its folder in allowed_local_media_path."
        )
    try:
        file = Path(os.path.realpath(path, strict=True))  # otherwise it follows no link that comes after a loop
    except (OSError, ValueError):
        file = None
    # One error, which does not say whether a file outside the folder exists. A pipe would never end.
    if file is None or not file.is_relative_to(settings.folder) or not file.is_file():
        raise InvalidRequestError(
            f"{name} is the path {path[:_SHOWN]!r}, which leads to no file under allowed_local_media_path."
        )
    check_size(name, file.stat().st_size)
    return file.read_bytes()


def _from_host(name: str, url: str, settings: ImageSettings) -> bytes:
    """On a thread, since a socket's timeout neither covers the name's look-up nor a server that answers slowly."""
    _check_host(name, url, settings)
    result: Future[bytes] = Future()

    def download() -> None:
        try:
            result.set_result(_download(name, url, settings, time.monotonic() + MOST_SECONDS))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, name="pagedllm-download", daemon=True).start()
    try:
        return result.result(MOST_SECONDS)
    except TimeoutError:
        raise InvalidRequestError(f"{name} did not arrive within {MOST_SECONDS:g} seconds.") from None


def _download(name: str, url: str, settings: ImageSettings, deadline: float) -> bytes:
    opener = request.OpenerDirector()  # one that follows no redirect by itself
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
        opener.add_handler(handler)
    for _ in range(_MOST_REDIRECTS + 1):
        asked = request.Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "pagedllm"})
        with opener.open(asked, timeout=MOST_SECONDS) as response:
            if response.status in _REDIRECTS:
                url = urljoin(url, response.headers.get("Location", ""))
                _check_host(f"{name}, after a redirect,", url, settings)
                continue
            if response.status != 200:
                raise InvalidRequestError(f"{name} cannot be read: its server answers with status {response.status}.")
            check_size(name, response.length or 0)
            content = bytearray()
            while piece := response.read1(2**16):
                content += piece
                check_size(name, len(content))
                if time.monotonic() > deadline:
                    raise TimeoutError
            return bytes(content)
    raise InvalidRequestError(f"{name} is redirected more than {_MOST_REDIRECTS} times.")


def _check_host(name: str, url: str, settings: ImageSettings) -> None:
    """The error shows only the host, since the rest of a URL may hold a secret."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not _HOST_AND_PORT.fullmatch(parts.netloc):
        raise InvalidRequestError(f"{name} must be an http or https URL with one host and port, and no user's name.")
    if parts.hostname not in settings.domains:
        raise InvalidRequestError(
            f"{name} is on the host {(parts.hostname or '')[:_SHOWN]!r}, which is not in allowed_media_domains. "
            "Add it there, or give the image itself, its bytes or a data URL."
        )
