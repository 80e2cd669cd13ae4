"""Streaming clients of the OpenAI endpoint, beside `LLM.chat` on the same conversations.

The clients share the server's process and cores, so they only collect bytes, and parse them once the clock has stopped.
"""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch

from pagedllm.backend.control import disable
from pagedllm.bench import targets
from pagedllm.bench.report import Report
from pagedllm.bench.texts import QUESTIONS
from pagedllm.bench.timing import Timed, best_in_turns, timed
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

CLIENTS, ANSWER = 64, 64
_KEY = "benchmark"

Chats = list[list[dict[str, str]]]
Answer = tuple[str, int]  # its text, and how many tokens it has


def compare(model: Any, tokenizer: Any, repeats: int, report: Report) -> None:
    from pagedllm import server  # an extra

    chats = [
        [{"role": "user", "content": f"Question {number}: {QUESTIONS[number % len(QUESTIONS)]}"}]
        for number in range(CLIENTS)
    ]

    def direct(llm: LLM) -> Timed[list[Answer]]:
        seconds, results = timed(lambda: llm.chat(chats, SamplingParams(**_settings(ANSWER)), use_tqdm=False))
        return Timed(seconds, [(each.outputs[0].content, len(each.outputs[0].token_ids)) for each in results])

    def served(llm: LLM) -> Timed[list[Answer]]:
        with server.background(server.app(llm, api_key=_KEY)) as url:
            asyncio.run(_clients(url, [[{"role": "user", "content": "Hi"}]], 2))
            seconds, responses = timed(lambda: asyncio.run(_clients(url, chats, ANSWER)))
        return Timed(seconds, list(map(_answer, responses)))

    ours, alone = best_in_turns([partial(_afresh, model, tokenizer, way) for way in (served, direct)], repeats)
    lost = sum(tokens != ANSWER for _, tokens in ours.result)
    equal = sum(mine == theirs for mine, theirs in zip(ours.result, alone.result, strict=True))
    share = alone.seconds / ours.seconds
    # In a narrower dtype, an answer depends on what shares its steps.
    is_right = not lost and (equal == CLIENTS or model.dtype != torch.float32)
    verdict = targets.HTTP.verdict(share) if is_right else "missed"
    times = {"http": ours.seconds, "direct": alone.seconds, "share": share}
    report.put(("http",), {"clients": CLIENTS, **times, "lost": lost, "equal": equal, "verdict": verdict})
    for label, run in ((f"{CLIENTS} streaming clients", ours), ("LLM.chat", alone)):
        report.say(f"  {label:<34}{run.seconds:8.2f} s{CLIENTS * ANSWER / run.seconds:10,.1f} tokens/s")
    report.say(f"  {share:.0%} of LLM.chat's throughput; {lost} answers lost, {equal} of {CLIENTS} equal")
    report.say(f"  {'target':<34}{targets.HTTP.ratio:.0%}, with none lost or changed: {verdict}")


def _settings(length: int) -> dict[str, Any]:
    return {"temperature": 0, "max_tokens": length, "min_tokens": length}


def _afresh(model: Any, tokenizer: Any, way: Callable[[LLM], Timed[list[Answer]]]) -> Timed[list[Answer]]:
    """On an engine that has run, but has none of the prompts in its cache."""
    disable(model)
    with LLM(model, tokenizer) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(**_settings(2)))
        return way(llm)


async def _clients(url: str, chats: Chats, length: int) -> list[bytes]:
    address = urlsplit(url)

    async def ask(messages: list[dict[str, str]]) -> bytes:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"messages": messages, **streaming, **_settings(length)})
        headers = f"Host: {address.netloc}\r\nAuthorization: Bearer {_KEY}\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}".encode())
            return await reader.read()
        finally:
            writer.close()

    return await asyncio.gather(*map(ask, chats))


def _answer(response: bytes) -> Answer:
    """The server writes each event within one of HTTP's chunks. A stream that did not end has no tokens."""
    events = [json.loads(line[6:]) for line in response.split(b"\n") if line.startswith(b"data: {")]
    text = "".join(choice["delta"].get("content", "") for each in events for choice in each.get("choices", ()))
    return text, events[-1]["usage"]["completion_tokens"] if b"\ndata: [DONE]" in response else 0
