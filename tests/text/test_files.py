import io

import pytest

from minillm import InputError
from minillm.text.files import read_text

TEXT = "Grüße,\n\n世界 \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, line_end):
    data = TEXT.replace("\n", line_end).encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
    assert read_text(tmp_path / "prompt.txt") == read_text("-") == TEXT


@pytest.mark.parametrize(("encoding", "place"), [("cp1252", "line 2 has the byte 0xFC"), ("utf-16", "line 1")])
def test_another_encoding_is_refused_with_the_place(tmp_path, encoding, place):
    (tmp_path / "prompt.txt").write_bytes("Hi\nGrüße".encode(encoding))
    with pytest.raises(InputError, match=f"prompt.txt is not UTF-8 text: {place}"):
        read_text(tmp_path / "prompt.txt")


def test_closed_standard_input_is_named(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="standard input is closed"):
        read_text("-")
