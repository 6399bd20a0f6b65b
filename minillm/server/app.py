"""HTTP: the guards before every route, the course of an answer, and the process that serves them."""

import asyncio
import hmac
import json
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Call
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from minillm.errors import MinillmError
from minillm.server.protocol import Answer, ApiError, Json, Protocol, as_api_error
from minillm.server.service import Service
from minillm.server.worker import Worker

_EXPECTED = (ApiError, ValidationError, MinillmError, MemoryError)


@dataclass(frozen=True)
class Policy:
    api_key: str | None
    origins: Sequence[str]
    parallel: int
    max_queue: int  # requests that may wait, beyond those that run
    max_body: int  # bytes


@dataclass
class _Endpoint:
    """An ASGI app that guards a handler, which gives a body, or None once it has sent a stream."""

    app: "App"
    protocol: Protocol
    handle: Callable[[Call, Send], Awaitable[Json | None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, status, body = Call(scope, receive), 200, None
        try:
            self.app.guard(call)
            with suppress(ClientDisconnect):
                body = await self.handle(call, send)
        except _EXPECTED as error:
            refusal = as_api_error(error)
            status, body = refusal.status, self.protocol.error_body(refusal)
        if body is not None:
            await Response(json.dumps(body), status, media_type="application/json")(scope, receive, send)


class App:
    def __init__(self, service: Service, protocols: Sequence[Protocol], policy: Policy) -> None:
        self.worker = Worker(service.runtime.scheduler, policy.parallel)
        self._service, self._policy, self._calls = service, policy, 0
        self.router = Router(redirect_slashes=False, default=_Endpoint(self, protocols[0], _nothing))
        self._add("GET", "/health", protocols[0], partial(self._page, self._health))
        for protocol in protocols:
            for path, page in protocol.pages.items():
                self._add("GET", path, protocol, partial(self._page, page))
            for path, start in protocol.answers.items():
                self._add("POST", path, protocol, partial(self._answer, start))

    def _add(self, method: str, path: str, protocol: Protocol, handle: Callable[..., Awaitable[Json | None]]) -> None:
        async def wrong_method(call: Call, _: Send) -> None:
            raise ApiError(405, f"{call.scope['path'][:200]} takes {method}")

        self.router.routes.append(Route(path, _Endpoint(self, protocol, handle), methods=[method]))
        self.router.routes.append(Route(path, _Endpoint(self, protocol, wrong_method)))

    def guard(self, call: Call) -> None:
        # Leaving out CORS headers only hides the answer from a web page. This also keeps it from starting the work.
        origin, allowed = call.headers.get("origin"), self._policy.origins
        if origin is not None and origin not in allowed and "*" not in allowed:
            raise ApiError(403, "requests from web pages are refused unless the server has --allow-origin for them")
        if self._policy.api_key and call.scope["path"] != "/health":
            scheme, _, key = call.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1"), self._policy.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "the API key is missing or wrong")

    def _health(self, _: Service) -> Json:
        jobs, parallel = len(self.worker), self._policy.parallel
        return {"status": "ok", "running": min(jobs, parallel), "waiting": max(jobs - parallel, 0)}

    async def _page(self, page: Callable[..., Json], call: Call, _: Send) -> Json:
        return page(self._service, **call.path_params)

    async def _answer(self, start: Callable[[Service, bytes], Answer], call: Call, send: Send) -> Json | None:
        body = bytes(await self._read(call))
        if self._calls >= self._policy.parallel + self._policy.max_queue:
            raise ApiError(429, "the server's queue is full; try again later")
        self._calls += 1
        try:
            answer = await run_in_threadpool(start, self._service, body)  # templates and tokenizing take a while
            async with aclosing(self._progress(answer, call.receive)) as progress:
                if answer.stream_type:
                    await _stream(answer, progress, send)
                    return None
                async for _ in progress:
                    pass
                return answer.whole()
        finally:
            self._calls -= 1

    async def _read(self, call: Call) -> bytearray:
        limit, data = self._policy.max_body, bytearray()
        if int(call.headers.get("content-length", 0)) <= limit:
            async for chunk in call.stream():
                data += chunk
                if len(data) > limit:
                    break
            else:
                return data
        raise ApiError(413, f"the request body is over the limit of {limit} bytes (--max-body)")

    async def _progress(self, answer: Answer, receive: Receive) -> AsyncGenerator[None, None]:
        """Run the answer, and yield when there is more to send. A disconnect cancels it."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def finished() -> bool:
            return all(request.finish_reason for request in answer.requests)

        def wake() -> None:
            if answer.stream_type or finished():
                loop.call_soon_threadsafe(changed.set)

        self.worker.add(answer.requests, wake)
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
            self.worker.cancel(answer.requests)


async def _nothing(call: Call, _: Send) -> None:
    raise ApiError(404, f"there is nothing at {call.scope['path'][:200]}; the API is under /v1")


async def _stream(answer: Answer, progress: AsyncGenerator[None, None], send: Send) -> None:
    headers = [(b"content-type", f"{answer.stream_type}; charset=utf-8".encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    failure = None
    try:
        async for _ in progress:
            if events := answer.news():
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
    except _EXPECTED as error:
        failure = as_api_error(error)
    await send({"type": "http.response.body", "body": answer.ending(failure).encode()})


class _Server(uvicorn.Server):
    def __init__(self, app: App, origins: Sequence[str]) -> None:
        guarded = CORSMiddleware(app.router, origins, ["GET", "POST"], ["*"]) if origins else app.router
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "interface": "asgi3", "log_level": "warning"}
        super().__init__(uvicorn.Config(guarded, timeout_graceful_shutdown=2, **options))
        self._worker = app.worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.close()  # or uvicorn would wait for every answer to end
        await super().shutdown(sockets)


def run_server(service: Service, protocols: Sequence[Protocol], policy: Policy, listener: socket.socket) -> None:
    _Server(App(service, protocols, policy), policy.origins).run([listener])
