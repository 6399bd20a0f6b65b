"""A table gives the same rows however it was saved, or a message that names the cause."""

import pytest

from minillm.errors import InputError
from minillm.tables.prompt import RowPrompt
from minillm.tables.records import MOST_BYTES
from minillm.tables.table import open_table

ROWS = [{"price, net": "1,5", "review": 'a; "b"\nc'}, {"price, net": "", "review": "é"}]


@pytest.fixture
def read(tmp_path):
    def rows(data, name="in.csv"):
        (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        with open_table(path, ["review"]) as table:
            return [row.cells for row in table.rows()]

    return rows


@pytest.mark.parametrize(
    "text",
    [
        '"price, net",review\n"1,5","a; ""b""\nc"\n,é',
        '\ufeffprice, net;review\r\n1,5;"a; ""b""\nc"\r\n;\r\n;é\r\n;\r\n',
        'price, net\treview\r1,5\t"a; ""b""\rc"\r\té\r',
        'sep=|\nprice, net|review\n1,5|"a; ""b""\r\nc"\n \n|é\n',
        ';Reviews, May;;\n;;;\n; price, net ;review ;\n;1,5;"a; ""b""\nc";\n;;é\n',
        '"price, net", "review"\n"1,5", "a; ""b""\nc"\n, é\n',
        '\ufeff{"price, net": "1,5", "review": "a; \\"b\\"\\nc"}\r\n\r\n{"price, net": "", "review": "é"}',
    ],
    ids=["clean", "excel", "mac", "sep", "title and margins", "typed", "json lines"],
)
def test_every_form_gives_the_same_rows(read, text):
    assert read(text, "in.txt") == ROWS


def test_capitals_count_only_where_they_tell_columns_apart(read):
    (row,) = read("ID;Review;Größe;größe\n1;a;b;c\n")
    assert RowPrompt("{review}{gro\u0308ße}{id}", ["ID", "Review", "Größe"]).fill(row).text == "ab1"
    assert RowPrompt("{größe}{Größe}", [*row]).fill(row).text == "cb"


def test_one_column_is_never_split(read):
    assert [row["review"] for row in read('review\na, b\nc; d\n"e, ""f"""\n')] == ["a, b", "c; d", 'e, "f"']


def test_tsv_may_have_no_quoting(read):
    assert [row["review"] for row in read('id\treview\n1\t"Great" he said\n2\t"open\n')] == ['"Great" he said', '"open']


def test_columns_with_no_name_or_the_same_name_stay(read):
    assert read(",a,review,a,a_2\n0,1,2,3,4\n") == [{"": "0", "a": "1", "review": "2", "a_3": "3", "a_2": "4"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,review\n1,a\n2,b, c\n", "line 3 has 3 cells, and the header has 2"),
        ('id,review\n1,"a\nb"\n2,"open\n3,c\n', "line 4 has a cell that opens with a quotation mark"),
        ("review,review\na,b\n", "several columns called 'review'"),
        ("id,text\n1,review\n", "no column 'review'"),
        ("id;review\n1;café\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("id\treview\n".encode("utf-16"), "line 1 is not UTF-8"),
        ('[{"review": "a"}]', "line 1 is not a JSON object"),
        ("\ufeff\r\n", "it is empty"),
    ],
)
def test_a_fault_is_named(read, data, cause):
    with pytest.raises(InputError, match=f"in.txt: .*{cause}"):
        read(data, "in.txt")


def test_a_row_has_a_limit(read):
    assert len(read("review\n" + "a" * 200_000)[0]["review"]) == 200_000
    with pytest.raises(InputError, match="line 2 has over"):
        read("review\n" + "a" * (MOST_BYTES + 1))


def test_only_the_prompts_own_braces_are_filled():
    prompt = RowPrompt('{{"a": {0}}} { a.b:c } {}')
    assert prompt.fill({"0": "{a.b:c}{{", "a.b:c": [None]}).text == '{"a": {a.b:c}{{} [null] {}'
    with pytest.raises(InputError, match="it has no '0'"):
        prompt.fill({"a.b:c": ""})
