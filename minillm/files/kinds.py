"""Tells what a user's file is from its first bytes, since its name may say anything."""

import codecs
import re
from typing import NamedTuple

HEAD_BYTES = 8192  # that are looked at
_PDF_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*%PDF-\d\.\d")
_PDF_HEADER_WITHIN = 1024  # bytes, as PDF readers allow
_CONTROLS = re.compile(rb"[\x01-\x06\x0e-\x19]")  # which text in an older encoding does not hold either
_NOUNS = {"image": "an image", "audio": "audio", "video": "a video"}


class Kind(NamedTuple):
    extension: str  # the usual one, such as "jpg"
    description: str  # follows "is" in a message
    is_image: bool = False


PDF = Kind("pdf", "a PDF")


def binary_kind(data: bytes) -> Kind | None:
    """None for what may be text, in any encoding."""
    head = data[:HEAD_BYTES]
    if _PDF_HEADER.match(head):  # the one kind that may be all text
        return PDF
    if _is_utf8(head) or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    import filetype

    has_controls = bool(_CONTROLS.search(head))
    if (has_controls or b"\0" in head) and (found := filetype.guess(head)):  # some signatures are just two letters
        group, name = found.mime.partition("/")[0], found.extension.upper().replace("JPG", "JPEG")
        return Kind(found.extension, f"{_NOUNS.get(group, 'a file')} in {name} format", group == "image")
    if _PDF_HEADER.search(head, 0, _PDF_HEADER_WITHIN):
        return PDF
    if head.startswith(b"GGUF"):
        return Kind("gguf", "a GGUF model")
    return Kind("", "a binary file") if has_controls else None


def _is_utf8(head: bytes) -> bool:
    """It may end inside a character."""
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
