"""Callbacks for streams that still end when they are closed.

LlamaIndex's callback decorators wrap a stream without passing `close` on. The request would then run for as
long as anything refers to the inner stream, and a handler that keeps the `GeneratorExit` does so for ever.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def reported(callback: Callable[..., Any]) -> Callable[[Method], Method]:
    """Apply one of LlamaIndex's callback decorators to a method that returns a generator."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Generator[Any]:
            inner = []

            def start(*args: Any, **kwargs: Any) -> Any:
                inner.append(method(*args, **kwargs))
                return inner[0]

            def relay(outer: Generator[Any]) -> Generator[Any]:
                with closing(inner[0]):
                    yield from outer

            return relay(callback(start)(*args, **kwargs))

        return cast(Method, call)

    return decorate


def areported(callback: Callable[..., Any]) -> Callable[[Method], Method]:
    """`reported` for a coroutine that returns an asynchronous generator."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
            inner = []

            async def start(*args: Any, **kwargs: Any) -> Any:
                inner.append(await method(*args, **kwargs))
                return inner[0]

            async def relay(outer: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
                async with aclosing(inner[0]), aclosing(outer):
                    async for response in outer:
                        yield response

            return relay(await callback(start)(*args, **kwargs))

        return cast(Method, call)

    return decorate


def each(convert: Callable[[Any], Any], stream: Generator[Any]) -> Generator[Any]:
    """`map` that closes its source."""
    with closing(stream):
        yield from map(convert, stream)


async def aeach(convert: Callable[[Any], Any], stream: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    async with aclosing(stream):
        async for item in stream:
            yield convert(item)
