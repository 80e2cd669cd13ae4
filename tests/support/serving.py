"""Loopback servers for the tests of the OpenAI endpoint."""

import contextlib
import json
from http.client import HTTPConnection
from unittest import mock
from urllib.parse import urlsplit

import pytest

from pagedllm.text.constraints import Forced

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


def dictated(llm, text):
    """The model writes `text` and stops."""
    tokenizer = llm.get_tokenizer()
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    return mock.patch("pagedllm.text.job.Job._constraints", return_value=lambda: Forced(tokens, None))
