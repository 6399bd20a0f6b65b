"""What a protocol tells the core: its routes, and the shape of its answers and errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from minillm.errors import InputError
from minillm.runtime.request import Request
from minillm.server.service import Service

Json = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, cause: Exception | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.cause = status, field, cause


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:200]
        reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        return ApiError(400, f"{field or 'the request body'}: {reason}", field or None)
    return ApiError(400 if isinstance(error, InputError) else 500, str(error) or "out of memory", cause=error)


class Answer(ABC):
    """The response to one call. The core runs its requests, on another thread, and asks it what to send."""

    requests: list[Request]
    stream_type: str | None  # the media type, if the answer is streamed

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def news(self) -> str:
        """The stream's events since the last call."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> str: ...


class Protocol(NamedTuple):
    pages: Mapping[str, Callable[..., Json]]  # GET routes, called with the service and the path's parameters
    answers: Mapping[str, Callable[[Service, bytes], Answer]]  # POST routes, called with the body
    error_body: Callable[[ApiError], Json]
