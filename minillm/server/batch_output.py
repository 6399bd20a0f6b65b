"""A batch's output file, which is also its record of what is done.

Each record's id holds the format's version, a hash of the model and its settings, and a hash of its input line.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from minillm.errors import InputError
from minillm.server.protocol import Json
from minillm.storage import atomic, lock_path

_START = "batch_req_minillm1_"
_RECORD = re.compile(rb'\{"id": "%s(\w{8})_(\w{16})", ' % _START.encode())
_SUCCEEDED = b', "error": null}\n'
_HEAD_BYTES = 64


class Output:
    def __init__(self, stream: BinaryIO, run: str, done: Set[int]) -> None:
        self._stream, self._run, self.done = stream, run, done

    def write(self, key: int, custom_id: object, body: Json | None, error: Json | None = None) -> None:
        identity = f"{_START}{self._run}_{key:016x}"
        response = body and {"status_code": 200, "request_id": identity, "body": body}
        record = {"id": identity, "custom_id": custom_id, "response": response, "error": error}
        self._stream.write(json.dumps(record).encode() + b"\n")
        self._stream.flush()


@contextmanager
def open_output(path: Path, run: str, input_keys: Callable[[], Set[int] | None]) -> Iterator[Output]:
    """Answers already there are kept. Errors, and a record that was cut short, are removed to be tried again."""
    if str(path) == "-":
        yield Output(sys.stdout.buffer, run, set())
        return
    with _alone(path):
        done, is_clean = _survey(path, run) if path.is_file() else (set(), True)
        if done and (keys := input_keys()) is not None and not done <= keys:
            raise InputError(f"{path} holds answers to lines that this input lacks; {_remedy(path)}")
        if not is_clean:
            with atomic(path.resolve()) as temporary, temporary.open("wb") as kept, path.open("rb") as old:
                kept.writelines(line for line in old if line.endswith(_SUCCEEDED))
                temporary.chmod(path.stat().st_mode)
        with path.open("ab") as stream:
            yield Output(stream, run, done)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock = FileLock(lock_path(path), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another minillm batch is writing {path}; wait for it, or stop it") from None
    except OSError:  # a cache that cannot be written costs only this guard
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            lock.release()


def _survey(path: Path, run: str) -> tuple[set[int], bool]:
    """The keys of its answers, and whether it has nothing else."""
    done, is_clean = set(), True
    with path.open("rb") as stream:
        while head := stream.readline(_HEAD_BYTES):
            whole_head = f'{{"id": "{_START}{run}_{0:016}", '.encode()
            if not (found := _RECORD.match(head + whole_head[len(head) :])):
                raise InputError(f"{path} exists and is not the output of minillm batch, so it stays; give another -o")
            if found[1].decode() != run:
                raise InputError(f"{path} holds answers from another model or other flags; {_remedy(path)}")
            if (head + stream.readline()).endswith(_SUCCEEDED):
                done.add(int(found[2], 16))
            else:
                is_clean = False
    return done, is_clean


def _remedy(path: Path) -> str:
    return f"give another -o, or delete {path} to start again"
