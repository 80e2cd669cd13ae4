from unittest import mock

import pytest

import tiny
from pagedllm.bench import http
from pagedllm.bench.report import Report

replies = pytest.importorskip("pagedllm.server.replies")


def test_the_clients_answers_are_compared_with_llms(monkeypatch):
    monkeypatch.setattr(http, "CLIENTS", 4)
    monkeypatch.setattr(http, "ANSWER", 6)
    model, report = tiny.model(), Report(None)
    http.compare(model, tiny.tokenizer(), 1, report)
    assert (report.get(("http", "lost")), report.get(("http", "equal"))) == (0, 4)

    with mock.patch.object(replies.ChatReply, "_said", return_value={"content": "changed"}):
        http.compare(model, tiny.tokenizer(), 1, report)
    assert (report.get(("http", "equal")), report.get(("http", "verdict"))) == (0, "missed")
