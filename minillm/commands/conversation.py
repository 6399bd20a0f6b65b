"""A conversation, and the JSON file that it is saved as."""

import io
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.images.messages import Reader, as_openai, pictures_of, texts_of, with_images
from minillm.images.picture import Picture
from minillm.storage import atomic
from minillm.text.files import read_text

Message = dict[str, Any]

_FORMAT = "minillm-conversation"
_VERSIONS = (1, 2)  # The second has images, and is written only for them, so that older releases read the rest.
_OPENING = f'{{\n  "format": "{_FORMAT}",\n  "version": 2,'.encode()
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

    def then(self, role: str, content: str | list[dict[str, Any]], **fields: str) -> "Conversation":
        return self._replace(turns=(*self.turns, {"role": role, "content": content, **fields}))

    def before(self, index: int) -> "Conversation":
        """What was dropped to make room for the later turns may fit again."""
        return Conversation(self.system, self.turns[:index])


class Setup(NamedTuple):
    """What a conversation was held with. The fields are those of its file."""

    model: str
    lora: Sequence[str] = ()  # each NAME:SCALE
    context: int | None = None
    chat_template: str | None = None
    mmproj: str | None = None


def excerpt(message: Message) -> str:
    """One short line. A question comes after its files, so a long message shows both of its ends."""
    content = message.get("content")
    words = " ".join(["[image]"] * len(pictures_of(content)) + " ".join(texts_of(content)).split())
    return words if len(words) <= 70 else f"{words[:30]} ... {words[-35:]}"


def _stored_image(source: Any, name: str) -> Picture:
    """A conversation may have come from anyone, so it never names a file to open."""
    return Picture.from_base64(source if isinstance(source, str) else "", name)


def read(path: Path, read_image: Reader = _stored_image) -> tuple[Conversation, Setup]:
    """Other programs' messages load too: a list of them, or a request's body."""
    stored = _read_json(path)
    ours = _is_ours(stored, path)
    messages = stored.get("messages") if isinstance(stored, dict) else stored
    if not isinstance(messages, list):
        raise InputError(f'{path} is not a conversation: it has no list of "messages"')
    checked = tuple(_checked(each, f"message {at} of {path}", read_image) for at, each in enumerate(messages, 1))
    start = int(bool(checked) and checked[0]["role"] in ("system", "developer"))
    return Conversation(checked[:start], checked[start:]), _setup(stored, path) if ours else Setup("")


def _setup(stored: dict[str, Any], path: Path) -> Setup:
    match setup := Setup("")._replace(**{name: stored[name] for name in Setup._fields if name in stored}):
        case Setup(str(), [*lora], int() | None, str() | None, str() | None) if all(
            isinstance(each, str) for each in lora
        ):
            return setup
    raise InputError(f"{path} is damaged: one of its fields {', '.join(Setup._fields)} has the wrong type")


def save(conversation: Conversation, path: Path, setup: Setup) -> None:
    """Only an empty file, or a conversation that this version could have saved, is replaced."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_saved(path))):
        raise InputError(f"{path} exists and is not a saved conversation, so it stays; move it, or use another name")
    write_private(path, encoded(conversation, setup))


def encoded(conversation: Conversation, setup: Setup) -> bytes:
    given = {name: value for name, value in setup._asdict().items() if value or value == 0}
    version = _VERSIONS[any(pictures_of(message.get("content")) for message in conversation.turns)]
    messages = [*conversation.system, *map(as_openai, conversation.turns)]
    stored = {"format": _FORMAT, "version": version, **given, "messages": messages}
    return json.dumps(stored, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_private(path: Path, data: bytes) -> None:
    with atomic(path.resolve()) as temporary:  # through a link, and not over it
        temporary.touch(0o600)  # what people type is private
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def _is_saved(path: Path) -> bool:
    try:
        stored = _read_json(path)
    except InputError:
        return False
    return _is_ours(stored, path)


def _read_json(path: Path) -> Any:
    with path.open("rb") if path.is_file() else io.BytesIO() as file:
        has_images = file.read(len(_OPENING)) == _OPENING  # and then any size that was saved must open
    text = read_text(path.absolute(), math.inf if has_images else _LONGEST)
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
    if ours and stored.get("version") not in _VERSIONS:
        raise InputError(
            f"{path} is a conversation of version {stored.get('version')!r}, and this minillm reads version "
            f"{_VERSIONS[-1]} and older; upgrade minillm"
        )
    return ours


def _checked(message: Any, name: str, read_image: Reader) -> Message:
    """Parts of text are joined. Every other field is kept as it is."""
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f'{name} needs a "role", one of {", ".join(_ROLES)}')
    if (seeing := with_images(message, name, read_image)) is not message:
        return seeing
    match message.get("content"):
        case str():
            return message
        case None if message["role"] == "assistant" and message.get("tool_calls"):
            return message
        case [*parts] if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return message | {"content": "\n".join(part["text"] for part in parts)}
    raise InputError(f'{name} needs a "content" that is text, or parts of text and images')
