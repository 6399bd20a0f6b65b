"""Values as the text of a cell, which a spreadsheet must not run."""

import json
import re
from typing import Any

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?[\d.,]*(?:[eE][-+]?\d+)?%?")
_CALL = re.compile(r"\w\(|\|[^|!]*!")  # of a function, or of a program through DDE


def text_of(value: Any) -> str:
    """Null is empty, and what is not a string is JSON. The text is one that a file gives back as it was written."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return _UNWRITABLE.sub("\ufffd", text).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def inert(text: str) -> str:
    """With a leading apostrophe, if a spreadsheet would take it for a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.strip())
    return "'" * is_formula + text


def copied(text: str) -> str:
    """A user's own cell changes only if it could do harm, so that a phone number or an @name still matches."""
    return inert(text) if text.lstrip().startswith("=") or _CALL.search(text) else text
