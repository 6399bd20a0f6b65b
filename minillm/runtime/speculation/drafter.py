"""What every source of guesses offers."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from minillm.runtime.request import Request
from minillm.runtime.sequence import Sequence

_COMMON_TOKENS = 32768


def scored_tokens(vocabulary: int) -> int:
    """Low ids are the frequent ones. Scoring the rest costs a drafter more than it earns."""
    return min(vocabulary, max(_COMMON_TOKENS, vocabulary // 3))


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if those before it are


class Drafter(Protocol):
    def guesses(self, request: Request, sequence: Sequence, /) -> Iterator[Guess]:
        """The tokens after the request's history, each worked out only when it is asked for."""


class Calibration:
    """Learns how often a model's guess is right, for each degree of firmness."""

    def __init__(self) -> None:
        self._chances = [0.35, 0.55, 0.6, 0.75, 0.8, 0.95]  # as SmolLM2-135M guesses for the 1.7B

    def _level(self, firmness: float) -> int:
        return 0 if firmness <= 0 else 1 + min(int(4 * firmness + 0.1), 4)

    def chance(self, firmness: float) -> float:
        return self._chances[self._level(firmness)]

    def learn(self, guessed: list[tuple[int, float]], came: list[int]) -> None:
        """From guessed tokens with their firmness, up to the first that was wrong."""
        for (guess, firmness), token in zip(guessed, came, strict=False):
            self._chances[self._level(firmness)] += 0.03 * ((guess == token) - self.chance(firmness))
            if guess != token:
                break
