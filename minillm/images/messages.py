"""The images in a conversation. Past this module each is a part of its message: {"type": "image", "image": Picture}."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minillm.errors import InputError
from minillm.images.picture import Picture

Reader = Callable[[Any, str], Any]  # takes what a message has for an image, and a name for errors
_TYPES = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path")  # where transformers and OpenAI put it
_UNSEEN = ("video", "video_url", "audio", "audio_url", "input_audio")


def read_images(messages: Any, read: Reader = Picture.of) -> Any:
    """What is no list of messages is left for the chat template to refuse."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        return messages
    return [with_images(message, f"message {number}", read) for number, message in enumerate(messages, 1)]


def with_images(message: Any, name: str, read: Reader) -> Any:
    """Those under "images" go before the content."""
    if not isinstance(message, Mapping):
        return message
    images, content = message.get("images"), message.get("content")
    if not isinstance(images, list | tuple | None):
        raise InputError(f'the "images" of {name} must be a list')
    own = content if isinstance(content, list | tuple) else [content]
    own = [{"type": "text", "text": content}] * bool(content) if isinstance(content, str | None) else own
    parts, count = [*({"type": "image", "image": each} for each in images or ()), *own], 0
    for at, part in enumerate(parts):
        if (kind := _kind(part)) in _UNSEEN:  # a template would write its marker, with nothing behind it
            raise InputError(f"{name} has a part of the type {kind}, and minillm takes no audio or video")
        if kind in _TYPES:
            source, count = next((part[key] for key in _SOURCES if part.get(key) is not None), None), count + 1
            source = source.get("url") if isinstance(source, Mapping) else source
            parts[at] = {"type": "image", "image": read(source, f"image {count} of {name}")}
    if not count:
        return message
    if message.get("role") in ("system", "developer", "assistant"):
        raise InputError(f"{name} has an image, which only the user's messages and tools' results can")
    if not all(_is_image(part) or (isinstance(part, Mapping) and isinstance(part.get("text"), str)) for part in parts):
        raise InputError(f"{name} has a part that is neither text nor an image")
    parts = [part if _is_image(part) else {"type": "text", "text": part["text"]} for part in parts]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def _kind(part: Any) -> Any:
    """Some templates know a part that has no type by its key."""
    if not isinstance(part, Mapping):
        return None
    return part.get("type") or next((key for key in (*_TYPES, *_UNSEEN) if key in part), None)


def take_pictures(messages: Any) -> tuple[Any, list[Picture]]:
    """The messages with nothing in their image parts, and what was there. No file is opened."""
    pictures = []

    def take(source: Any, name: str) -> None:
        if not isinstance(source, Picture):
            raise InputError(f"{name} must be given as the image's own bytes")
        pictures.append(source)

    return read_images(messages, take), pictures


def as_openai(message: dict[str, Any]) -> dict[str, Any]:
    """Each picture as a `data:` URL of its file's own bytes."""
    if not pictures_of(parts := message.get("content", "")):
        return message
    written = (
        {"type": "image_url", "image_url": {"url": part["image"].data_url()}} if _is_image(part) else part
        for part in parts
    )
    return message | {"content": list(written)}


def texts_of(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [{"text": content}]
    return [text for part in parts if isinstance(part, Mapping) and isinstance(text := part.get("text"), str)]


def pictures_of(content: Any) -> list[Picture]:
    return [part["image"] for part in content if _is_image(part)] if isinstance(content, list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"
