"""Dropping a conversation's oldest messages, for the clients that expect it."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from minillm.errors import ContextError
from minillm.runtime.chat import Turn
from minillm.server.protocol import Json

_MOST_ROOM = 1024  # tokens, kept free for the answer


class Fitted(NamedTuple):
    turn: Turn
    messages: list[Json]
    cut: str = ""  # for the log


def fit(messages: list[Json], prepare: Callable[[list[Json]], Turn], context: int, truncate: bool) -> Fitted:
    """System messages and the user's last are always kept, and a tool's call goes or stays with its result."""

    def attempt(kept: list[Json]) -> Turn | None:
        try:
            turn = prepare(kept)
        except ContextError:
            return None
        limit = turn.settings.max_tokens
        room = min(context // 8, _MOST_ROOM, limit if limit >= 0 else context)
        return turn if len(turn.prompt) + max(room, 1) <= context else None

    if not (truncate and (starts := _starts(messages))):
        return Fitted(prepare(messages), messages)
    if turn := attempt(messages):
        return Fitted(turn, messages)
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: bool(attempt(_kept(messages, start))))
    kept = _kept(messages, _steady(messages, starts, starts[first], context))
    return Fitted(prepare(kept), kept, f"dropped {len(messages) - len(kept)} of {len(messages)} messages")


def _starts(messages: list[Json]) -> list[int]:
    """Where the kept part may begin: at a user's message, or at a round of tools since the last one."""
    roles = [message["role"] for message in messages]
    questions = [at for at, role in enumerate(roles) if role == "user"]
    rounds = [at for at in range(max(questions, default=0) + 1, len(roles)) if roles[at] == "assistant"]
    opening = next((at for at, role in enumerate(roles) if role != "system"), 0)
    return [at for at in questions if at > opening] + rounds[1:]


def _kept(messages: list[Json], start: int) -> list[Json]:
    question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [each for at, each in enumerate(messages) if at >= start or at == question or each["role"] == "system"]


def _steady(messages: list[Json], starts: list[int], least: int, context: int) -> int:
    """The cut moves in jumps of about an eighth of the context, since all that follows it is then computed again."""
    texts = (f"{each.get('content') or ''}{each.get('tool_calls') or ''}" for each in messages)
    offsets = [0, *accumulate(len(text.encode()) for text in texts)]
    jump = max(1, context // 2)  # bytes
    marks = (at for before, at in pairwise([0, *starts]) if offsets[at] // jump > offsets[before] // jump)
    return next((at for at in marks if at >= least), least)
