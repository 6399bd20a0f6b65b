"""A refusal, before a protocol words it."""

from pydantic import ValidationError

from minillm.errors import InputError, MinillmError


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        cause: Exception | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.field, self.cause, self.code = status, field, cause, code


EXPECTED = (ApiError, ValidationError, MinillmError, MemoryError, OSError)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Each kind that a field may be has its own complaint. The one that got furthest is the one that was meant.
        worst = max(error.errors(), key=lambda each: (each["type"] == "value_error", len(each["loc"])))
        field = ".".join(str(step) for step in worst["loc"] if "[" not in str(step))[:200]
        problem = worst["msg"].removeprefix("Value error, ")
        return ApiError(400, f"{field or 'the request body'}: {problem}", field or None)
    return ApiError(400 if isinstance(error, InputError) else 500, str(error) or "out of memory", cause=error)
