"""OpenAI's Batch format: each line of a file is a call, answered by the same routes as the server's."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from minillm.errors import ContextError, InputError
from minillm.images.messages import as_openai, pictures_of, with_images
from minillm.images.picture import Picture
from minillm.runtime.request import Request
from minillm.server import llama_server, openai
from minillm.server.batch_output import Output
from minillm.server.errors import EXPECTED, as_api_error
from minillm.server.log import Unused
from minillm.server.protocol import Answer
from minillm.server.service import Service
from minillm.text.files import Line

_ROUTES = openai.PROTOCOL.answers | {"/v1/rerank": llama_server.PROTOCOL.answers["/v1/rerank"]}  # type: ignore[operator]
_EMBEDDED_AT_ONCE = 64  # lines, which share steps as the server's callers do
IMAGE_BITS = 32  # a key's low bits follow its line's images. The rest still tell the line when an image has changed.


@dataclass
class Job:
    line: Line
    key: int  # the same for the same line in any run, wherever it has moved
    format1_key: int  # differs for a line that repeats an earlier one
    custom_id: Any
    has_images: bool = False
    image_error: str = ""
    answer: Answer | None = None


def jobs_of(lines: Iterable[Line]) -> Iterator[Job]:
    """One for each line that is not empty."""
    seen, position = Counter[int](), 0
    for line in lines:
        data = line.raw
        with suppress(InputError) if seen else nullcontext():  # if the first is not text, nor will the rest be
            data = line.text().strip().encode()
        if not (data or line.cut):
            continue
        key = xxhash.xxh3_64_intdigest(data)
        seen[key] += 1
        repeats = (xxhash.xxh3_64_intdigest(f"{key} {mark}".encode()) for mark in (f"x{seen[key]}", position))
        key, format1_key = repeats if seen[key] > 1 else (key, key)
        position += 1
        yield _with_image_key(Job(line, key, format1_key, f"request-{position}"), data)


def _with_image_key(job: Job, data: bytes) -> Job:
    """A line names its images' files, and its answer depends on what they hold."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):  # reported when the line is asked
        return job
    messages = fields.get("messages", [fields]) if isinstance(fields, dict) else None
    content = xxhash.xxh3_64()
    for number, message in enumerate(messages if isinstance(messages, list) else (), 1):
        if isinstance(message, dict) and "images" in message:
            try:
                pictures = pictures_of(with_images(message, f"message {number}", Picture.of).get("content"))
            except InputError as error:
                job.has_images, job.image_error = True, str(error)
                return job
            job.has_images |= bool(pictures)
            content.update(b"".join(picture.key for picture in pictures))
    if job.has_images:
        job.key = job.format1_key = job.key ^ (content.intdigest() % (1 << IMAGE_BITS))
    return job


def reached_limit(request: Request, context: int) -> str | None:
    """The flag whose limit cut an answer. A structured answer that was cut is no answer, and raises."""
    if request.finish_reason != "length":
        return None
    is_full = len(request.history) >= context
    if request.settings.constrained:
        limit = "the context (-c)" if is_full else "the limit (-n, or the line's own if it has one)"
        raise InputError(
            f"the structured answer is unfinished after {len(request.tokens):,} tokens; "
            f"raise {limit}, and run the batch again"
        )
    return "-c" if is_full else "-n"


def _with_files(number: int, message: Any) -> Any:
    """Outside a request's body, a message's "images" are paths. They go on as a client would send them."""
    if not (isinstance(message, dict) and "images" in message):
        return message
    message = as_openai(with_images(message, f"message {number}", Picture.of))
    return {key: value for key, value in message.items() if key != "images"}


class Batch:
    def __init__(self, service: Service, system: str | None, raw: bool) -> None:
        self._service, self._system = service, system
        self._raw, self._unused = raw or service.runtime.chat_template is None, Unused()
        self._ids, self._done = set[int](), set[int]()
        self.answered = self.kept = self.failed = 0
        self.first_error = ""

    def keep(self, key: int, custom_id: Any) -> None:
        """Before the run: this line has its answer, whose custom_id no other line may take."""
        self._claim(custom_id)
        self._done.add(key)

    def is_structured(self, job: Job) -> bool:
        """Whether its answer must follow a schema or a grammar. No answer is computed."""
        with suppress(*EXPECTED):
            return any(request.settings.constrained for request in self._prepare(self._read(job))().requests)
        return False

    def run(self, jobs: Iterable[Job], parallel: int, output: Output, advance: Callable[[int, int], None]) -> None:
        """`advance` is called with the lines and the bytes that have been dealt with."""
        self._output, self._advance = output, advance
        owners: dict[Request, Job] = {}

        def requests() -> Iterator[Request]:
            for job in self._started(jobs):
                assert job.answer
                owners.update(dict.fromkeys(job.answer.requests, job))
                if not job.answer.requests:
                    self._finish(job)
                yield from job.answer.requests

        runtime = self._service.runtime
        for request in runtime.completed(requests(), parallel) if runtime.file.spec.causal else requests():
            job = owners.pop(request)
            if all(other is not job for other in owners.values()):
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
            for request in job.answer.requests:
                reached_limit(request, self._service.runtime.context)
            body = job.answer.whole()
        if body:
            self._output(job.key, job.custom_id, body, None)
            self.answered += 1
            self._advance(1, len(job.line.raw) + 1)

    def _call(self, job: Job) -> Callable[[], Answer] | None:
        """None for a line that is bad, or was answered in an earlier run."""
        if job.key in self._done:
            self.kept += 1
            self._advance(1, len(job.line.raw) + 1)
            return None
        with self._recording_errors(job):
            fields = self._read(job)
            self._claim(job.custom_id)
            return self._prepare(fields)
        return None

    def _claim(self, custom_id: Any) -> None:
        if (identity := hash(json.dumps(custom_id))) in self._ids:
            raise InputError(f"another line has the custom_id {custom_id!r:.100} too")
        self._ids.add(identity)

    def _read(self, job: Job) -> dict[str, Any]:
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
        return fields

    def _prepare(self, fields: dict[str, Any]) -> Callable[[], Answer]:
        url, fields = self._routed(fields)
        route = _ROUTES[url]
        body = route.body.model_validate_json(json.dumps(self._with_system(url, fields) | {"stream": None}))
        self._unused.note(body.unused())
        return lambda: route.start(self._service, body)

    def _routed(self, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if "body" in fields or "url" in fields:
            url, body = fields.get("url"), fields.get("body")
            if not (isinstance(url, str) and url in _ROUTES and isinstance(body, dict)):
                urls = ", ".join(url for url in _ROUTES if url.startswith("/v1"))
                raise InputError(f'it needs an object as its "body", and a "url" among {urls}')
            for name in ("system", *_ROUTES[url].body.model_fields):
                if name != "model" and fields.get(name) not in (None, body.get(name)):
                    raise InputError(f'its "{name}" has no effect beside the "body"; move it into the request there')
            fields = body
        elif "messages" in fields or (isinstance(fields.get("prompt"), str) and not self._raw):
            url = "/v1/chat/completions"
            if "messages" not in fields:
                fields["messages"] = [
                    {"role": "user", "content": fields.pop("prompt"), "images": fields.pop("images", None)}
                ]
            if isinstance(fields["messages"], list):
                fields["messages"] = [_with_files(*each) for each in enumerate(fields["messages"], 1)]
            if fields.get("system") is not None and isinstance(fields["messages"], list):
                fields["messages"].insert(0, {"role": "system", "content": fields.pop("system")})
        elif "prompt" in fields or "input" in fields:
            url = "/v1/completions" if "prompt" in fields else "/v1/embeddings"
            if "prompt" in fields and (self._system or fields.get("system")):
                raise InputError(
                    "text to continue has no place for a system message; "
                    'put it in the "prompt", or use a chat template and no --raw'
                )
        else:
            raise InputError('it needs a "prompt", "messages", an "input" to embed, or a "url" and a "body"')
        return url, fields

    def _with_system(self, url: str, fields: dict[str, Any]) -> dict[str, Any]:
        """--system is for conversations that have no system message of their own."""
        if self._system is None or fields.get("instructions") is not None:
            return fields
        match fields.get("messages") or fields.get("input"):
            case [{"role": "system" | "developer"}, *_]:
                pass
            case _ if url.endswith("/responses"):
                fields["instructions"] = self._system
            case [{"role": _}, *_] as messages:
                fields["messages"] = [{"role": "system", "content": self._system}, *messages]
        return fields

    @contextmanager
    def _recording_errors(self, job: Job) -> Iterator[None]:
        try:
            yield
        except EXPECTED as error:
            refusal, number = as_api_error(error), job.line.number
            details = openai.PROTOCOL.error_body(refusal)["error"]
            message = f"line {number}: {str(refusal).removeprefix(f'line {number} ')}"
            record = {"code": details["code"] or details["type"], "message": message, "line": number}
            self._output(job.key, job.custom_id, None, record)
            self.failed, self.first_error = self.failed + 1, self.first_error or message
            self._advance(1, len(job.line.raw) + 1)
