"""Puts files, piped text and a question together as one message."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from minillm.errors import ContextError, InputError
from minillm.files.kinds import PDF, binary_kind
from minillm.images.messages import pictures_of, texts_of
from minillm.images.picture import Picture, whole
from minillm.text.files import name_of, read_chunks, text_of

if TYPE_CHECKING:
    from minillm.runtime.runtime import Runtime

STDIN = "-"
Content = str | list[dict[str, Any]]  # a message's: text, or parts if it has images


class Document(NamedTuple):
    name: str
    pieces: list[str | Picture]  # as they go before a question
    text: str | None = None  # of a text file, as it is

    @property
    def characters(self) -> int:
        return sum(len(piece) for piece in self.pieces if isinstance(piece, str))


def _quoted(title: str, text: str) -> str:
    """Under its title, in a fence that none of its own lines can close."""
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{title}:\n{fence}\n{text}\n{fence}"


def read_document(path: str, runtime: "Runtime | None", earlier: Sequence[Document]) -> Document:
    """It is read only for as long as it might fit the model's context, after the earlier ones."""
    name, chunks = name_of(path), read_chunks(path)
    head = next(chunks, b"")
    kind, chunks = binary_kind(head), chain([head], chunks)
    room = runtime.most_characters - sum(document.characters for document in earlier) if runtime else float("inf")
    try:
        if kind == PDF:
            document = Document(path, _read_pdf(path, chunks, runtime, room))
        elif kind and kind.is_image:
            document = Document(path, [Picture.from_chunks(chunks, name)])
        elif kind:
            raise InputError(f"{name} is {kind.description}; give UTF-8 text, a PDF or an image")
        else:
            # An editor ends a file with a newline, which would change what a raw prompt asks for.
            text = text_of(chunks, name, room).removesuffix("\n")
            document = Document(path, [text if path == STDIN else _quoted(path, text)] * bool(text.strip()), text)
        if runtime:
            runtime.check_length(*(piece for piece in document.pieces if isinstance(piece, str)))
    except ContextError:
        assert runtime
        raise ContextError(
            f"{name} does not fit in a context of {runtime.context} tokens; give only a part of it{runtime.more_room}"
        ) from None
    if not document.pieces:  # the model would answer about a text that it never saw
        remedy = (
            "check what feeds it, or ask a question alone with -p" if path == STDIN else "check it, or leave it out"
        )
        raise InputError(f"{name} is empty; {remedy}")
    return document


def _read_pdf(path: str, chunks: Iterator[bytes], runtime: "Runtime | None", room: float) -> list[str | Picture]:
    """A lone scanned page is only its picture, as a model that reads pages expects."""
    from minillm.images.pdf import read_pages

    name, pieces, tokens, count = name_of(path), list[str | Picture](), 0, 0
    file = open(path, "rb") if path != STDIN and os.path.isfile(path) else io.BytesIO(whole(chunks, name))  # noqa: SIM115
    with file, closing(read_pages(file, name)) as pages:
        for count, page in enumerate(pages, 1):
            title, room = f"Page {count}" if path == STDIN else f"{path}, page {count}", room - len(page.text)
            if picture := page.scan:
                pieces += [f"{title}:\n", picture]
                if runtime:
                    tokens += runtime.vision(f"{picture.name} has no text, and so").layout(picture).tokens
            elif page.text:
                pieces.append(_quoted(title, page.text))
            if runtime and (room < 0 or tokens > runtime.context):
                raise ContextError
    return pieces[-1:] if count == 1 else pieces


def compose(documents: Sequence[Document], question: str | None) -> Content:
    """A text file on its own is the prompt itself."""
    if len(documents) == 1 and question is None and documents[0].text is not None:
        return documents[0].text
    parts: list[dict[str, Any]] = []
    for piece in filter(None, [*chain.from_iterable(document.pieces for document in documents), question]):
        if isinstance(piece, Picture):
            parts.append({"type": "image", "image": piece})
        elif parts and "text" in parts[-1]:
            parts[-1]["text"] += f"\n\n{piece}"
        else:
            parts.append({"type": "text", "text": piece})
    return parts if pictures_of(parts) else "".join(texts_of(parts))


def count_tokens(content: Content, runtime: "Runtime") -> int:
    """Without those that a template adds. This refuses an image that the model cannot see."""
    images = sum(runtime.vision(picture.name).layout(picture).tokens for picture in pictures_of(content))
    return images + sum(len(runtime.tokenizer.encode(text)) for text in texts_of(content))
