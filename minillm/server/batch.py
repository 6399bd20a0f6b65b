"""OpenAI's Batch format: each line of a file is a call, answered by the same routes as the server's."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from minillm.errors import ContextError, InputError
from minillm.runtime.request import Request
from minillm.server import llama_server, openai
from minillm.server.batch_output import Output
from minillm.server.errors import EXPECTED, as_api_error
from minillm.server.log import Unused
from minillm.server.protocol import Answer
from minillm.server.service import Service
from minillm.text.lines import Line

_ROUTES = openai.PROTOCOL.answers | {"/v1/rerank": llama_server.PROTOCOL.answers["/v1/rerank"]}  # type: ignore[operator]
_EMBEDDED_AT_ONCE = 64  # lines, which share steps as the server's callers do


@dataclass
class Job:
    line: Line
    key: int  # the same for the same line in any run, wherever it has moved
    custom_id: Any
    answer: Answer | None = None
    unfinished: int = 0  # requests


def jobs_of(lines: Iterable[Line]) -> Iterator[Job]:
    """One for each line that is not empty."""
    seen: set[int] = set()
    for line in (line for line in lines if line.cut or line.raw.strip()):
        if not seen and "\0" in line.raw:  # nor will the rest be text
            line.text()
        key = xxhash.xxh3_64_intdigest(line.raw.strip().encode(errors="surrogateescape"))
        key = key if key not in seen else xxhash.xxh3_64_intdigest(f"{key} {len(seen)}".encode())
        seen.add(key)
        yield Job(line, key, f"request-{len(seen)}")


class Batch:
    def __init__(
        self, service: Service, output: Output, system: str | None, raw: bool, advance: Callable[[int, int], None]
    ) -> None:
        """`advance` is called with the lines and the bytes that have been dealt with."""
        self._service, self._output, self._system, self._advance = service, output, system, advance
        self._raw, self._unused = raw or service.runtime.chat_template is None, Unused()
        self._ids: set[int] = set()
        self.answered = self.kept = self.failed = 0
        self.first_error = ""

    def run(self, jobs: Iterable[Job], parallel: int) -> None:
        owners: dict[Request, Job] = {}

        def requests() -> Iterator[Request]:
            for job in self._started(jobs):
                assert job.answer
                job.unfinished = len(job.answer.requests)
                owners.update(dict.fromkeys(job.answer.requests, job))
                if not job.unfinished:
                    self._finish(job)
                yield from job.answer.requests

        runtime = self._service.runtime
        for request in runtime.scheduler.completed(requests(), parallel) if runtime.file.spec.causal else requests():
            job = owners.pop(request)
            job.unfinished -= 1
            if not job.unfinished:
                self._finish(job)

    def _started(self, jobs: Iterable[Job]) -> Iterator[Job]:
        calls = ((job, call) for job in jobs if (call := self._call(job)))
        if self._service.runtime.purpose == "generation":
            yield from (job for job, call in calls if self._start(job, call))
            return
        with ThreadPoolExecutor(_EMBEDDED_AT_ONCE) as pool:
            while group := [(job, pool.submit(call)) for job, call in islice(calls, 4 * _EMBEDDED_AT_ONCE)]:
                yield from (job for job, future in group if self._start(job, future.result))

    def _start(self, job: Job, call: Callable[[], Answer]) -> bool:
        with self._recording_errors(job):
            job.answer = call()
        return job.answer is not None

    def _finish(self, job: Job) -> None:
        assert job.answer
        body = None
        with self._recording_errors(job):
            body = job.answer.whole()
        if body:
            self._output.write(job.key, job.custom_id, body)
            self.answered += 1
            self._advance(1, len(job.line.raw) + 1)

    def _call(self, job: Job) -> Callable[[], Answer] | None:
        """None for a line that is bad, or was answered in an earlier run."""
        with self._recording_errors(job):
            url, fields = self._read(job)
            if job.key in self._output.done:
                self.kept += 1
                self._advance(1, len(job.line.raw) + 1)
                return None
            route = _ROUTES[url]
            body = route.body.model_validate_json(json.dumps(fields | {"stream": None}))
            self._unused.note(body.unused())
            return lambda: route.start(self._service, body)
        return None

    def _read(self, job: Job) -> tuple[str, dict[str, Any]]:
        if job.line.cut:
            raise ContextError(f"it is too long for a context of {self._service.runtime.context} tokens (-c)")
        text = job.line.text()
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not JSON: {str(error).partition(': line')[0]}") from None
        if not isinstance(fields, dict):
            raise InputError('it must be an object, such as {"prompt": "Hi"}')
        job.custom_id = fields.pop("custom_id", job.custom_id)
        if (identity := hash(json.dumps(job.custom_id))) in self._ids:
            raise InputError(f"an earlier line has the custom_id {job.custom_id!r:.100} too")
        self._ids.add(identity)
        if "body" in fields or "url" in fields:
            url, fields = fields.get("url"), fields.get("body")
            if not (isinstance(url, str) and url in _ROUTES and isinstance(fields, dict)):
                urls = ", ".join(url for url in _ROUTES if url.startswith("/v1"))
                raise InputError(f'it needs an object as its "body", and a "url" among {urls}')
        elif "messages" in fields or (isinstance(fields.get("prompt"), str) and not self._raw):
            url = "/v1/chat/completions"
            fields = (
                fields
                if "messages" in fields
                else {"messages": [{"role": "user", "content": fields.pop("prompt")}], **fields}
            )
        elif "prompt" in fields or "input" in fields:
            url = "/v1/completions" if "prompt" in fields else "/v1/embeddings"
        else:
            raise InputError('it needs a "prompt", "messages", an "input" to embed, or a "url" and a "body"')
        match fields.get("messages"):
            case [{"role": role}, *_] as messages if self._system is not None and role not in ("system", "developer"):
                fields["messages"] = [{"role": "system", "content": self._system}, *messages]
        return url, fields

    @contextmanager
    def _recording_errors(self, job: Job) -> Iterator[None]:
        try:
            yield
        except EXPECTED as error:
            refusal, number = as_api_error(error), job.line.number
            details = openai.PROTOCOL.error_body(refusal)["error"]
            message = f"line {number}: {str(refusal).removeprefix(f'line {number} ')}"
            record = {"code": details["code"] or details["type"], "message": message, "line": number}
            self._output.write(job.key, job.custom_id, None, record)
            self.failed, self.first_error = self.failed + 1, self.first_error or message
            self._advance(1, len(job.line.raw) + 1)
