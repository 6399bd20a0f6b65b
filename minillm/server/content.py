"""A message's content: text, and images in any protocol's shape. An image stays in base64 until a prompt is made."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from minillm.server.fields import Part

Parts = list[dict[str, str]]
_IMAGE_TYPES = ("image_url", "input_image", "image")  # of OpenAI's chat, Responses and Anthropic


def read_content(content: Any) -> str | Parts:
    """One string, unless it has an image."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("give a string, or a list of parts")
    parts: Parts = []
    for kind, run in groupby(map(_read_part, content), lambda part: part["type"]):
        alike = list(run)
        parts += [{"type": "text", "text": "\n".join(part["text"] for part in alike)}] if kind == "text" else alike
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def _read_part(part: Any) -> dict[str, str]:
    match part:
        case {"type": kind} if kind in _IMAGE_TYPES:
            return {"type": "image", "image": _encoded(part)}
        case {"text": str(text)}:
            return {"type": "text", "text": text}
    kind = part.get("type") if isinstance(part, dict) else part
    raise ValueError(f'only text and images are supported, and this part ({kind!r:.60}) has no "text"')


def _encoded(part: dict[str, Any]) -> str:
    """A URL is passed on too, for `Picture` to refuse."""
    match part.get("image_url") or part.get("source"):
        case str(text) | {"url": str(text)} | {"data": str(text)}:
            return text
    raise ValueError(
        'an image needs its bytes in base64, as a data URL in "image_url" or as the "data" of its "source"'
    )


def images_in(body: Part) -> Iterator[str]:
    """The base64 that a request's route will take for images."""
    for _, part in body.parts():
        for field in vars(part).items():
            match field:
                case "images", list(images):
                    yield from images
                case "content" | "output", list(parts):
                    yield from (each["image"] for each in parts if isinstance(each, dict) and "image" in each)
                case "source", dict(source):
                    yield _encoded({"source": source})


def _text_only(content: Any) -> Any:
    if isinstance(content, list) and isinstance(content := read_content(content), list):
        raise ValueError("only text can stand here, and not an image")
    return content


Content = Annotated[str | Parts, PlainValidator(read_content)]
Text = Annotated[str, BeforeValidator(_text_only)]
