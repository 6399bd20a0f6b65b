import io

import pytest

from minillm import ContextError, InputError
from minillm.text.files import read_text

TEXT = "Grüße,\n\n世界 \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, line_end):
    data = TEXT.replace("\n", line_end).encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
    assert read_text(tmp_path / "prompt.txt") == read_text("-") == TEXT


@pytest.mark.parametrize(
    ("encoding", "cause"), [("cp1252", "it has the byte 0xFC"), ("utf-16", "it has the byte 0xFF")]
)
def test_another_encoding_is_refused_with_the_byte(tmp_path, encoding, cause):
    (tmp_path / "prompt.txt").write_bytes("Hi\nGrüße".encode(encoding))
    with pytest.raises(InputError, match=f"prompt.txt is not UTF-8 text: {cause}"):
        read_text(tmp_path / "prompt.txt")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_with_no_byte_order_mark_is_refused(tmp_path, monkeypatch, encoding):
    (tmp_path / "prompt.txt").write_bytes(data := "Hi\nthere".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    for source in (tmp_path / "prompt.txt", "-"):
        with pytest.raises(InputError, match="is not UTF-8 text: it has a NUL character; save it as UTF-8"):
            read_text(source)


def test_a_character_or_a_line_end_may_straddle_two_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("minillm.text.files._READ_BYTES", 1)
    (path := tmp_path / "prompt.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    length = len(TEXT) + TEXT.count("\n")
    assert read_text(path, length) == TEXT
    with pytest.raises(ContextError, match="too long"):
        read_text(path, length - 1)
    path.write_bytes(b"a\nb\nc\xc3")
    with pytest.raises(InputError, match="it has the byte 0xC3"):
        read_text(path)


def test_closed_standard_input_is_named(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="standard input is closed"):
        read_text("-")
