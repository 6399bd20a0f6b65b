"""What a prompt holds, and so what decides whether two prompts share a prefix."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chunk:
    """A run of tokens that brings inputs of its own, as an image does. Its key stands for their content."""

    start: int
    stop: int
    key: str | bytes | int  # the same in every process
    inputs: Mapping[str, NDArray[Any]] = field(compare=False)
    causal: bool = True  # or else it is computed in one step, or not at all
    grid: tuple[int, int] | None = None  # its rows and columns, where those are its tokens' positions


def positions(chunks: tuple[Chunk, ...], start: int, stop: int) -> dict[str, NDArray[np.integer]]:
    """The inputs that place a span, which lies within a chunk or between two. A grid takes up only its longer side."""
    saved = 0
    for chunk in chunks:
        if chunk.grid and chunk.stop <= start:
            saved += chunk.stop - chunk.start - max(chunk.grid)
        elif chunk.grid and chunk.start <= start:
            row, column = np.divmod(np.arange(start, stop) - chunk.start, chunk.grid[1])
            first = chunk.start - saved
            return {"position": np.full(stop - start, first), "row": first + row, "column": first + column}
    return {"position": np.arange(start, stop) - saved} if saved else {}


class Prompt(NamedTuple):
    tokens: list[int]
    chunks: tuple[Chunk, ...] = ()  # in order
    owner: int | None = None  # only one owner's prompts share prefixes, since reuse reveals a prompt

    def common_length(self, other: "Prompt") -> int:
        if self.owner != other.owner:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        length = next(compress(count(), map(operator.ne, self.tokens, other.tokens)), length)
        return min([length, *(chunk.start for chunk in {*self.chunks} ^ {*other.chunks})])

    def content_keys(self) -> bytes:
        """Eight bytes for each token. Two prompts of one owner have as many keys in common as `common_length` says."""
        keys = np.array(self.tokens, "<u8")
        for chunk in self.chunks:
            content = repr([chunk.start, chunk.stop, chunk.key, chunk.causal])
            keys[chunk.start : chunk.stop] ^= np.uint64(xxhash.xxh3_64_intdigest(content.encode()))
        return keys.tobytes()
