"""A PDF's pages, each as its text, or as a picture if it has none."""

from collections.abc import Generator
from contextlib import closing
from math import isfinite
from typing import BinaryIO, NamedTuple

import pypdfium2 as pdfium

from minillm.errors import InputError
from minillm.images.picture import Picture

_LONGEST_SIDE = 2048  # pixels, which is 175 to the inch on A4, and as many as any projector takes of a page
_PLAIN = str.maketrans("", "", "\r\0\x02\ufffe")  # the last two stand for a hyphen that broke a word across lines


class Page(NamedTuple):
    text: str
    scan: Picture | None  # if it shows something, but has no text


def read_pages(file: BinaryIO, name: str) -> Generator[Page, None, None]:
    try:
        with closing(pdfium.PdfDocument(file)) as document:
            document.init_forms()
            for index in range(len(document)):
                with closing(_with_fields(document, index)) as page:
                    text = page.get_textpage().get_text_bounded().translate(_PLAIN).strip()
                    yield Page(text, None if text else _scan(page, f"page {index + 1} of {name}"))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is a PDF that needs a password; save a copy without one") from None
        raise InputError(f"{name} is a damaged PDF: {str(error).rstrip('.')}") from None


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
