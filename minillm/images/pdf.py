"""A PDF's pages, each as its text, or as a picture if it has none."""

from collections.abc import Generator
from contextlib import closing
from typing import BinaryIO, NamedTuple

import pypdfium2 as pdfium

from minillm.errors import InputError
from minillm.images.picture import Picture

_LONGEST_SIDE = 2048  # pixels, which is 175 to the inch on A4, and as many as any projector takes of a page
_PLAIN = str.maketrans("", "", "\r\0\x02\ufffe")  # the last two stand for a hyphen that broke a word across lines


class Page(NamedTuple):
    name: str  # for errors
    text: str
    scan: "pdfium.PdfPage | None"  # if it shows something, but has no text. It is open until the next page is read.

    def picture(self) -> Picture:
        assert self.scan
        image = self.scan.render(_LONGEST_SIDE / max(self.scan.get_size())).to_pil()
        return Picture.from_image(image, self.name, "PNG")


def read_pages(file: BinaryIO, name: str) -> Generator[Page, None, None]:
    try:
        with closing(pdfium.PdfDocument(file)) as document:
            document.init_forms()
            for index in range(len(document)):
                with closing(_with_fields(document, index)) as page:
                    text = page.get_textpage().get_text_bounded().translate(_PLAIN).strip()
                    shows = not text and (next(page.get_objects(), None) or pdfium.raw.FPDFPage_GetAnnotCount(page))
                    yield Page(f"page {index + 1} of {name}", text, page if shows else None)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is a PDF that needs a password; save a copy without one") from None
        raise InputError(f"{name} is a damaged PDF: {str(error).rstrip('.')}") from None


def _with_fields(document: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """What was typed into a form is no part of its page's text until the two are flattened."""
    if document.formenv:
        with closing(document[index]) as page:
            page.flatten()
    return document[index]
