"""Puts files, piped text and a question together as one message."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from minillm.errors import ContextError, InputError
from minillm.text.files import name_of, read_text

if TYPE_CHECKING:
    from minillm.runtime.runtime import Runtime

STDIN = "-"


class Document(NamedTuple):
    name: str
    text: str

    def quoted(self) -> str:
        """A file goes under its name, in a fence that none of its own lines can close."""
        if self.name == STDIN:
            return self.text
        fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", self.text)])))
        return f"{self.name}:\n{fence}\n{self.text}\n{fence}"


def read_document(path: str, runtime: "Runtime | None", earlier: Sequence[Document]) -> Document:
    """It is read only for as long as it might fit the model's context, after the earlier ones."""
    if runtime is None:
        text = read_text(path)
    else:
        try:
            text = read_text(path, runtime.most_characters - sum(len(document.text) for document in earlier))
            runtime.check_length(text)
        except ContextError:
            raise ContextError(
                f"{name_of(path)} does not fit in a context of {runtime.context} tokens; "
                f"give only a part of it{runtime.more_room}"
            ) from None
    if not text.strip():  # the model would answer about a text that it never saw
        remedy = (
            "check what feeds it, or ask a question alone with -p" if path == STDIN else "check it, or leave it out"
        )
        raise InputError(f"{name_of(path)} is empty; {remedy}")
    # An editor ends a file with a newline, which would change what a raw prompt asks for.
    return Document(path, text.removesuffix("\n"))


def compose(documents: Sequence[Document], question: str | None) -> str:
    """A file on its own is the prompt itself."""
    if len(documents) == 1 and question is None:
        return documents[0].text
    return "\n\n".join(filter(None, [*map(Document.quoted, documents), question]))
