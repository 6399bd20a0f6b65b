"""HTTP: the routes, the guards before them, and the process that serves them."""

import asyncio
import hmac
import json
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minillm import ContextError, InputError, MinillmError
from minillm.server.answers import Answer, Json, Service
from minillm.server.requests import ApiError, ChatRequest, CompletionRequest, explain
from minillm.server.worker import Worker

_GENERATORS: dict[str, type[ChatRequest] | type[CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Policy:
    api_key: str | None
    origins: Sequence[str]
    parallel: int
    max_queue: int  # requests that may wait, beyond those that run
    max_body: int  # bytes


class App:
    def __init__(self, service: Service, policy: Policy) -> None:
        self.worker = Worker(service.model, policy.parallel)
        self._service = service
        self._policy = policy
        self._requests = 0
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "minillm"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._guard(request)
            body = await self._route(request, send)
            response = None if body is None else _respond(200, body)
        except ClientDisconnect:
            return
        except (ApiError, ValidationError, MinillmError, MemoryError) as error:
            refusal = _as_api_error(error)
            response = _respond(refusal.status, refusal.body)
        if response:
            await response(scope, receive, send)

    def _guard(self, request: Request) -> None:
        # Leaving out CORS headers only hides the answer from a web page. This also keeps it from starting the work.
        origin, allowed = request.headers.get("origin"), self._policy.origins
        if origin is not None and origin not in allowed and "*" not in allowed:
            raise ApiError(403, "requests from web pages are refused unless the server has --allow-origin for them")
        if self._policy.api_key and request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1"), self._policy.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _route(self, request: Request, send: Send) -> Json | None:
        """A body to answer with, or None once a stream has been sent."""
        path, parallel = request.scope["path"], self.worker.parallel
        pages: dict[str, Json] = {
            "/health": {
                "status": "ok",
                "running": min(len(self.worker), parallel),
                "waiting": max(len(self.worker) - parallel, 0),
            },
            "/v1/models": {"object": "list", "data": [self._card]},
            f"/v1/models/{self._service.name}": self._card,
        }
        methods = ("POST",) if path in _GENERATORS else ("GET", "HEAD") if path in pages else ()
        if not methods:
            raise ApiError(404, f"there is nothing at {path[:200]}; the API is under /v1")
        if request.method not in methods:
            raise ApiError(405, f"{path} takes {methods[0]}")
        if path in pages:
            return pages[path]
        data = await self._read(request)
        if self._requests >= parallel + self._policy.max_queue:
            raise ApiError(429, "the server's queue is full; try again later", code="rate_limit_exceeded")
        self._requests += 1
        try:
            asked = _GENERATORS[path].model_validate_json(data)
            answer = await run_in_threadpool(Answer, self._service, asked)  # templates and tokenizing take a while
            async with aclosing(self._progress(answer, request.receive, asked.stream)) as progress:
                if asked.stream:
                    await _stream(answer, progress, asked.stream_options.include_usage, send)
                    return None
                async for _ in progress:
                    pass
                return answer.whole()
        finally:
            self._requests -= 1

    async def _read(self, request: Request) -> bytearray:
        limit, data = self._policy.max_body, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    break
            else:
                return data
        raise ApiError(413, f"the request body is over the limit of {limit} bytes (--max-body)")

    async def _progress(self, answer: Answer, receive: Receive, streaming: bool) -> AsyncGenerator[None, None]:
        """Run the answer, and yield when there is more to send. A disconnect cancels it."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def finished() -> bool:
            return all(generation.finish_reason for generation in answer.generations)

        def wake() -> None:
            if streaming or finished():
                loop.call_soon_threadsafe(changed.set)

        self.worker.add(answer.generations, wake)
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda _: changed.set())
        try:
            last = False
            while not last:
                await changed.wait()
                changed.clear()
                if disconnect.done():
                    raise ClientDisconnect
                last = finished()
                yield
        finally:
            disconnect.cancel()
            self.worker.cancel(answer.generations)


async def _stream(answer: Answer, progress: AsyncIterator[None], with_usage: bool, send: Send) -> None:
    async def emit(bodies: list[Json], ending: str = "") -> None:
        events = "".join(f"data: {json.dumps(body)}\n\n" for body in bodies) + ending
        if events:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": not ending})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for _ in progress:
            await emit(answer.chunks())
        last = [answer.usage()] if with_usage else []
    except (ApiError, MinillmError, MemoryError) as error:
        last = [_as_api_error(error).body]
    await emit(last, "data: [DONE]\n\n")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return explain(error)
    code = "context_length_exceeded" if isinstance(error, ContextError) else None
    return ApiError(400 if isinstance(error, InputError) else 500, str(error) or "out of memory", code=code)


def _respond(status: int, body: Json) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


class _Server(uvicorn.Server):
    def __init__(self, app: App, origins: Sequence[str]) -> None:
        guarded = CORSMiddleware(app, origins, ["GET", "POST"], ["*"]) if origins else app
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "interface": "asgi3", "log_level": "warning"}
        super().__init__(uvicorn.Config(guarded, timeout_graceful_shutdown=2, **options))
        self._worker = app.worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.close()  # or uvicorn would wait for every answer to end
        await super().shutdown(sockets)


def run_server(service: Service, policy: Policy, listener: socket.socket) -> None:
    _Server(App(service, policy), policy.origins).run([listener])
