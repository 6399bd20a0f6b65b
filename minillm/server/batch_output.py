"""A batch's output file, which is also its record of what is done.

Each record's id holds the format's version, the run that made it, and a hash of its input line.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from minillm.errors import InputError
from minillm.server.batch_identity import Run
from minillm.server.protocol import Json
from minillm.storage import atomic, lock_path
from minillm.text.files import decode

_ID = re.compile(
    r"batch_req_minillm(?:1_(?P<hash>[0-9a-f]{8})"
    r"|2_(?P<model>[0-9a-f]{16})_(?P<flags>[0-9a-f]{16})_n(?P<n>-1|[0-9]+)_c(?P<c>[0-9]+))_(?P<key>[0-9a-f]{16})"
)
_OPENING = '{"id":"batch_req_minillm'
_HEAD_BYTES = 64  # are enough to refuse another kind of file, whose first line may be huge


class Stored(NamedTuple):
    """An answer that is in the file."""

    run: Run | str  # format 1 had one hash, of the model file's name and size and of most flags
    custom_id: Any
    choices: int  # 0 for vectors and scores
    is_cut: bool  # by a limit on tokens
    generated_tokens: int
    total_tokens: int


Kept = Mapping[int, tuple[int, Any]]  # by an answer's stored key: the key and the custom_id that its line has now
Output = Callable[[int, Any, Json | None, Json | None], None]  # takes a key, a custom_id, and a body or an error


@contextmanager
def open_output(path: Path, run: Run, choose: Callable[[dict[int, Stored]], Kept]) -> Iterator[Output]:
    """The answers that `choose` picks stay. The rest, errors and a half-written record go, to be tried again."""
    if str(path) == "-":
        yield partial(_write, partial(_send, sys.stdout.buffer), run)
        return
    with locked(path):
        if path.is_file():
            stored, is_clean = _survey(path)
            kept = choose(stored)
            same = (each.run == run and kept.get(key) == (key, each.custom_id) for key, each in stored.items())
            if not (is_clean and all(same)):
                _rewrite(path, run, kept)
        with path.open("ab") as stream:
            yield partial(_write, partial(append if path.is_file() else _send, stream), run)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Against a second batch with the same output."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(lock_path(path), timeout=0))
        except Timeout:
            raise InputError(f"another minillm batch is writing {path}; wait for it, or stop it") from None
        except OSError:  # a cache that cannot be written costs only this guard
            pass
        yield


def append(stream: BinaryIO, data: bytes) -> None:
    """A program that saves the file meanwhile replaces it or cuts it back, and answers would be lost unnoticed."""
    path, own = Path(stream.name), os.fstat(stream.fileno())
    if not (path.exists() and os.path.samestat(own, path.stat()) and own.st_size == stream.tell()):
        raise InputError(f"{path} was changed while the batch was writing it; run the batch again to go on")
    _send(stream, data)


def _send(stream: BinaryIO, data: bytes) -> None:
    stream.write(data)
    stream.flush()


def _write(
    send: Callable[[bytes], None], run: Run, key: int, custom_id: Any, body: Json | None, error: Json | None
) -> None:
    identity = _identity(run, key)
    response = body and {"status_code": 200, "request_id": identity, "body": body}
    send(_line({"id": identity, "custom_id": custom_id, "response": response, "error": error}))


def _identity(run: Run, key: int) -> str:
    return f"batch_req_minillm2_{run.model}_{run.flags}_n{run.max_tokens}_c{run.context}_{key:016x}"


def _line(record: Json) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _survey(path: Path) -> tuple[dict[int, Stored], bool]:
    """Its answers by their keys, and whether it holds only those, each on a line that ends as a new one would."""
    stored, size = dict[int, Stored](), 0
    for key, answer, _, line in _answers(path):
        if stored.setdefault(key, answer) is not answer:
            raise InputError(f"{path} holds a second answer to the line of {answer.custom_id!r:.100}; delete one")
        size += len(line) * line.endswith(b"}\n")
    return stored, size == path.stat().st_size


def _rewrite(path: Path, run: Run, kept: Kept) -> None:
    with atomic(path.resolve()) as temporary, temporary.open("wb") as stream:
        temporary.chmod(path.stat().st_mode)
        for key, _, record, _ in _answers(path):
            if key in kept:
                record["id"] = record["response"]["request_id"] = _identity(run, kept[key][0])
                stream.write(_line(record | {"custom_id": kept[key][1]}))


def _answers(path: Path) -> Iterator[tuple[int, Stored, Json, bytes]]:
    """Only the last line can be one that a stop left half written. Any other that is not a record is the user's."""
    unreadable = 0
    with path.open("rb") as stream:
        for number, head in enumerate(iter(lambda: stream.readline(_HEAD_BYTES), b""), 1):
            opening = "".join(next(decode([head], f"line {number} of {path}"), "").split())
            if not _OPENING.startswith(opening[: len(_OPENING)]):
                raise _foreign(path, number)
            line = head if head.endswith(b"\n") else head + stream.readline()
            if not line.strip():
                continue
            if unreadable:
                raise _foreign(path, unreadable)
            try:
                record = json.loads("".join(decode([line], str(path))))
                if record["error"] is None:
                    yield *_stored(record), record, line
            except json.JSONDecodeError as error:
                if error.msg == "Extra data":  # whole records, run together
                    raise _foreign(path, number) from None
                unreadable = number
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise _foreign(path, number) from None


def _stored(record: Json) -> tuple[int, Stored]:
    if not (found := _ID.fullmatch(record["id"])):
        raise ValueError("the id is of no known format")
    run = found["hash"] or Run(found["model"], found["flags"], int(found["n"]), int(found["c"]))
    body = record["response"]["body"]
    endings = [choice["finish_reason"] for choice in body.get("choices", ())] or [body.get("status")]
    usage, is_cut = body["usage"], not {"length", "incomplete"}.isdisjoint(endings)
    counts = int(usage.get("completion_tokens", usage.get("output_tokens", 0))), int(usage["total_tokens"])
    return int(found["key"], 16), Stored(run, record["custom_id"], sum(map(bool, endings)), is_cut, *counts)


def _foreign(path: Path, number: int) -> InputError:
    return InputError(
        f"{path} exists, and its line {number} is not the output of minillm batch, so it stays; "
        "give another -o, or remove that line"
    )
