import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from minillm.commands.markdown import Markdown

STYLE = re.compile(r"\x1b\[[\d;]*m")
MARKS = ["*", "**", "`", "```", "```c\n", "~~~", "\n", " ", "\t", "# ", "- ", "1. ", "> ", "|", "word", "世", "\x1b[2J"]
texts = st.lists(st.sampled_from([*MARKS, "\x9b", "\r", "x" * 130]), max_size=40).map("".join)


def render(text, width=80, colour=True):
    return Markdown(lambda: width, colour).push(text, final=True)


def seen(text, width=80):
    return STYLE.sub("", render(text, width))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a **b** *c* `d*`.", "a \x1b[1mb\x1b[0m \x1b[3mc\x1b[0m \x1b[36md*\x1b[0m."),
        ("**`b`**:", "\x1b[1;36mb\x1b[0m:"),
        ("## Title", "\x1b[1;4mTitle\x1b[0m"),
        ("- a\n  * b\n10. c\n> d", "• a\n  • b\n10. c\n│ d"),
        ("```nonsense\n# *a*\n```", "\x1b[2m─── nonsense\x1b[0m\n# *a*\n\x1b[2m───\x1b[0m"),
    ],
)
def test_marks_become_styles(text, shown):
    assert render(text) == shown + "\n"


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 * 4, 2**3**4 and a*b*c",
        "f(*args, **kwargs) and __init__ or _a_",
        "**never closed, `nor this",
        "-5 and #1 and 3.14 and [a](https://b.example)",
        "| a | **b** |",
        "3" * 500,
    ],
)
def test_what_only_looks_like_a_mark_stays(text):
    assert render(text) == text + "\n"


@given(st.lists(st.text("abc", min_size=1, max_size=12), min_size=1, max_size=40), st.integers(15, 40))
def test_prose_wraps_as_textwrap_does(words, width):
    text = " ".join(words)
    assert seen(text, width) == textwrap.fill(text, width) + "\n"
    assert seen(f"- {text}", width) == textwrap.fill(text, width, initial_indent="• ", subsequent_indent="  ") + "\n"


def test_wide_characters_wrap_and_a_long_address_stays_whole():
    assert list(map(cell_len, seen("世界" * 6, 11).splitlines())) == [10, 10, 4]
    assert seen("see https://example.org/a/long/path ok", 12) == "see\nhttps://example.org/a/long/path ok\n"


def test_code_is_coloured_across_lines_and_never_wrapped():
    code = 'x = """\nif in a string, this is not a keyword\n"""\n\n\tif y: pass'
    lines = render(f"````python\n{code}\n```\n````\nafter", 10).splitlines()
    assert STYLE.sub("", "\n".join(lines)) == f"─── python\n{code}\n```\n───\nafter"
    assert "\x1b[34mif" in lines[5] and "\x1b[34mif" not in lines[2] and lines[2].startswith("\x1b[33m")


def test_without_colour_code_keeps_its_backticks():
    assert render("`a`\n```c\nint a;", colour=False) == "`a`\n\x1b[2m─── c\x1b[0m\nint a;\n"


def test_text_waits_only_until_it_is_certain():
    markdown = Markdown(lambda: 80, colour=False)
    pieces = ["one tw", "o **thr", "ee** ", "\n```\nco", "de\n"]
    assert [STYLE.sub("", markdown.push(piece)) for piece in pieces] == ["one", " two", " three", "\n───\n", "code\n"]
    assert "still going" in markdown.push("```\n*open" + " still going" * 30)


@given(texts, st.integers(1, 9))
def test_any_split_shows_the_same_and_no_word_or_control_gets_past(text, size):
    markdown = Markdown(lambda: 20, colour=True)
    shown = "".join(markdown.push(text[at : at + size]) for at in range(0, len(text), size)) + markdown.push("", True)
    assert shown == render(text, 20)
    plain = STYLE.sub("", shown)
    assert not re.search("[\x1b\x9b\r]", plain)
    assert [plain.count(letter) for letter in "wd世J"] == [text.count(letter) for letter in "wd世J"]
