"""Small images and PDFs, made as the tests need them."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(width=24, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(held := io.BytesIO(), format, **options)
    return held.getvalue()


def png(width, height, depth, colour_type, rows):
    """Written without Pillow, which cannot write 16-bit colour or a header that lies."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


DRAWING = "1 0 0 rg 0 0 100 100 re f"  # a red square in the lower left of the page, and no text


def lines(*texts):
    return "BT /F1 12 Tf 14 TL 10 180 Td " + " ".join(f"({text}) Tj T*" for text in texts) + " ET"


def pdf(*pages, field=None, trailer="", boxes="/MediaBox [0 0 300 200]"):
    """Pages of 300 by 200 points, from their content streams. `field` is the value of a form's field on the first."""
    font = "/Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    form = f"/AcroForm << /Fields [3 0 R] /DR << {font} >> >>" * bool(field)
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< /Subtype /Widget /FT /Tx /T (name) /V ({field}) /F 4 /Rect [10 10 200 30] /DA (/F1 12 Tf) >>",
    ]
    for at, content in enumerate(pages):
        own = f"/Contents {5 + 2 * at} 0 R" + " /Annots [3 0 R]" * bool(field and not at)
        objects.append(f"<< /Type /Page /Parent 2 0 R {boxes} /Resources << {font} >> {own} >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{end}".encode()
