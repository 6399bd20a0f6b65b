"""The folder of saved prompts. It holds users' text, so it is private, bounded, and emptied with their conversations.

An entry is a part of what a sequence keeps for one page of tokens. Its file has a header, a checksum, the tokens'
content keys and the bytes. Entries form a tree, since each is named after all the tokens before it and its own.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from minillm.storage import atomic, cache_folder, gib_variable, remove_abandoned

HEADER = b"minillm-prompt 1"  # ends in the format's version
RUN = "run"  # the scope whose entries belong to conversations
KEY_BYTES = 8
_CHECKSUM_BYTES, _COUNT_BYTES = 16, 2
_SPARE_BYTES = 2 << 30  # of the disk, left for others
_READ_BYTES = 256 << 10  # at once, so that the checksum finds them in the CPU's cache


def bound() -> int:
    return gib_variable("MINILLM_PROMPTS_GIB", 8, "prompts")


def folder() -> Path:
    return cache_folder() / "prompts"


def extended(prefix: str, keys: bytes) -> str:
    """The hash of a prefix and then more tokens."""
    return hashlib.sha256(prefix.encode() + keys).hexdigest()[:32]


class Entry(NamedTuple):
    scope: str
    before: str  # the hash of the earlier pages' tokens
    after: str  # and with its own
    part: str  # the number of a pool of pages, or "memory"
    model: str  # the hash of everything else that its bytes depend on

    @property
    def path(self) -> Path:
        return folder() / "-".join(self)

    def keys(self) -> bytes:
        """Of its tokens; or none if it is damaged."""
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(len(HEADER) + _CHECKSUM_BYTES)
            keys = file.read(KEY_BYTES * int.from_bytes(file.read(_COUNT_BYTES), "little"))
            if extended(self.before, keys) == self.after:
                return keys
        self.remove()
        return b""

    def read(self, keys: bytes, out: memoryview) -> bool:
        """Whether `out` now holds what was written. If not, the entry is removed."""
        digest, counted = self._digest(), _counted(keys)
        with suppress(OSError), self.path.open("rb") as file:
            head = file.read(len(HEADER) + _CHECKSUM_BYTES + len(counted))
            for start in range(0, len(out), _READ_BYTES):
                piece = out[start : start + _READ_BYTES]
                digest.update(piece[: file.readinto(piece)])
            if head == HEADER + digest.digest() + counted and not file.read(1) and file.tell() == len(head) + len(out):
                return True
        self.remove()
        return False

    def write(self, keys: bytes, data: memoryview) -> None:
        (digest := self._digest()).update(data)
        with atomic(self.path) as temporary:
            temporary.touch(0o600)
            with temporary.open("wb") as file:
                file.writelines([HEADER, digest.digest(), _counted(keys), data])

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _digest(self) -> xxhash.xxh3_128:
        return xxhash.xxh3_128(self.path.name.encode())


class Piece(NamedTuple):
    """An entry that should exist."""

    entry: Entry
    keys: bytes
    size: int
    data: Callable[[], memoryview]


def entries() -> set[Entry]:
    with suppress(OSError):
        names = (name.split("-") for name in os.listdir(folder()))
        return {Entry(*name) for name in names if len(name) == len(Entry._fields)}
    return set()


def keep(pieces: Sequence[Piece]) -> list[Piece]:
    """Write those that are missing, in order and as far as there is room. Returns the ones that it wrote."""
    _make_folder()
    remove_abandoned(folder())
    room, fitting = bound(), list[Piece]()
    for piece in pieces:
        if (size := len(HEADER) + _CHECKSUM_BYTES + len(_counted(piece.keys)) + piece.size) > room:
            break
        room, fitting = room - size, [*fitting, piece]
    known = entries()
    _trim(known - {piece.entry for piece in fitting}, room)
    now, written = time.time_ns(), []
    for index, piece in enumerate(fitting):
        if piece.entry not in known:
            if shutil.disk_usage(folder()).free < piece.size + _SPARE_BYTES:
                break
            piece.entry.write(piece.keys, piece.data())
            written.append(piece)
        # Later pages seem older, so that they go first. They would be useless without the earlier ones.
        with suppress(FileNotFoundError):
            os.utime(piece.entry.path, ns=(now, now - index * 1000))
    return written


def hold(conversation_id: str, held: Iterable[Entry]) -> None:
    """Note that these entries have a conversation's text."""
    if names := {entry.path.name for entry in held} - _names_in(record := _record(conversation_id)):
        with suppress(OSError):
            _make_folder()
            record.touch(0o600)
            with record.open("a") as file:
                file.write("".join(f"{name}\n" for name in names))


def forget(conversation_ids: Collection[str], unheld_too: bool = False) -> None:
    """Remove these conversations' entries, but for those whose text another conversation has as well."""
    records = {*map(_record, conversation_ids)}
    names = {name for record in records for name in _names_in(record)}
    if names or unheld_too:
        remove_abandoned(folder())
        kept = {name for record in {*folder().glob("*.held")} - records for name in _names_in(record)}
        for entry in entries():
            if (name := entry.path.name) not in kept and (name in names or (unheld_too and entry.scope == RUN)):
                entry.path.unlink(missing_ok=True)
    for record in filter(os.path.exists, records):
        record.unlink(missing_ok=True)


def _record(conversation_id: str) -> Path:
    return folder() / f"{conversation_id}.held"


def _names_in(record: Path) -> set[str]:
    with suppress(OSError):
        return set(record.read_text("ascii", "replace").split())
    return set()


def _make_folder() -> None:
    folder().mkdir(0o700, parents=True, exist_ok=True)
    folder().chmod(0o700)  # fails if it is another user's


def _trim(others: set[Entry], room: int) -> None:
    """Remove the least recently used, until the rest take no more than `room` bytes."""
    statuses = {}
    for entry in others:
        with suppress(OSError):
            statuses[entry] = entry.path.stat()
    for entry in sorted(statuses, key=lambda entry: -statuses[entry].st_mtime_ns):
        if (room := room - statuses[entry].st_size) < 0:
            entry.remove()


def _counted(keys: bytes) -> bytes:
    return (len(keys) // KEY_BYTES).to_bytes(_COUNT_BYTES, "little") + keys
