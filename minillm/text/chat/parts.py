"""A message's content, which is text or a list of parts: {"type": "text", "text": ...} and {"type": "image"}."""

from typing import Any

Content = str | list[dict[str, Any]]


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def count_images(content: Any) -> int:
    parts = content if isinstance(content, list) else ()
    return sum(isinstance(part, dict) and part.get("type") == "image" for part in parts)


def as_text(content: Content, placeholder: str) -> str:
    return "".join(part.get("text", placeholder) for part in as_parts(content))


def joined(first: Any, second: Any) -> Content | None:
    """As two paragraphs. None if either is neither text nor has an image, since its parts may be anything."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    if all(isinstance(each, str) or count_images(each) for each in (first, second)):
        return [*as_parts(first), *as_parts("\n\n"), *as_parts(second)]
    return None
