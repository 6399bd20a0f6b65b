"""A conversation, and the JSON file that it is saved as."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from minillm.commands.terminal import note
from minillm.errors import InputError
from minillm.storage import atomic, data_folder
from minillm.text.files import read_text

Message = dict[str, Any]

_FORMAT, _VERSION = "minillm-conversation", 1
_ROLES = ("system", "developer", "user", "assistant", "tool")
_LONGEST = 1 << 26  # characters: a million lines of talk, and a bound on what a wrong file costs


class Conversation(NamedTuple):
    system: tuple[Message, ...] = ()  # one message or none
    turns: tuple[Message, ...] = ()
    first: int = 0  # of the turns that the model sees; the earlier ones did not fit, but are still saved

    @property
    def questions(self) -> list[int]:
        """Where each exchange starts."""
        return [index for index, message in enumerate(self.turns) if message["role"] == "user"]

    @property
    def seen(self) -> list[Message]:
        return [*self.system, *self.turns[self.first :]]

    def with_system(self, text: str) -> "Conversation":
        return self._replace(system=({"role": "system", "content": text},))

    def then(self, role: str, content: str, **fields: str) -> "Conversation":
        return self._replace(turns=(*self.turns, {"role": role, "content": content, **fields}))

    def before(self, index: int) -> "Conversation":
        return Conversation(self.system, self.turns[:index], self.first if self.first < index else 0)


def excerpt(message: Message) -> str:
    """One short line. A question comes after its files, so a long message shows both of its ends."""
    words = " ".join((message.get("content") or "").split())
    return words if len(words) <= 70 else f"{words[:30]} ... {words[-35:]}"


def remember(conversation: Conversation, model: str) -> bool:
    """Keep it for `--continue`. A failure is only a warning."""
    try:
        save(conversation, _last_path(), model)
    except (InputError, OSError) as error:
        cause = f"{_last_path()}: {error.strerror}" if isinstance(error, OSError) else error
        note(f"warning: --continue will not have this conversation: {cause}")
        return False
    return True


def last() -> Conversation:
    if not _last_path().exists():
        raise InputError("there is no conversation to continue yet; leave out --continue to start one")
    try:
        return load(_last_path())
    except InputError as error:
        raise InputError(f"{error}. To start afresh, move that file away and leave out --continue") from None


def _last_path() -> Path:
    return data_folder() / "last-conversation.json"


def load(path: Path) -> Conversation:
    """Other programs' messages load too: a list of them, or a request's body."""
    stored = _read_json(path)
    _is_ours(stored, path)
    messages = stored.get("messages") if isinstance(stored, dict) else stored
    if not isinstance(messages, list):
        raise InputError(f'{path} is not a conversation: it has no list of "messages"')
    checked = tuple(_checked(message, f"message {number} of {path}") for number, message in enumerate(messages, 1))
    start = int(bool(checked) and checked[0]["role"] in ("system", "developer"))
    return Conversation(checked[:start], checked[start:])


def save(conversation: Conversation, path: Path, model: str) -> None:
    """Only an empty file, or a conversation that this version could have saved, is replaced."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_saved(path))):
        raise InputError(f"{path} exists and is not a saved conversation, so it stays; move it, or use another name")
    messages = [*conversation.system, *conversation.turns]
    stored = {"format": _FORMAT, "version": _VERSION, "model": model, "messages": messages}
    with atomic(path.resolve()) as temporary:  # through a link, and not over it
        temporary.touch(0o600)  # what people type is private
        with temporary.open("wb") as file:
            file.write(json.dumps(stored, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _is_saved(path: Path) -> bool:
    try:
        stored = _read_json(path)
    except InputError:
        return False
    return _is_ours(stored, path)


def _read_json(path: Path) -> Any:
    text = read_text(path.absolute(), _LONGEST)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not valid JSON ({error.msg})" if text.strip() else "it is empty"
    except (RecursionError, ValueError):
        cause = "its JSON is nested too deeply, or has too long a number"
    raise InputError(f"{path} is not a conversation: {cause}")


def _is_ours(stored: Any, path: Path) -> bool:
    """Another version's file is refused, since it may hold what this one would lose."""
    ours = isinstance(stored, dict) and stored.get("format") == _FORMAT
    if ours and stored.get("version") != _VERSION:
        raise InputError(
            f"{path} is a conversation of version {stored.get('version')!r}, and this minillm reads version "
            f"{_VERSION}; upgrade minillm"
        )
    return ours


def _checked(message: Any, name: str) -> Message:
    """Parts of text are joined. Every other field is kept as it is."""
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f'{name} needs a "role", one of {", ".join(_ROLES)}')
    match message.get("content"):
        case str():
            return message
        case None if message["role"] == "assistant" and message.get("tool_calls"):
            return message
        case [*parts] if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return message | {"content": "\n".join(part["text"] for part in parts)}
    raise InputError(f'{name} needs a "content" that is text')
