"""HTTP: the guards before every route, the course of an answer, and the process that serves them."""

import asyncio
import json
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Call
from starlette.responses import Response
from starlette.routing import Route as Path
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from minillm.runtime import worker
from minillm.runtime.scheduler import Scheduler
from minillm.server.bodies import Body
from minillm.server.catalogue import Catalogue
from minillm.server.errors import EXPECTED, ApiError, as_api_error
from minillm.server.guards import MOST_TEXT, Policy
from minillm.server.log import Entry, Unused
from minillm.server.metrics import MEDIA_TYPE, Metrics
from minillm.server.protocol import Answer, Json, Protocol, Route
from minillm.server.recent import Recent

KEEP_ALIVE_SECONDS = 2.0
_HEALTH, _METRICS = ("/health", "/v1/health"), "/metrics"
Handler = Callable[[Call, Send, Entry], Awaitable[Json | Response | None]]  # None once it has sent a stream


@dataclass
class _Endpoint:
    """An ASGI app that guards a handler."""

    policy: Policy
    protocol: Protocol
    handle: Handler
    metrics: Metrics
    route: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, entry, body = Call(scope, receive), Entry(f"{scope['method']} {scope['path']}"), None
        try:
            call.state.owner = self.policy.guard(call.headers, needs_key=scope["path"] not in _HEALTH)
            body = await self.handle(call, send, entry)
        except ClientDisconnect:
            entry.status = 499
        except EXPECTED as error:
            entry.refuse(refusal := as_api_error(error))
            body = self.protocol.error_body(refusal)
        if self.route not in (*_HEALTH, _METRICS) or entry.refusal:  # those are polled
            entry.write()
            self.metrics.count(self.route, entry)
        if isinstance(body, dict):
            body = Response(json.dumps(body), entry.status, media_type="application/json")
        if body:
            await body(scope, receive, send)


class App:
    def __init__(
        self, catalogue: Catalogue, protocols: Sequence[Protocol], policy: Policy, steps: worker.Worker
    ) -> None:
        self.worker, self._unused, self._metrics = steps, Unused(), Metrics()
        self._recent: dict[int | None, Recent] = defaultdict(Recent)  # by owner
        self._catalogue, self._policy, self._calls = catalogue, policy, 0
        self.router = Router(
            redirect_slashes=False, default=_Endpoint(policy, protocols[0], _nothing, self._metrics, "other")
        )
        self._add("GET", _METRICS, protocols[0], self._report)
        for path in _HEALTH:
            self._add("GET", path, protocols[0], self._health)
        for protocol in protocols:
            for path, page in protocol.pages.items():
                self._add("GET", path, protocol, partial(self._page, page))
            for path, route in protocol.answers.items():
                self._add("POST", path, protocol, partial(self._answer, route))

    def _add(self, method: str, path: str, protocol: Protocol, handle: Handler) -> None:
        async def wrong_method(call: Call, *_: object) -> None:
            raise ApiError(405, f"{call.scope['path'][:200]} takes {method}")

        self.router.routes.append(
            Path(path, _Endpoint(self._policy, protocol, handle, self._metrics, path), methods=[method])
        )
        self.router.routes.append(Path(path, _Endpoint(self._policy, protocol, wrong_method, self._metrics, path)))

    async def _health(self, *_: object) -> Json:
        for loaded in self._catalogue.loaded():
            if failure := loaded.service.runtime.failure:
                raise ApiError(503, failure)
        return {"status": "ok", **self._load()}

    async def _report(self, *_: object) -> Response:
        return Response(self._metrics.page(**self._load(), models=self._catalogue.loaded()), media_type=MEDIA_TYPE)

    def _load(self) -> dict[str, int]:
        jobs, parallel = len(self.worker.queued()), self._policy.parallel
        return {"running": min(jobs, parallel), "waiting": max(jobs - parallel, 0)}

    async def _page(self, page: Callable[..., Json], call: Call, *_: object) -> Json:
        return await run_in_threadpool(page, self._catalogue, **call.path_params)

    async def _answer(self, route: Route, call: Call, send: Send, entry: Entry) -> Json | None:
        data = bytes(await self._read(call))
        if self._calls >= self._policy.parallel + self._policy.max_queue:
            raise ApiError(429, "the server's queue is full; try again later")
        self._calls += 1
        try:
            read = partial(self._policy.read, route.body, data)
            body = read() if len(data) <= MOST_TEXT else await run_in_threadpool(read)
            self._unused.note(body.unused())
            if route.loads:
                return await self._run(route, body, call, send, entry)
            return await run_in_threadpool(lambda: route.start(self._catalogue, body).whole())
        finally:
            self._calls -= 1

    async def _run(self, route: Route, body: Body, call: Call, send: Send, entry: Entry) -> Json | None:
        loaded = await run_in_threadpool(self._catalogue.acquire, body.model, route.purpose)
        service, entry.model = replace(loaded.service, recent=self._recent[call.state.owner]), loaded.offer.name
        try:
            # Templates, tokenizing and embedding take a while.
            answer = entry.answer = await run_in_threadpool(route.start, service, body)
            for request in answer.requests:
                request.owner = call.state.owner
            if answer.requests:
                if loaded.size < loaded.footprint.generating:
                    await run_in_threadpool(self._catalogue.count_sequences, loaded)
                async with aclosing(self._progress(answer, service.runtime.scheduler, call.receive)) as progress:
                    if answer.stream_type:
                        if failure := await _stream(answer, progress, send):
                            entry.refuse(failure)
                        return None
                    async for _ in progress:
                        pass
            return answer.whole()
        finally:
            self._catalogue.release(loaded, body.idle_seconds())

    async def _read(self, call: Call) -> bytearray:
        self._policy.check_size(int(call.headers.get("content-length", 0)))
        data = bytearray()
        async for chunk in call.stream():
            data += chunk
            self._policy.check_size(len(data))
        return data

    async def _progress(self, answer: Answer, scheduler: Scheduler, receive: Receive) -> AsyncGenerator[bool, None]:
        """Run the answer. Yields True when there is news, and False after a long wait. A disconnect cancels it."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def finished() -> bool:
            return all(request.finish_reason for request in answer.requests)

        def wake() -> None:
            if finished() or (answer.stream_type and any(request.unread for request in answer.requests)):
                loop.call_soon_threadsafe(changed.set)

        self.worker.submit(call := worker.Call(scheduler, answer.requests, notify=wake))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda _: changed.set())
        try:
            last = False
            while not last:
                alarm = loop.call_later(KEEP_ALIVE_SECONDS, changed.set)
                await changed.wait()
                alarm.cancel()
                changed.clear()
                if disconnect.done():
                    raise ClientDisconnect
                last = finished()
                yield last or any(request.unread for request in answer.requests)
        finally:
            disconnect.cancel()
            self.worker.withdraw(call)
            for request in answer.requests:
                request.cancel()


async def _nothing(call: Call, *_: object) -> None:
    raise ApiError(404, f"there is nothing at {call.scope['path'][:200]}; OpenAI's API is under /v1, and Ollama's /api")


async def _stream(answer: Answer, progress: AsyncGenerator[bool, None], send: Send) -> ApiError | None:
    """Returns what ended it early."""
    headers = [(b"content-type", f"{answer.stream_type}; charset=utf-8".encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    failure, clock = None, asyncio.get_running_loop().time
    sent = clock()
    try:
        async for advanced in progress:
            events = answer.news() if advanced else ""
            if events or clock() - sent > 0.9 * KEEP_ALIVE_SECONDS:  # a possible call is held back in silence
                body, sent = (events or answer.keep_alive()).encode(), clock()
                await send({"type": "http.response.body", "body": body, "more_body": True})
    except EXPECTED as error:
        failure = as_api_error(error)
    await send({"type": "http.response.body", "body": answer.ending(failure).encode()})
    return failure


class _Server(uvicorn.Server):
    def __init__(self, app: App, origins: Sequence[str]) -> None:
        guarded = CORSMiddleware(app.router, origins, ["GET", "POST"], ["*"]) if origins else app.router
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "interface": "asgi3", "log_level": "warning"}
        super().__init__(uvicorn.Config(guarded, timeout_graceful_shutdown=2, **options))
        self._worker = app.worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Or uvicorn would wait for every answer to end.
        self._worker.close(ApiError(503, "the server is shutting down"))
        await super().shutdown(sockets)


def run_server(app: App, origins: Sequence[str], listener: socket.socket) -> None:
    threading.Thread(target=app.worker.serve, name="minillm-server", daemon=True).start()
    _Server(app, origins).run([listener])
