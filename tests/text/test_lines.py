import pytest

from minillm.errors import InputError
from minillm.text.files import read_lines


def read(tmp_path, data, longest=8):
    (tmp_path / "in").write_bytes(data)
    groups = list(read_lines(tmp_path / "in", longest))
    assert sum(size for _, size in groups) == len(data)
    return [line for group, _ in groups for line in group]


@pytest.fixture(autouse=True, params=[1, 2, 5, 1000])
def _read_size(request, monkeypatch):
    monkeypatch.setattr("minillm.text.files._READ_BYTES", request.param)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("closed", [True, False])
def test_marks_and_line_ends_change_nothing(tmp_path, mark, end, closed):
    texts = ["é 猫", "", "a\u2028b\x0c", " ", "a\rb", "last"]
    found = read(tmp_path, (mark + end.join(texts) + end * closed).encode(), longest=10)
    assert [(line.number, line.text(), line.cut) for line in found] == [(n, t, False) for n, t in enumerate(texts, 1)]


@pytest.mark.parametrize("data", [b"a\rb\r", b"a\rb", b"line\r" * 9])
def test_a_file_whose_lines_end_in_cr_is_not_taken_for_one_line(tmp_path, data):
    with pytest.raises(InputError, match="end in CR alone"):
        read(tmp_path, data)


def test_a_long_line_is_cut_and_the_next_keeps_its_number(tmp_path):
    found = read(tmp_path, b"12345678\n" + b"x" * 30 + b"\nb\n" + b"y" * 9)
    assert found == [(1, b"12345678", False), (2, b"x" * 8, True), (3, b"b", False), (4, b"y" * 8, True)]
    assert read(tmp_path, "猫猫猫".encode())[0].text() == "猫猫"


@pytest.mark.parametrize(
    ("data", "byte"), [(b"caf\xe9", "0xE9"), ("ab".encode("utf-16-le"), "NUL"), (b"\xe7\x8c", "0xE7")]
)
def test_only_the_line_that_is_not_utf8_is_refused(tmp_path, data, byte):
    good, bad = read(tmp_path, b"fine\n" + data)
    assert good.text() == "fine"
    with pytest.raises(InputError, match=f"line 2 is not UTF-8 text: .*{byte}"):
        bad.text()
