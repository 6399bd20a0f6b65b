"""The conversations that `run` keeps in the data folder, each in a file of its own."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from minillm.commands.conversation import Conversation, Setup, encoded, read, write_private
from minillm.commands.terminal import note
from minillm.errors import InputError
from minillm.runtime.prompt_store import Entry, forget, hold
from minillm.storage import data_folder

MOST_ONE_OFFS = 100
_LOCK_SECONDS = 5


def _folder() -> Path:
    return data_folder() / "conversations"


def _one_offs() -> Path:
    """Questions that were never continued lie apart, so that the oldest are found without reading any."""
    return _folder() / "one-off"


def _unnamed() -> Path:
    """Earlier releases kept one conversation, here. It gets an id when it is continued."""
    return data_folder() / "last-conversation.json"


def _new_name() -> str:
    return f"{os.urandom(4).hex()}.json"


def is_one_off(path: Path) -> bool:
    return path.parent == _one_offs()


def _newest_first(paths: list[Path]) -> list[Path]:
    times = {}
    for path in paths:
        with suppress(FileNotFoundError):  # another process may move or delete one at any time
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def stored_paths() -> list[Path]:
    """The newest comes first. A file's stem is its conversation's id."""
    return _newest_first([*_folder().glob("*.json"), *_one_offs().glob("*.json"), _unnamed()])


def find(conversation_id: str | None) -> Path:
    """With no id, the newest."""
    if path := next((path for path in stored_paths() if conversation_id in (None, path.stem)), None):
        return path
    if conversation_id is None:
        raise InputError("there is no conversation to continue yet; leave out --continue to start one")
    raise InputError(f"no conversation has the id {conversation_id!r}; `minillm conversations` lists them")


def complete_id(incomplete: str) -> list[str]:
    return [path.stem for path in stored_paths() if path.stem.startswith(incomplete)]


class ConversationFile:
    """Where one conversation is kept. It never replaces what another process wrote there."""

    def __init__(self, one_off: bool = False) -> None:
        self.path = (_one_offs() if one_off else _folder()) / _new_name()
        self.failure: str | None = None  # why the last save failed
        self._known: bytes | None = None  # what the file held when this process last read or wrote it
        self._wanted: bytes | None = None  # what it should hold; None for no file
        self._prompts: set[Entry] = set()  # the saved prompts that have its text

    def open(self, path: Path) -> tuple[Conversation, Setup]:
        self.path = path
        self._known = self._wanted = path.read_bytes()
        try:
            return read(path)
        except InputError as error:
            raise InputError(f"{error}. `minillm conversations` lists the others, and can delete this one") from None

    def save(self, conversation: Conversation, setup: Setup, prompts: Callable[[], Iterable[Entry]] = set) -> None:
        """A conversation with no messages has no file. `prompts` waits for those that are being saved for it."""
        self._wanted = encoded(conversation, setup) if conversation.turns else None
        self.flush()
        self._prompts.update(prompts())
        if self._known:
            hold(self.path.stem, self._prompts)
            if is_one_off(self.path):
                _drop_old_one_offs(self.path)

    def flush(self) -> None:
        """Write what is not yet written. A failure is kept in `failure`, and the next call tries again."""
        self.failure = None
        if self._wanted != self._known:
            try:
                forked = self._write()
            except OSError as error:
                self.failure = f"{error.filename}: {error.strerror}" if error.filename else str(error)
                return
            if forked:
                note(f"This conversation also went on elsewhere, so both are kept; this one is now {self.path.stem}.")

    def _write(self) -> bool:
        """Returns whether it took a new id, because another process has changed the file."""
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        forked = False
        if self._known is not None:
            from filelock import FileLock  # slow to import, and a new file needs no lock

            with FileLock(_folder() / ".lock", _LOCK_SECONDS):
                forked = self._replace()
        elif self._wanted:
            write_private(self.path, self._wanted)
        self._known = self._wanted
        return forked

    def _replace(self) -> bool:
        source = self.path
        target = _folder() / (_new_name() if source == _unnamed() or not self._wanted else source.name)
        if forked := _bytes(target) not in (None, self._known, self._wanted):
            target = target.with_name(_new_name())
        if self._wanted:
            write_private(target, self._wanted)
        self.path = target
        if target != source and _bytes(source) == self._known:
            source.unlink(missing_ok=True)
            if not self._wanted:
                forget([source.stem])
                self._prompts.clear()
        return forked


def _drop_old_one_offs(newest: Path) -> None:
    others = [path for path in _one_offs().glob("*.json") if path != newest]
    for path in _newest_first(others)[MOST_ONE_OFFS - 1 :]:
        with suppress(OSError):
            path.unlink()
            forget([path.stem])


def _bytes(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None
