import io

import pytest

from minillm import InputError
from minillm.images.pdf import read_pages
from tests.images.samples import DRAWING, lines, pdf


def texts(data):
    return [page.text for page in read_pages(io.BytesIO(data), "a.pdf")]


def test_each_page_gives_its_text():
    data = pdf(lines("One", "and two"), lines("A hyphen-", "ated word"))
    assert texts(data) == ["One\nand two", "A hyphenated word"]


def test_what_was_typed_into_a_form_is_text_too():
    assert texts(pdf(lines("Name:"), field="Ada Lovelace"))[0].split() == ["Name:", "Ada", "Lovelace"]


def scans(data):
    return [page.scan for page in read_pages(io.BytesIO(data), "a.pdf")]


def test_a_blank_page_is_no_picture_whatever_was_drawn_on_it():
    """Word processors leave a space on one, and browsers paint it white."""
    assert scans(pdf("", lines(" "), "1 1 1 rg 0 0 300 200 re f")) == [None] * 3
    assert scans(pdf(DRAWING, boxes="/MediaBox [0 0 300 200] /CropBox [400 400 500 500]")) == [None]


def test_a_page_with_no_text_is_a_picture():
    picture = scans(pdf("", DRAWING))[1]
    image = picture.pixels()
    assert (picture.name, image.size) == ("page 2 of a.pdf", (2048, 1366))
    assert [image.getpixel(at) for at in ((10, 1300), (10, 10), (2000, 1300))] == [(255, 0, 0), *[(255, 255, 255)] * 2]


def photo(width=300):
    return f"q {width} 0 0 200 0 0 cm BI /W 2 /H 1 /BPC 8 /CS /G /F /AHx ID 20e0> EI Q "


@pytest.mark.parametrize(
    ("pages", "are_scans"),
    [
        ([photo() + lines("Scanned by an app")], [True]),
        (
            [photo() + lines(f"Scanned, page {n}") for n in range(7, 12)] + [photo() + lines("Fin")],
            [True] * 5 + [False],
        ),
        ([photo() + lines("A slide"), photo() + lines("Another")], [False, False]),
        ([photo() + lines("A cover"), lines("One")], [False, False]),
        ([photo() + lines(*["words that OCR found"] * 6)], [False]),
        ([photo(100) + lines("A caption")], [False]),
    ],
)
def test_a_scanners_stamp_is_not_a_pages_text(pages, are_scans):
    assert [bool(scan) for scan in scans(pdf(*pages))] == are_scans == [not text for text in texts(pdf(*pages))]


def test_a_damaged_or_locked_file_is_refused():
    with pytest.raises(InputError, match=r"a\.pdf is a damaged PDF"):
        texts(pdf(lines("One"))[:60])
    with pytest.raises(InputError, match=r"page 1 of a\.pdf is damaged"):
        texts(pdf(DRAWING, boxes=f"/MediaBox [0 0 {10**45}.0 200]"))
    lock = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"
    with pytest.raises(InputError, match=r"a\.pdf is a PDF that needs a password"):
        texts(pdf(lines("One"), trailer=lock))
