"""The routes."""

import asyncio
import hmac
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from dflash.engine.async_engine import AsyncEngine
from dflash.engine.engine_thread import EngineStoppedError
from dflash.serve.answer import Answer, event, to_json
from dflash.serve.errors import ApiError
from dflash.serve.health import Health
from dflash.serve.jobs import HttpJob, JobQueue
from dflash.serve.metrics import Metrics
from dflash.serve.options import ServeOptions
from dflash.serve.protocol import check_model
from dflash.serve.reader import RequestReader
from dflash.serve.traffic import TrafficLog

_JSON = "application/json"
_GUARDED = ("/v1", "/tokenize", "/detokenize")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


@dataclass(frozen=True)
class Service:
    options: ServeOptions
    engine: AsyncEngine
    reader: RequestReader
    jobs: JobQueue
    health: Health
    metrics: Metrics
    traffic: TrafficLog | None = None

    def refuse(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        self.metrics.refused.labels(str(error.status)).inc()
        return Response(to_json(error.body), error.status, headers or error.headers, _JSON)


def make_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    name = service.options.served_model_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dflash"}
    card["max_model_len"] = service.engine.max_seq_len
    app.router.add_route("/v1/chat/completions", _Completions(service, chat=True), ["POST"])  # type: ignore[arg-type]
    app.router.add_route("/v1/completions", _Completions(service, chat=False), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        check_model(asked, name)
        return card

    async def converted(request: Request, convert: Callable[[bytes], dict[str, Any]]) -> Response:
        content = await _body(request, service.options.max_body_bytes)
        with service.jobs.job():
            return Response(await service.engine.off_loop(lambda: to_json(convert(content))), media_type=_JSON)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await converted(request, service.reader.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await converted(request, service.reader.detokenize)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if reason := service.jobs.closed or await service.health.fault():
            return Response(to_json({"status": "error"} | ApiError(reason, status=503).body), 503, media_type=_JSON)
        return Response(to_json({"status": "ok"}), media_type=_JSON)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            await asyncio.to_thread(service.metrics.text), media_type="text/plain; version=0.0.4; charset=utf-8"
        )

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return service.refuse(error)

    @app.exception_handler(EngineStoppedError)
    async def stopped(request: Request, error: EngineStoppedError) -> Response:
        return service.refuse(ApiError(str(error), status=503))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        return service.refuse(ApiError(message, status=error.status_code), error.headers)

    @app.exception_handler(Exception)
    async def broken(request: Request, error: Exception) -> Response:
        return service.refuse(ApiError("the server failed on this request; its log says why", status=500))

    if service.options.api_key is not None:
        app.add_middleware(_guarded, service)
    if not service.options.allow_origin:
        return app
    # This goes around all the rest: a preflight carries no key, and a page must be able to read an error.
    methods, exposed = ("GET", "HEAD", "POST"), ["Retry-After"]
    return CORSMiddleware(app, service.options.allow_origin, methods, allow_headers=["*"], expose_headers=exposed)


def _guarded(app: ASGIApp, service: Service) -> ASGIApp:
    key = str(service.options.api_key).encode()

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(_GUARDED):
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (hmac.compare_digest(given.strip().encode(), key) and scheme.lower() == "bearer"):
                error = ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
                return await service.refuse(error)(scope, receive, send)
        await app(scope, receive, send)

    return guard


@dataclass(frozen=True)
class _Completions:
    """Plain ASGI: the job has to live as long as the response, and a stream sends a chunk for every step."""

    service: Service
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        content = await _body(Request(scope, receive), service.options.max_body_bytes)
        with service.jobs.job() as job:
            asked, requests = await service.engine.off_loop(service.reader.generation, content, self.chat)
            if callable(requests):
                requests = await service.engine.off_loop(requests, compiles=True)
            service.jobs.start(job, requests, asked.stream)
            answer = Answer(asked, requests, service.options.served_model_name, service.engine.inputs)
            watcher = asyncio.create_task(self._watch(job, receive))
            try:
                if service.traffic:
                    await asyncio.to_thread(service.traffic.add, asked)
                if asked.stream:
                    await self._stream(job, answer, send)
                else:
                    whole = await asyncio.to_thread(answer.whole, await job.news())
                    await Response(whole, media_type=_JSON)(scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, job: HttpJob, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.service.jobs.abandon(job)

    async def _stream(self, job: HttpJob, answer: Answer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text = answer.opening()
        try:
            while not answer.finished:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                text = answer.events(await job.news())
        except ApiError as error:
            self.service.metrics.refused.labels(str(error.status)).inc()
            text = event(error.body)
        await send({"type": "http.response.body", "body": text.encode()})


async def _body(request: Request, limit: int) -> bytes:
    content, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        chunks = request.stream()
        while max(declared, len(content)) <= limit:
            if not (chunk := await anext(chunks)):
                return bytes(content)
            content += chunk
    except ClientDisconnect:
        raise ApiError("the client left", status=499) from None
    raise ApiError(f"the body is larger than {limit:,} bytes", status=413, code="body_too_large")
