"""The soak's callers that come over HTTP: some wait for their answer, and some hang up."""

import contextlib
import json
import logging
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

from pagedllm import EngineError, server

_UNWANTED_TOKENS = 150


class ServerFailedError(EngineError):
    """A client is not told why, so the soak reads the server's log."""


class Clients:
    """A mixin of `Calls`."""

    @contextlib.contextmanager
    def _serving(self, on_failure):
        def taken(record):  # a record that was kept would keep its request alive
            if record.exc_info:
                on_failure(record.exc_info[1])
            return not record.exc_info

        logger = logging.getLogger("pagedllm")
        logger.addFilter(taken)
        try:
            with server.background(server.app(self._llm)) as url:
                self._address = urlsplit(url).netloc
                yield
        finally:
            logger.removeFilter(taken)

    def http_chat(self, question, length):
        with self._asking(question, length) as connection:
            reply = _checked(json.load(connection.getresponse()))
        self._same_text(question, length, reply["choices"][0]["message"]["content"])

    def http_stream(self, question, length):
        with self._asking(question, length, stream=True) as connection:
            choices = [event["choices"][0] for event in _events(connection.getresponse())]
        assert choices[-1]["finish_reason"] == "length"
        self._same_text(question, length, "".join(choice["delta"].get("content", "") for choice in choices))

    def http_hang_up(self, question, length):
        with self._asking(question, _UNWANTED_TOKENS, stream=length % 2 == 0):
            time.sleep((length - 1) / 100)

    def http_hang_up_in_stream(self, question, length):
        with self._asking(question, _UNWANTED_TOKENS, stream=True) as connection, connection.getresponse() as response:
            next(_events(response))

    @contextlib.contextmanager
    def _asking(self, question, length, **more):
        body = {"messages": question.chat, "temperature": 0, "max_tokens": length, "ignore_eos": True, **more}
        with contextlib.closing(HTTPConnection(self._address)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            yield connection


def _events(response):
    return (_checked(json.loads(line.removeprefix(b"data: "))) for line in response if b"{" in line)


def _checked(reply):
    if "error" in reply:
        assert reply["error"]["type"] == "server_error", reply
        raise ServerFailedError
    return reply
