"""One line of the report: a comparison of a kernel's results with the reference's, element by element."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minillm.errors import BackendError

ULP = 2.0**-23  # the most that one float32 operation errs, relatively, even if it truncates
_WINDOW = 10


@dataclass
class Failure:
    """The first element out of tolerance, and the values around it."""

    m: int
    n: int
    batch: int
    bad_elements: int
    rows: range  # of m, in the windows
    columns: range  # of n
    windows: dict[str, NDArray[np.floating]]  # each (rows, columns)

    def add_window(self, title: str, values: NDArray[np.floating]) -> None:
        """`values` is (n, m)."""
        self.windows[title] = values[np.ix_(self.columns, self.rows)].T

    def lines(self) -> list[str]:
        lines = [f"m = {self.m} n = {self.n} b = {self.batch} ({self.bad_elements} elements are out of tolerance)"]
        for title, window in self.windows.items():
            lines += [f"{title}:", " " * 7 + "".join(f"{n:12}" for n in self.columns)]
            lines += [f"{m:6}:" + "".join(f"{x:12.5g}" for x in row) for m, row in zip(self.rows, window, strict=True)]
        return lines

    def as_json(self) -> dict[str, Any]:
        windows = {title: [[_number(x) for x in row] for row in window] for title, window in self.windows.items()}
        return vars(self) | {"rows": list(self.rows), "columns": list(self.columns), "windows": windows}


@dataclass
class Result:
    avg_err: float = np.nan
    worst_err: float = np.nan  # at the element that comes nearest to its tolerance, or goes furthest past it
    tolerance: float = np.nan  # at that element
    failure: Failure | None = None
    error: str = ""  # why the backend gave no result
    timing: str = ""
    extras: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.failure and not self.error

    def lines(self, name: str) -> list[str]:
        if self.error:
            return [f"TEST {name} FAIL", self.error]
        errors = f"avg_err={self.avg_err:.6g} worst_err={self.worst_err:.3g} tolerance={self.tolerance:.3g}"
        extras = [f"{key}={value}" for key, value in self.extras.items()]
        words = ["TEST", name, self.timing, errors, *extras, "PASS" if self.passed else "FAIL"]
        return [" ".join(filter(None, words)), *(self.failure.lines() if self.failure else [])]

    def as_json(self, name: str) -> dict[str, Any]:
        errors = {key: _number(getattr(self, key)) for key in ("avg_err", "worst_err", "tolerance")}
        failure = self.failure and self.failure.as_json()
        return {"name": name, "passed": self.passed} | vars(self) | errors | {"failure": failure}


class Check(NamedTuple):
    name: str
    body: Callable[[np.random.Generator], Result]

    def run(self) -> Result:
        """The same inputs every time, so that a report can be reproduced."""
        try:
            return self.body(np.random.default_rng(zlib.crc32(self.name.encode())))
        except BackendError as error:
            return Result(error=str(error))


def compare(actual: NDArray[np.floating], expected: NDArray[np.floating], tolerance: ArrayLike) -> Result:
    """Arrays are (n, m) or (batch, n, m). NaN fails, unless it is what the reference gives."""
    assert actual.shape == expected.shape and actual.size
    actual, expected = (values.reshape(-1, *values.shape[-2:]) for values in (actual, expected))
    tolerance = np.broadcast_to(tolerance, actual.shape)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(same, 0, np.abs(actual - expected.astype(np.float64, copy=False)))
        worst = np.unravel_index(np.argmax(np.where(same, 0, errors / tolerance)), errors.shape)
    result = Result(float(errors.mean()), float(errors[worst]), float(tolerance[worst]))
    bad = ~(same | (errors <= tolerance))
    if bad.any():
        batch, n, m = map(int, np.unravel_index(np.argmax(bad), bad.shape))
        result.failure = Failure(m, n, batch, int(bad.sum()), _around(m, bad.shape[2]), _around(n, bad.shape[1]), {})
        result.failure.add_window("Actual result", actual[batch])
        result.failure.add_window("Expected result", expected[batch])
    return result


def _around(index: int, size: int) -> range:
    first = max(0, min(index - _WINDOW // 2, size - _WINDOW))
    return range(first, min(first + _WINDOW, size))


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    return float(value) if np.isfinite(value) else str(value)
