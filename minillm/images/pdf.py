"""A PDF's pages, each as its text, or as a picture if it has none."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from math import isfinite, prod
from typing import BinaryIO, NamedTuple

import pypdfium2 as pdfium

from minillm.errors import InputError
from minillm.images.picture import Picture

_LONGEST_SIDE = 2048  # pixels, which is 175 to the inch on A4, and as many as any projector takes of a page
_PLAIN = str.maketrans("", "", "\r\0\x02\ufffe")  # the last two stand for a hyphen that broke a word across lines
_LONGEST_STAMP = 100  # characters
_STAMPED_PAGES = 4  # that must agree


class Page(NamedTuple):
    text: str
    scan: Picture | None  # if it shows something, but has no text of its own


def read_pages(file: BinaryIO, name: str) -> Generator[Page, None, None]:
    try:
        with closing(pdfium.PdfDocument(file)) as document:
            document.init_forms()
            stamps = {_stamp(page, text) for page, text in islice(_pages(document), _STAMPED_PAGES) if text}
            stamp = stamps.pop() if len(stamps) == 1 else None
            for number, (page, text) in enumerate(_pages(document), 1):
                if text and (stamp is None or _stamp(page, text) != stamp):
                    yield Page(text, None)
                else:
                    yield Page("", _scan(page, f"page {number} of {name}"))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is a PDF that needs a password; save a copy without one") from None
        raise InputError(f"{name} is a damaged PDF: {str(error).rstrip('.')}") from None


def _pages(document: pdfium.PdfDocument) -> Iterator[tuple[pdfium.PdfPage, str]]:
    for index in range(len(document)):
        with closing(_with_fields(document, index)) as page:
            yield page, page.get_textpage().get_text_bounded().translate(_PLAIN).strip()


def _stamp(page: pdfium.PdfPage, text: str) -> str | None:
    """A few words on a page that is mostly one picture, as scanners' apps add. Page numbers and dates are left out."""
    if len(text) > _LONGEST_STAMP:
        return None
    boxes = (image.get_bounds() for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    is_covered = any((right - left) * (top - bottom) > prod(page.get_size()) / 2 for left, bottom, right, top in boxes)
    return re.sub(r"\d", "", text) if is_covered else None


def _scan(page: pdfium.PdfPage, name: str) -> Picture | None:
    """None for a blank page. One may still hold a space or a white background, so only its pixels can tell."""
    if not all(map(isfinite, size := page.get_size())):
        raise InputError(f"{name} is damaged: its size is not finite")
    if not (min(size) and (next(page.get_objects(), None) or pdfium.raw.FPDFPage_GetAnnotCount(page))):
        return None
    image = page.render(_LONGEST_SIDE / max(size)).to_pil()
    return None if image.getcolors(1) else Picture.from_image(image, name, "PNG")


def _with_fields(document: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """What was typed into a form is no part of its page's text until the two are flattened."""
    if document.formenv:
        with closing(document[index]) as page:
            page.flatten()
    return document[index]
