"""Loopback servers for the tests of the OpenAI endpoint."""

import contextlib
import json
from http.client import HTTPConnection
from unittest import mock
from urllib.parse import urlsplit

import pytest

from pagedllm.text.job import Job

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from pagedllm import server  # noqa: E402

HI = [{"role": "user", "content": "Hi there"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


class Served:
    def __init__(self, url, llm, key=None):
        self.url, self.llm, self.address = url, llm, urlsplit(url).netloc
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=_HTTP)

    def chat(self, messages=HI, **fields):
        fields = {"model": "model", "temperature": 0, "max_tokens": 12, **fields}
        return self.client.chat.completions.create(messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(prompt=prompt, **{"model": "model", "temperature": 0, **fields})

    def begin(self, path, body=None, headers=None, method=None):
        connection = HTTPConnection(self.address, timeout=30)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers or {})
        return contextlib.closing(connection)

    def ask(self, *arguments, **more):
        """The status and the body."""
        with self.begin(*arguments, **more) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


_HTTP = openai.DefaultHttpxClient(trust_env=False)  # one for all, since each takes a while to make


@contextlib.contextmanager
def served(llm, **settings):
    with server.background(server.app(llm, **{"served_model_name": "model", **settings})) as url:
        yield Served(url, llm, settings.get("api_key"))


class _Wish:
    """These tokens, for as long as the request's own grammar allows them."""

    def __init__(self, tokens, grammar):
        self._tokens, self._grammar = list(tokens), grammar

    def allowed(self):
        own = self._grammar and self._grammar.allowed()
        if not self._tokens or (own and not int.from_bytes(own, "little") >> self._tokens[0] & 1):
            self._tokens = []
            return own
        return (1 << self._tokens[0]).to_bytes(self._tokens[0] // 8 + 1, "little")

    def advance(self, token):
        del self._tokens[:1]
        return bool(self._grammar and self._grammar.advance(token))


def dictated(llm, text):
    """The model writes `text` and stops, if no grammar keeps it from that."""
    tokenizer, constraints = llm.get_tokenizer(), Job._constraints
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    def wishes(*arguments):
        start = constraints(*arguments)
        return lambda: _Wish(tokens, start and start())

    return mock.patch.object(Job, "_constraints", wishes)
