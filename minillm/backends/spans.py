"""What a step is given: spans of tokens, and the named inputs that come with them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.errors import InputError
from minillm.program import Program, Rotation
from minillm.quant.weights import Floats
from minillm.rounding import round_up

_ANGLES_AT_ONCE = 256  # positions


class Span(NamedTuple):
    """Tokens that continue one sequence.

    `inputs` has an entry for each token, under any of the program's names. Where one is left out, "token" is the
    token, "position" is its place in the sequence, and any other is zero.
    """

    state: Any  # a State of the engine that runs the span
    start: int  # the first token's place in the sequence
    tokens: Sequence[int]
    outputs: int  # the last `outputs` tokens get a row of output each, or are pooled into one
    inputs: Mapping[str, NDArray[Any]] = {}
    causal: bool = True  # or else its tokens all see each other
    length: int = 0  # of the whole sequence, where that goes on past the span
    # These two are for an engine that can speculate.
    hidden: int = 0  # the last so many tokens get a row of the output "hidden", as those with `outputs` always do
    guesses: int = 0  # the last so many tokens may be taken back before the next step

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class StepInputs:
    """Each of a program's inputs for a span, with what the span leaves out filled in."""

    def __init__(self, program: Program) -> None:
        self._program, self._vocabulary = program, program.vocabulary
        self._angles: dict[Rotation, Floats] = {}  # from position 0 on, and longer with use

    def check(self, span: Span) -> None:
        """Kernels have no bounds checks."""
        limits = self._program.indices
        if min(span.tokens) < 0 or max(span.tokens) >= self._vocabulary:
            raise InputError(f"token ids must be from 0 to {self._vocabulary - 1}")
        for name, values in span.inputs.items():
            width = self._program.rows.get(name)
            assert values.shape == (len(span.tokens), width) if width else len(values) == len(span.tokens)
            assert name not in limits or 0 <= values.min() <= values.max() < limits[name]

    def indices(self, name: str, span: Span) -> Sequence[int] | NDArray[np.integer]:
        if name in span.inputs:
            return span.inputs[name]
        if name == "position":
            return np.arange(span.start, span.stop)
        return span.tokens if name == "token" else [0] * len(span.tokens)

    def rows(self, name: str, span: Span) -> Floats:
        if name in span.inputs:
            return span.inputs[name]
        return np.zeros((len(span.tokens), self._program.rows[name]), np.float32)

    def positions(self, rotation: Rotation, span: Span) -> NDArray[np.integer]:
        """One for each token; or in a picture, one for each of the rotation's pairs."""
        axes = rotation.axes if rotation.axes and "row" in span.inputs else ["position"]
        return np.array([self.indices(axis, span) for axis in axes]).T

    def angles(self, rotation: Rotation, span: Span) -> Floats:
        """A row for each token: RoPE's cosines, and then its sines."""
        stop = span.stop
        rotation = rotation.for_length(max(span.length, stop)) if rotation.long else rotation
        if "position" in span.inputs or "row" in span.inputs:
            return _table(rotation, self.positions(rotation, span))
        table = self._angles.get(rotation)
        if table is None or len(table) < stop:
            known = [] if table is None else [table]
            more = _table(rotation, np.arange(sum(map(len, known)), round_up(stop, _ANGLES_AT_ONCE)))
            table = self._angles[rotation] = np.concatenate([*known, more])
        return table[span.start : stop]

    def write(self, spans: Sequence[Span], targets: Mapping[str | Rotation, NDArray[Any]]) -> None:
        """Fill a backend's arrays, which have an entry for each token of the step."""
        first = 0
        for span in spans:
            own = slice(first, first := first + len(span.tokens))
            for key, target in targets.items():
                if isinstance(key, Rotation):
                    target[own] = self.angles(key, span)
                elif target.ndim == 1:
                    target[own] = self.indices(key, span)
                elif key in span.inputs or key not in self._program.overlaid:
                    target[own] = self.rows(key, span)


def _table(rotation: Rotation, positions: NDArray[np.integer]) -> Floats:
    return rotation.table(positions).reshape(len(positions), -1).astype(np.float32)
