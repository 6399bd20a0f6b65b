"""A file's keys and values. The file is untrusted, so the getters check each value's type."""

import math
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from minillm.errors import ModelError

T = TypeVar("T")
_REQUIRED: Any = object()


class Metadata(dict[str, Any]):
    """Values are Python scalars and strings, NumPy arrays of numbers, or lists of strings."""

    def integer(self, key: str, default: T = _REQUIRED) -> int | T:
        return self._checked(key, default, "an integer", lambda value: type(value) is int)

    def number(self, key: str, default: T = _REQUIRED) -> float | T:
        value = self._checked(key, default, "a finite number", lambda x: type(x) in (int, float) and math.isfinite(x))
        return value if value is default else float(value)

    def text(self, key: str, default: T = _REQUIRED) -> str | T:
        return self._checked(key, default, "a string", lambda value: isinstance(value, str))

    def flag(self, key: str, default: T = _REQUIRED) -> bool | T:
        return self._checked(key, default, "true or false", lambda value: isinstance(value, bool))

    def texts(self, key: str, default: T = _REQUIRED) -> list[str] | T:
        def holds_strings(value: Any) -> bool:
            return isinstance(value, list) and (not value or isinstance(value[0], str))

        return self._checked(key, default, "an array of strings", holds_strings)

    def array(self, key: str, default: T = _REQUIRED) -> NDArray[Any] | T:
        return self._checked(key, default, "an array of numbers", lambda value: isinstance(value, np.ndarray))

    def _checked(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ModelError(f"the model lacks the key {key!r}; it is damaged, or was made for another runtime")
            return default
        if not is_valid(value):
            found = "an array" if isinstance(value, np.ndarray) else reprlib.repr(value)
            raise ModelError(f"the model's key {key!r} should be {expected}, but is {found}")
        return value
