import unicodedata

from minillm.commands.terminal import printable


def test_escape_codes_are_written_out():
    assert printable("\x1b]0;title\x07a\rb\x9b2J\u202e\udcff") == r"\x1b]0;title\x07a\rb\x9b2J\u202e\udcff"


def test_ordinary_text_is_left_alone():
    text = "a\tb\né 世界 👩\u200d🚀 می\u200cخواهم \\x [bold]"
    assert printable(text) == text


def test_no_control_character_is_left_but_newline_and_tab():
    shown = printable("".join(map(chr, range(0x10000))))
    assert {letter for letter in shown if unicodedata.category(letter) in ("Cc", "Cs")} == {"\n", "\t"}
