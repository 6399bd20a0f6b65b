"""What a prompt holds, and so what decides whether two prompts share a prefix."""

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, NamedTuple

from numpy.typing import NDArray


@dataclass(frozen=True)
class Chunk:
    """A run of tokens that brings inputs of its own, as an image does. Its key stands for their content."""

    start: int
    stop: int
    key: Hashable
    inputs: Mapping[str, NDArray[Any]] = field(compare=False)
    causal: bool = True  # or else it is computed in one step, or not at all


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
