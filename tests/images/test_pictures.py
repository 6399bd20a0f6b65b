"""However a picture was saved, it gives the upright RGB picture on white."""

import base64
import gzip
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from minillm import InputError
from minillm.files.kinds import binary_kind
from minillm.images.picture import Picture
from minillm.text.files import read_lines, read_text
from tests.images.samples import lines, noise, pdf, png, saved

IMAGE = noise()
RGB = np.asarray(IMAGE)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


def pixels(data):
    image = Picture.of(data, "it").pixels()
    assert image.mode == "RGB"
    return np.asarray(image)


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True}), ("BMP", {})])
@pytest.mark.parametrize("size", [(24, 16), (300, 1), (1, 1)])
def test_a_lossless_file_gives_its_pixels(format, options, size):
    assert np.array_equal(pixels(saved(noise(*size), format, **options)), noise(*size))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_has_its_colours(mode, progressive):
    colour = (90, 90, 90) if mode == "L" else (200, 40, 90)
    data = saved(Image.new("RGB", (24, 16), colour).convert(mode), "JPEG", quality=100, progressive=progressive)
    assert np.abs(pixels(data) - np.array(colour)).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    IMAGE.save(path := tmp_path / "photo", format, exif=exif)
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
        assert upright.shape == ((24, 16, 3) if 5 <= orientation <= 8 else (16, 24, 3))
        assert all(np.array_equal(pixels(source), upright) for source in (path, str(path), path.read_bytes(), image))


def test_damaged_exif_is_passed_over():
    assert np.array_equal(pixels(saved(IMAGE, exif=b"Exif\0\0nonsense")), RGB)


def test_what_is_transparent_is_white():
    alpha = np.asarray(noise(seed=1))[..., :1]
    for colours, channels in ((RGB, 3), (GREY, 1)):
        image = Image.fromarray(np.concatenate([colours[..., :channels], alpha], axis=2))
        expected = np.rint(colours * (alpha / 255) + 255 - alpha)
        assert np.array_equal(pixels(saved(image)), expected)
        assert np.array_equal(pixels(saved(image, "WEBP", lossless=True)), expected)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_may_have_a_transparent_colour_and_more_frames(format):
    indices, palette = RGB[..., 0] % 3, np.array([[9, 8, 7], [200, 0, 0], [0, 90, 0]], np.uint8)
    first, second = (Image.fromarray(each).convert("P") for each in (indices, 2 - indices))
    first.putpalette(palette.tobytes())
    second.putpalette(palette.tobytes())
    assert np.array_equal(pixels(saved(first, format, save_all=True, append_images=[second])), palette[indices])
    palette[0] = 255
    assert np.array_equal(pixels(saved(first, format, transparency=0)), palette[indices])


def test_sixteen_bits_are_scaled_and_one_bit_is_black_or_white():
    deep = (RGB.astype(np.uint16) * 257).astype(">u2")
    assert np.array_equal(pixels(png(24, 16, 16, 2, [row.tobytes() for row in deep])), RGB)
    assert np.array_equal(pixels(png(24, 16, 16, 0, [row[:, 0].tobytes() for row in deep])), GREY)
    clear = saved(Image.fromarray(deep[..., 0].astype(np.uint16)), transparency=int(deep[0, 0, 0]))
    assert np.array_equal(pixels(clear), np.where(GREY[0, 0] == GREY, 255, GREY))
    assert np.array_equal(pixels(saved(Image.fromarray(RGB[..., 0] > 127))), 255 * (GREY > 127))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
@pytest.mark.parametrize("kept", [0.03, 0.6, 0.95])
def test_a_file_cut_short_is_refused(format, kept):
    data = saved(noise(64, 64), format)
    with pytest.raises(InputError, match="it is a damaged image"):
        pixels(data[: int(len(data) * kept)])


def test_a_changed_byte_in_a_png_is_refused():
    data = bytearray(saved(IMAGE))
    data[-40] ^= 1
    with pytest.raises(InputError, match="it is a damaged image"):
        pixels(data)


@pytest.mark.parametrize("size", [(10_000, 7_001), (2**31 - 1, 2**31 - 1), (65_536, 1)])
def test_too_many_pixels_are_refused_by_the_header(size):
    with pytest.raises(InputError, match=f"it has {size[0]:,} by {size[1]:,} pixels.*70,000,000.*65,535"):
        Picture(png(*size, 8, 2, [b""]), "it")


def test_a_header_that_lies_is_refused_before_any_pixel_is_decoded():
    jpeg, webp = bytearray(saved(IMAGE, "JPEG")), bytearray(saved(IMAGE, "WEBP", lossless=True))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 8000, 8000)
    struct.pack_into("<I", webp, 21, 16_382 | 16_382 << 14)
    for data in (jpeg, png(8000, 8000, 8, 6, [bytes(32_000)])):
        with pytest.raises(InputError, match="more pixels than the file can hold"):
            Picture(bytes(data), "it")
    with pytest.raises(InputError, match=r"pixels.* 70,000,000"):
        Picture(bytes(webp), "it")
    for mode, format, options in (("1", "PNG", {}), ("L", "JPEG", {"progressive": True, "quality": 1})):
        Picture(saved(Image.new(mode, (4000, 4000)), format, optimize=True, **options), "the smallest honest file")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (b"GIF89a is a format", "it is text"),
        (saved(IMAGE, "TIFF"), "it is an image in TIF format; an image must be JPEG, PNG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "in HEIC format"),
        (pdf(lines("a")), "it is a PDF"),
        ("absent.png", "it cannot be read: absent.png: No such file"),
        ("https://example.com/cat.png", "is a URL or a path"),
        (RGB, "must be a path, a file's bytes or a PIL image, not ndarray"),
        (Image.new("F", (2, 2)), "range of values is unknown"),
        (Image.new("RGB", (0, 2)), "has 0 by 2 pixels"),
    ],
    ids=range(10),
)
def test_what_is_no_picture_is_named(source, message):
    with pytest.raises(InputError, match=message):
        Picture.of(source, "it")


def test_base64_is_taken_in_each_form_and_nothing_is_opened(tmp_path):
    picture = Picture(data := saved(IMAGE), "it")
    forms = [base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("="), picture.data_url()]
    assert forms[2].startswith("data:image/png;base64,iVBOR")
    assert all(Picture.from_base64(text, "other").key == picture.key for text in forms)
    (path := tmp_path / "cat.png").write_bytes(data)
    for address in (str(path), path.as_uri(), "http://localhost/cat"):
        with pytest.raises(InputError, match="is a URL or a path"):
            Picture.from_base64(address, "it")
    with pytest.raises(InputError, match="not valid base64"):
        Picture.from_base64("data:image/png;base64,é*", "it")


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (saved(IMAGE, "JPEG"), "an image in JPEG format"),
        (pdf(lines("a")), "a PDF"),
        (gzip.compress(b"text", mtime=0), "a file in GZ format"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "audio in WAV format"),
        (b"GGUF\3\0\0\0", "a GGUF model"),
        (bytes(range(256)), "a binary file"),
    ],
    ids=range(6),
)
def test_where_text_is_wanted_another_file_is_refused_as_what_it_is(tmp_path, data, what):
    (path := tmp_path / "notes.txt").write_bytes(data)
    for read in (read_text, lambda path: list(read_lines(path, 1000))):
        with pytest.raises(InputError, match=f"notes.txt is {what}, not text"):
            read(path)


@pytest.mark.parametrize("start", ["BMI", "GIF", "MZ", "ID3"])
def test_text_in_an_older_encoding_is_not_taken_for_the_format_whose_letters_it_starts_with(start):
    assert binary_kind(f"{start};Größe\n22;180\n".encode("cp1252")) is None
