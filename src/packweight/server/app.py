"""The routes."""

import asyncio
import contextlib
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from packweight.errors import PackweightError
from packweight.server import protocol
from packweight.server.access import Access, Guard, error_response
from packweight.server.choices import Choice, Update
from packweight.server.embeddings import Embeddings
from packweight.server.generation import Generator
from packweight.server.protocol import ApiError
from packweight.server.responses import ChatResponse, Json, TextResponse
from packweight.server.scheduler import Scheduler

BODY_BYTES = 16 << 20
_BODY_SECONDS = 60

Fields = TypeVar("Fields", bound=protocol.Request)


@dataclass
class Service:
    """It has either a generator with its scheduler, or an embedder."""

    name: str
    capacity: int  # the answers that may run or wait
    generator: Generator | None = None
    scheduler: Scheduler | None = None
    embedder: Embeddings | None = None
    preparing: int = 0  # requests that the scheduler does not know of

    def check_room(self, wanted: int) -> None:
        load = self.preparing + (self.scheduler.load() if self.scheduler else 0)
        if load and load + wanted > self.capacity:
            raise ApiError(429, f"{load} answers are running or waiting; try again shortly", code="queue_full")

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        self.check_room(1)
        self.preparing += 1
        try:
            yield
        finally:
            self.preparing -= 1


def build_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "packweight"}
    card["max_model_len"] = getattr(service.generator or service.embedder, "context", None)

    @app.get("/health")
    async def health() -> Json:
        if service.scheduler and not service.scheduler.is_alive():
            raise ApiError(503, "the model has stopped")
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        _check_name(service, name)
        return card

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await _generate(service, request, protocol.ChatRequest, Generator.chat, ChatResponse)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(service, request, protocol.CompletionRequest, Generator.completion, TextResponse)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        if service.embedder is None:
            raise ApiError(400, f"{service.name} generates text, and gives no embeddings", "model")
        with service.place_in_queue(), _as_api_error():
            fields = await _read(service, request, protocol.EmbeddingRequest)
            return JSONResponse(
                {"model": service.name} | await service.embedder.answer(fields, request.is_disconnected)
            )

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: ApiError | HTTPException) -> Response:
        return error_response(error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail))

    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=[*access.origins], allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Guard, access)
    return app


def _check_name(service: Service, name: str | None) -> None:
    if name is not None and name != service.name:
        raise ApiError(404, f"this server has only the model {service.name!r}", "model", "model_not_found")


async def _read(service: Service, request: Request, kind: type[Fields]) -> Fields:
    too_large, body = ApiError(413, f"the body is larger than {BODY_BYTES >> 20} MiB"), bytearray()
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from error
    fields = kind.parse(bytes(body))
    _check_name(service, fields.model)
    return fields


@contextlib.contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except PackweightError as error:
        raise ApiError(400, str(error)) from error
    except Exception as error:
        # Without its message, which may quote the prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("packweight").error("a request failed with %s:\n%s", type(error).__name__, frames)
        raise ApiError(500, f"the request failed with {type(error).__name__}: {error!s:.300}") from error


async def _generate(
    service: Service, request: Request, kind: Any, prepare: Callable[..., list[Choice]], shape: type[TextResponse]
) -> Response:
    generator, scheduler = service.generator, service.scheduler
    if generator is None or scheduler is None:
        raise ApiError(400, f"{service.name} gives embeddings, and generates no text", "model")
    with service.place_in_queue(), _as_api_error():
        fields = await _read(service, request, kind)
        choices = await asyncio.to_thread(prepare, generator, fields)
    service.check_room(len(choices))
    run = _Run(choices, scheduler, request)
    has_logprobs = fields.logprobs is not None and fields.logprobs is not False
    response = shape(service.name, choices, fields.n, generator.grammars if has_logprobs else None)
    if not fields.stream:
        return JSONResponse(response.whole([update async for update in run.updates()]))
    events = _events(run, response, fields.stream_options.include_usage)
    return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})


class _Run:
    """The choices of one request, from the scheduler's thread to the event loop. They end when the client leaves."""

    def __init__(self, choices: list[Choice], scheduler: Scheduler, request: Request) -> None:
        self._choices, loop = choices, asyncio.get_running_loop()
        self._queue = queue = asyncio.Queue[Update | Exception]()
        for choice in choices:
            choice.report = lambda update: loop.is_closed() or loop.call_soon_threadsafe(queue.put_nowait, update)
        scheduler.submit(list(choices))
        self._watcher = asyncio.create_task(self._watch(request))

    async def _watch(self, request: Request) -> None:
        try:
            await request.receive()  # after the body, nothing comes but the end of the connection or of the response
            self._queue.put_nowait(ApiError(499, "the client has left"))
        finally:
            self._cancel()

    def _cancel(self) -> None:
        for choice in self._choices:
            choice.cancelled = True

    async def updates(self) -> AsyncIterator[Update]:
        left = len(self._choices)
        try:
            while left:
                update = await self._queue.get()
                if isinstance(update, Exception):
                    with _as_api_error():
                        raise update
                left -= update.finish is not None
                yield update
        finally:
            self._cancel()


async def _events(run: _Run, response: TextResponse, with_usage: bool) -> AsyncIterator[str]:
    for chunk in response.opening():
        yield _event(chunk)
    try:
        async for update in run.updates():
            if said := response.chunk(update):
                yield _event(said)
    except ApiError as error:
        yield _event(error.body)
        return
    if with_usage:
        yield _event(response.usage_chunk())
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
