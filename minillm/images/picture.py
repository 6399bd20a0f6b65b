"""An image file's bytes, and the upright RGB picture on white that they show."""

import base64
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any

from minillm.errors import InputError
from minillm.files.kinds import binary_kind
from minillm.text.files import read_chunks

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MOST_PIXELS = 70_000_000  # a phone's 64 megapixels fit. Decoding takes 4 bytes for each, and turning as much again.
LONGEST_SIDE = 65_535  # as in JPEG. A resize's tables grow with it, however thin the picture.
MOST_BYTES = 256 << 20
_LIMIT = f"an image may have from 1 to {MOST_PIXELS:,}, with at most {LONGEST_SIDE:,} on a side; resize it"

# Pillow's name for each decoder, by extension. Its other decoders never see a user's bytes.
_DECODERS = {"jpg": "Jpeg", "png": "Png", "apng": "Png", "webp": "WebP", "gif": "Gif", "bmp": "Bmp"}
# These two decoders make up whatever is missing. Deflate packs 1,032 bytes into one, and JPEG 64 pixels into a bit.
_MOST_PIXELS_A_BYTE = {"Png": 8 * 1032, "Jpeg": 8 * 64}
_FORMATS = "JPEG, PNG, WebP, GIF or BMP"
_ORIENTATION = 0x0112
# What sets a picture upright, for EXIF's orientations from 2 on.
_TURNS = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"]
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*[a-z][\w+.-]*:|.{0,4096}\.\w{2,5}\s*$", re.IGNORECASE)  # a URL, or a file's name
_BASE64_VARIANTS = str.maketrans("-_", "+/", " \t\r\n=")


@dataclass(frozen=True, eq=False)
class Picture:
    """Making one reads only the header, and refuses what is no image or too large a one."""

    data: bytes = field(repr=False)
    name: str  # for errors

    def __post_init__(self) -> None:
        with _explained(self.name):
            self._open().verify()

    @classmethod
    def from_base64(cls, text: str, name: str) -> "Picture":
        """Bare, or in a `data:` URL. Nothing is ever fetched or opened."""
        prefix = _DATA_URL.match(text)
        if not prefix and _ADDRESS.match(text):
            raise InputError(f"{name} is a URL or a path, and neither is followed; send the image's bytes, in base64")
        try:
            digits = text[prefix.end() if prefix else 0 :].translate(_BASE64_VARIANTS)
            data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            raise InputError(f"{name} is not valid base64; send the image's bytes, in base64") from None
        return cls(data, name)

    @classmethod
    def from_chunks(cls, chunks: Iterator[bytes], name: str) -> "Picture":
        _decoder(head := next(chunks, b""), name)  # before the rest of a film is read
        return cls(whole(chain([head], chunks), name), name)

    @classmethod
    def from_image(cls, image: "Image", name: str, format: str = "BMP") -> "Picture":
        """BMP is the quickest to write, and PNG is for a picture that will be stored."""
        _check_size(image, name)
        held = io.BytesIO()
        with _explained(name):
            _upright_on_white(image, name).save(held, format, compress_level=3)
        return cls(held.getvalue(), name)

    @classmethod
    def of(cls, source: Any, name: str) -> "Picture":
        """A path, a file's bytes or a Pillow image, as Python's callers give them."""
        if isinstance(source, Picture):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source), name)
        if isinstance(source, str) and re.match(r"data:|https?://", source):
            return cls.from_base64(source, name)
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            try:
                return cls.from_chunks(read_chunks(os.path.abspath(os.path.expanduser(path))), path)
            except (OSError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"{name} cannot be read: {path[:200]}: {getattr(error, 'strerror', error)}") from None
        from PIL.Image import Image

        if not isinstance(source, Image):
            raise InputError(f"{name} must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
        return cls.from_image(source, name)

    @cached_property
    def key(self) -> bytes:
        """No two files have the same, even if someone makes them to."""
        import hashlib  # slow to import, and `minillm --help` needs none

        return hashlib.sha256(self.data).digest()

    def data_url(self) -> str:
        return f"data:{self._open().get_format_mimetype()};base64,{base64.b64encode(self.data).decode()}"

    def pixels(self) -> "Image":
        """Of an animation, the first frame."""
        with _explained(self.name):
            return _upright_on_white(self._open(), self.name)

    def _open(self) -> "ImageFile":
        decoder = _decoder(self.data, self.name)
        image = getattr(import_module(f"PIL.{decoder}ImagePlugin"), f"{decoder}ImageFile")(io.BytesIO(self.data))
        _check_size(image, self.name)
        if image.width * image.height > len(self.data) * _MOST_PIXELS_A_BYTE.get(decoder, MOST_PIXELS):
            raise ValueError("its header gives it more pixels than the file can hold")
        return image


def whole(chunks: Iterable[bytes], name: str) -> bytes:
    held = io.BytesIO()
    for chunk in chunks:
        held.write(chunk)
        if held.tell() > MOST_BYTES:
            raise InputError(f"{name} is over the limit of {MOST_BYTES >> 20} MiB; make it smaller")
    return held.getvalue()


def _decoder(head: bytes, name: str) -> str:
    kind = binary_kind(head)
    if kind and kind.extension in _DECODERS:
        return _DECODERS[kind.extension]
    what = kind.description if kind else "text" if head else "empty"
    raise InputError(f"{name} is {what}; an image must be {_FORMATS}")


def _check_size(image: "Image", name: str) -> None:
    if not 0 < image.width * image.height <= MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise InputError(f"{name} has {image.width:,} by {image.height:,} pixels, and {_LIMIT}")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    try:
        yield
    except DecompressionBombError:  # some decoders apply Pillow's own, higher limit before they give the size
        raise InputError(f"{name} has too many pixels: {_LIMIT}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decoder fails in its own ways
        raise InputError(f"{name} is a damaged image: {str(error)[:200] or type(error).__name__}") from None


def _upright_on_white(image: "Image", name: str) -> "Image":
    import numpy as np
    from PIL import Image

    image.load()
    turn = None
    with suppress(Exception):  # viewers too show a picture whose EXIF is damaged
        turn = dict(enumerate(_TURNS, 2)).get(image.getexif().get(_ORIENTATION, 1))
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has the mode {image.mode}, whose range of values is unknown; convert it to RGB")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips, and does not scale
        grey, clear = np.asarray(image), image.info.get("transparency", -1)
        image = Image.fromarray(np.where(grey == clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        colours, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(Image.Transpose[turn]) if turn else image
