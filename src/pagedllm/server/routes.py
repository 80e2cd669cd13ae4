"""The app and its paths."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from pagedllm.llm import LLM
from pagedllm.prometheus import Collector
from pagedllm.server import chats, completions
from pagedllm.server.access import Access, find_key
from pagedllm.server.errors import ApiError, for_client
from pagedllm.server.exchange import Exchange
from pagedllm.server.limits import Room
from pagedllm.server.service import Service
from pagedllm.server.wire import error_response, json_response

Handler = Callable[[Request], Awaitable[Response]]

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def app(
    llm: LLM,
    *,
    served_model_name: str | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    api_key: str | None = None,
    max_queue: int = 1024,
    max_body_bytes: int = 32 * 2**20,
) -> FastAPI:
    """An app that answers OpenAI's clients with `llm`. The process may go on using the model, and training it.

    Args:
        llm: What answers. The app does not close it.
        served_model_name: What clients give as `model`. By default, the hub id or the folder's own name.
        adapters: The folder or hub id of each LoRA adapter, under the name that clients give as `model`.
        api_key: By default, `PAGEDLLM_API_KEY`. With neither, only programs on this machine are answered.
        max_queue: The most answers that may run or wait at once. Further requests get a 429.
        max_body_bytes: The largest request.
    """
    access = Access(find_key(api_key))
    room, service = Room(max_queue, max_body_bytes), Service(llm, served_model_name, adapters or {})
    registry, created = CollectorRegistry(), int(time.time())
    registry.register(Collector({service.name: llm}))
    api = FastAPI(title="pagedllm", openapi_url=None)
    api.state.models = list(service.loras)

    def route(method: str | None, path: str, needs_key: bool = True) -> Callable[[Handler], None]:
        """The checks are in each route and not in a middleware, which `include_router` would leave behind."""

        def add(handler: Handler) -> None:
            async def guarded(request: Request) -> Response:
                try:
                    access.check(request, needs_key)
                    if method not in (None, "GET" if request.method == "HEAD" else request.method):
                        raise ApiError(405, f"This path takes {method}.")
                    return await handler(request)
                except Exception as error:
                    return error_response(for_client(error, service.private))

            api.add_api_route(path, guarded, methods=_METHODS, name=handler.__name__, include_in_schema=False)

        return add

    def card(name: str) -> dict[str, Any]:
        return {"id": service.check_name(name), "object": "model", "created": created, "owned_by": "pagedllm"}

    @route("POST", "/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Exchange(service, room, chats.read)

    @route("POST", "/v1/completions")
    async def complete(request: Request) -> Response:
        return Exchange(service, room, completions.read)

    @route("GET", "/v1/models")
    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, service.loras))})

    @route("GET", "/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        return json_response(card(request.path_params["name"]))

    @route("GET", "/health", needs_key=False)
    async def health(request: Request) -> Response:
        service.check_open()
        return json_response({"status": "ok"})

    @route("GET", "/metrics")
    async def metrics(request: Request) -> Response:
        return Response(await asyncio.to_thread(generate_latest, registry), media_type=CONTENT_TYPE_LATEST)

    @route(None, "/{path:path}")
    async def unknown(request: Request) -> Response:
        paths = "/v1/chat/completions, /v1/completions, /v1/models, /health and /metrics"
        raise ApiError(404, f"There is no such path. The server has {paths}.", code="unknown_url")

    return api
