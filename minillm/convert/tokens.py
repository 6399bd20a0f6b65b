"""A token as it is converted, and the stages of a tokenizer.json."""

from typing import Any, NamedTuple

from gguf import TokenType


class Token(NamedTuple):
    text: str
    type: int = TokenType.NORMAL
    score: float = 0.0


def steps_of(stage: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    """A stage is nothing, one step, or a sequence of steps."""
    return list(stage.get(sequence_key, [stage])) if stage else []
