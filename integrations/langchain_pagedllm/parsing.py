"""From an answer that follows a schema to its object, whole or as it grows."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.utils.json import parse_partial_json

from langchain_pagedllm.structured import is_pydantic

_NOTHING = object()


class Parser(RunnableLambda[AIMessage, Any]):
    """LangChain's JSON parsers complete an answer that was cut short, and its `include_raw` splits a batch."""

    def __init__(self, schema: Any, from_call: bool, include_raw: bool) -> None:
        self._schema, self._from_call, self._include_raw = schema, from_call, include_raw

        def parse(message: AIMessage) -> Any:
            return self._result(message)

        async def aparse(message: AIMessage) -> Any:
            return parse(message)

        super().__init__(parse, aparse, name="parse_structured_output")

    def transform(self, input: Iterator[Any], config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        def objects(chunks: Iterator[Any]) -> Iterator[Any]:
            growing = _Growing(self)
            for chunk in chunks:
                yield from growing.add(chunk)
            yield from growing.finish()

        yield from self._transform_stream_with_config(input, objects, config)

    async def atransform(
        self, input: AsyncIterator[Any], config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def objects(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
            growing = _Growing(self)
            async for chunk in chunks:
                for each in growing.add(chunk):
                    yield each
            for each in growing.finish():
                yield each

        async for each in self._atransform_stream_with_config(input, objects, config):
            yield each

    def _result(self, message: AIMessage) -> Any:
        if not self._include_raw:
            return self._whole(message)
        try:
            return {"raw": message, "parsed": self._whole(message), "parsing_error": None}
        except OutputParserException as error:
            return {"raw": message, "parsed": None, "parsing_error": error}

    def _whole(self, message: AIMessage) -> Any:
        is_call = self._from_call and message.tool_calls
        text = json.dumps(message.tool_calls[0]["args"]) if is_call else str(message.text)
        try:
            return self._load(text)
        except ValueError as error:
            if message.response_metadata.get("finish_reason") == "length":
                problem = "The answer reached max_tokens before its JSON was complete. Raise max_tokens."
            else:
                problem = f"The answer does not fit the schema: {error}"
            raise OutputParserException(problem, llm_output=text) from error

    def _partial(self, text: str) -> Any:
        """Only of objects: a later step would join the versions of a list or a string."""
        if self._include_raw or self._from_call or not text.lstrip().startswith("{"):
            return _NOTHING
        try:
            found = parse_partial_json(text)
            return self._load(json.dumps(found)) if found else _NOTHING
        except Exception:  # a class's own validators may raise anything at half a value
            return _NOTHING

    def _load(self, text: str) -> Any:
        schema = self._schema
        if not is_pydantic(schema):
            return json.loads(text)
        return schema.model_validate_json(text) if hasattr(schema, "model_validate_json") else schema.parse_raw(text)


class _Growing:
    """One stream's message so far. Each method returns the object that is new, if there is one."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._message: Any = None
        self._last = _NOTHING

    def add(self, chunk: Any) -> list[Any]:
        self._message = chunk if self._message is None else self._message + chunk
        return self._if_new(self._parser._partial(str(self._message.text)))

    def finish(self) -> list[Any]:
        return self._if_new(self._parser._result(self._message))

    def _if_new(self, found: Any) -> list[Any]:
        if found is _NOTHING or found == self._last:
            return []
        self._last = found
        return [found]
