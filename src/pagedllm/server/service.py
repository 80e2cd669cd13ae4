"""Answering one request with `LLM`: whole, or as a stream of events."""

import asyncio
import os
import re
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from pagedllm.checks import require
from pagedllm.errors import InvalidRequestError
from pagedllm.insides import adapter_key, is_open, loaded_model
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.outputs import RequestOutput
from pagedllm.server import fields, replies
from pagedllm.server.errors import ApiError, closed_error, private_phrases
from pagedllm.server.merging import merged
from pagedllm.server.order import Order, stream_settings
from pagedllm.server.wire import encoded, event

Reader = Callable[[fields.Fields, Any, bool], Order]


class Asked(NamedTuple):
    model: str
    order: Order
    streams: bool
    with_usage: bool


class Service:
    def __init__(self, llm: LLM, name: str | None, adapters: Mapping[str, str | os.PathLike[str]]) -> None:
        require(isinstance(llm, LLM), "llm", "an LLM, such as LLM(model, tokenizer)", type(llm))
        require(llm.get_tokenizer() is not None, "The tokenizer of an LLM that is served", "given", None)
        source = str(getattr(loaded_model(llm), "name_or_path", ""))
        self._llm, self.name = llm, _public_name(source) if name is None else name
        require(isinstance(adapters, Mapping), "adapters", 'a dict, like {"sql": "adapters/sql"}', adapters)
        for each in (self.name, *adapters):
            require(isinstance(each, str) and each != "", "A served name", "a string that is not empty", each)
        require(self.name not in adapters, "An adapter's name", "another than the model's", self.name)
        loras = {each: LoRARequest(each, number, path) for number, (each, path) in enumerate(adapters.items(), 1)}
        for lora in loras.values():
            adapter_key(llm, lora)  # so that the operator hears of a bad one, and not a client
        self.loras: dict[str, LoRARequest | None] = {self.name: None, **loras}
        self.private = private_phrases(source, loras.values())

    @property
    def is_open(self) -> bool:
        return is_open(self._llm)

    def check_open(self) -> None:
        if not self.is_open:
            raise closed_error()

    def check_name(self, name: str) -> str:
        if name not in self.loras:
            message = f"There is no model {fields.shown(name)} here. There is {', '.join(map(repr, self.loras))}."
            raise ApiError(404, message, "model", "model_not_found")
        return name

    def read(self, reader: Reader, content: bytes) -> Asked:
        """It may take a while, so it is not for the event loop."""
        self.check_open()
        try:
            with fields.parse(content) as body:
                name = self.check_name(body.take("model", str, default=self.name))
                streams, with_usage = stream_settings(body)
                return Asked(name, reader(body, self._llm.get_tokenizer(), streams), streams, with_usage)
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.") from None

    async def whole(self, asked: Asked) -> bytes:
        order, reply, lora = asked.order, asked.order.reply, self.loras[asked.model]
        head = _head(asked, reply.whole_kind)
        results = await self._llm.agenerate(order.prompts, order.seeded(), lora_request=lora, use_tqdm=False)

        def write() -> bytes:
            answers = [(result, answer) for result in results for answer in result.outputs]
            # One at a time, since Python's JSON writer holds up every thread while it runs.
            choices = b",".join(encoded(reply.whole(index, *each)) for index, each in enumerate(answers))
            usage = replies.usage(results, sum(reply.tokens(answer) for _, answer in answers))
            return b'%b,"choices":[%b]}' % (encoded(head | {"usage": usage})[:-1], choices)

        return await asyncio.to_thread(write)

    async def events(self, asked: Asked) -> AsyncGenerator[bytes]:
        """The first comes only once `LLM` has accepted every prompt."""
        order, reply, lora = asked.order, asked.order.reply, self.loras[asked.model]
        head = _head(asked, reply.chunk_kind) | ({"usage": None} if asked.with_usage else {})
        streams = [
            _numbered(place, self._llm.astream(prompt, params, lora_request=lora))
            for place, (prompt, params) in enumerate(zip(order.prompts, order.seeded(), strict=True))
        ]
        latest: dict[int, RequestOutput] = {}
        generated = 0
        async with aclosing(merged(streams)) as deltas:
            async for place, result in deltas:
                (answer,) = result.outputs
                latest[place] = result
                generated += reply.tokens(answer)
                choices = reply.chunks(place * order.params.n + answer.index, result, answer)
                yield b"".join(event(head | {"choices": [choice]}) for choice in choices)
        if asked.with_usage:
            yield event(head | {"choices": [], "usage": replies.usage(latest.values(), generated)})


async def _numbered(place: int, stream: AsyncGenerator[RequestOutput]) -> AsyncGenerator[RequestOutput]:
    """To `LLM`, the prompt of every stream is prompt 0."""
    try:
        async with aclosing(stream):
            async for result in stream:
                yield result
    except InvalidRequestError as error:
        error.args = (re.sub(r"\bprompt 0\b", f"prompt {place}", str(error), count=1),)
        raise


def _public_name(source: str) -> str:
    """A hub id, or the last part of a folder's path."""
    is_folder = os.path.isdir(source) or os.path.isabs(source)
    return (os.path.basename(os.path.abspath(source)) if is_folder else source) or "model"


def _head(asked: Asked, kind: str) -> dict[str, Any]:
    name = f"{asked.order.reply.prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": asked.model}
