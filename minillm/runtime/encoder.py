"""A projector bound to a backend. It encodes a tile in pieces, between which other work can have the cores."""

import time
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minillm.arch.vision import Projector, Tile
from minillm.backends.base import Backend, Engine, Outputs, State
from minillm.backends.spans import Span
from minillm.errors import BackendError
from minillm.runtime.sequence import Runner

PIECE_SECONDS = 0.2


class Encoder:
    def __init__(self, projector: Projector, decoder: Runner, backend: Backend) -> None:
        self.projector = projector
        with decoder.lock:
            self._runner = Runner(backend, backend.bind_beside(projector.program, projector.context), decoder)
        # The engine's buffers hold one step, so a tile whose step is no longer this one must start again.
        self._step: Generator[float, None, Outputs] | None = None
        self._states: dict[Engine, State] = {}

    def encode(self, tile: Tile) -> Generator[float, None, dict[str, NDArray[Any]]]:
        """Yields the share that is done after each piece, and returns the decoder's inputs for the tile's tokens."""
        inputs, step = self.projector.encoder_inputs(tile), None

        def piece() -> float | Outputs:
            nonlocal step
            engine, deadline = self._runner.engine, time.perf_counter() + PIECE_SECONDS
            if engine not in self._states:
                self._states, self._step = {engine: engine.new_state()}, None
            if step is None or step is not self._step:
                count = len(inputs["pixels"])
                step = engine.run_gradually([Span(self._states[engine], 0, [0] * count, count, inputs)])
            self._step = None  # unknown if this is interrupted
            try:
                done = next(step)
                while time.perf_counter() < deadline:
                    done = next(step)
            except StopIteration as end:
                return end.value
            self._step = step
            return done

        while not isinstance(result := self._runner.with_fallback(piece), dict):
            yield result
        if not all(np.isfinite(rows).all() for rows in result.values()):
            raise BackendError("the picture's encoding is NaN or infinite: the projector file is damaged")
        return self.projector.decoder_inputs(tile, result)

    def close(self) -> None:
        with self._runner.lock:
            self._states, self._step = {}, None
            self._runner.close()
