"""Markdown for a terminal, as it streams.

The output is only ever added to, so scrollback stays whole. Text waits just until its form is certain: a word until it
ends, an emphasis until it closes, and a line of code until its newline. How the text was split makes no difference.
"""

import re
from collections.abc import Callable

from rich.cells import cell_len

from minillm.commands.terminal import printable

_BOLD, _DIM, _ITALIC, _UNDERLINE, _CYAN = "1", "2", "3", "4", "36"

_LONGEST_WAIT = 240  # characters, after which a mark that never closed is plain text
_ONLY_MARKS = re.compile(r"[-+*_#>~`.)\d \t]*")
_FENCE = re.compile(r"([ \t]*)(`{3,}(?=[^`]*$)|~{3,})[ \t]*(.*)")
_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_LINE_START = re.compile(
    r"([ \t]*)(?:(?P<heading>#{1,6} +)|(?P<bullet>[-+*] +)|(?P<number>\d{1,9}[.)] +)|(?P<quote>> ))?"
)
# Each needs the character after it. Underscores stay as they are, being far more often part of a name.
_CODE_SPAN = re.compile(r"(`+)(?!`)(.+?)(?<!`)\1(?=[^`])")
_EMPHASIS = re.compile(r"(\*{1,3})(?=[^\s*])(.+?)(?<=[^\s*])\1(?=[^\w*])")
_EMPHASES = {"*": (_ITALIC,), "**": (_BOLD,), "***": (_BOLD, _ITALIC)}
_LEXED_LINES = 300


def _styled(text: str, *codes: str) -> str:
    """Every style ends with its text, so nothing is left on if the program is."""
    return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if codes and text else text


class _Wrapper:
    """Breaks a line between words, and after the wide characters of scripts that have no spaces."""

    def __init__(self, write: Callable[[str], None], width: int, start: str, hang: str) -> None:
        """`start` opens the first row, and `hang`, which is as wide, the others."""
        self._write, self._width = write, width
        self._column = cell_len(hang)
        self._hang = hang if self._column < width // 2 else ""
        self._gap, self._bare, self._overlong = "", True, False
        self._word: list[tuple[tuple[str, ...], str]] = []
        write(start)

    def add(self, text: str, codes: tuple[str, ...]) -> None:
        for character in text:
            if character in " \t":
                self.flush()
                self._gap, self._overlong = self._gap + character.replace("\t", "    "), False
                continue
            earlier = self._word.pop()[1] if self._word and self._word[-1][0] == codes else ""
            self._word.append((codes, earlier + character))
            overlong = self._word_width() >= self._width  # a URL, say, which the terminal folds and keeps whole
            if overlong or self._overlong or cell_len(character) > 1:
                self.flush()
                self._overlong = (self._overlong or overlong) and cell_len(character) < 2

    def flush(self) -> None:
        if not self._word:
            return
        width = self._word_width()
        if self._column + len(self._gap) + width > self._width and not (self._bare or self._overlong):
            self._write("\n" + self._hang)
            self._column, self._gap = cell_len(self._hang), ""
        self._write(self._gap + "".join(_styled(text, *codes) for codes, text in self._word))
        self._column = (self._column + len(self._gap) + width - 1) % self._width + 1
        self._gap, self._bare, self._word = "", False, []

    def _word_width(self) -> int:
        return sum(cell_len(text) for _, text in self._word)


class Markdown:
    def __init__(self, width: Callable[[], int], colour: bool, dim: bool = False) -> None:
        """`width` is asked at each line, since a window may be resized."""
        self._width, self._colour = width, colour and not dim
        self._codes: tuple[str, ...] = (_DIM,) * dim
        self._out: list[str] = []
        self._held = ""
        self._line: _Wrapper | None = None  # once a line is known to be prose
        self._line_codes = self._codes
        self._previous = " "  # the character before what is held
        self._fence = self._language = ""  # of the open block of code
        self._code: list[str] = []  # its lines so far
        self._open = False  # whether the cursor is in a line

    def push(self, text: str, final: bool = False) -> str:
        """What can be written now. Control characters come out as text."""
        for character in printable(text.replace("\r", "")):
            self._take(character)
        if final and self._open:
            self._take("\n")
        out = "".join(self._out)
        self._out.clear()
        return out

    def _take(self, character: str) -> None:
        self._held += character
        self._open = character != "\n"
        forced = not self._open or len(self._held) > _LONGEST_WAIT
        if not self._line and (forced or not self._undecided()):
            self._start_line()
        if self._line:
            self._held = self._inline(self._line, self._held, self._line_codes, forced)
            if not self._open:
                self._line.flush()
                self._line = None
        if not self._open:
            self._out.append("\n")
            self._held = ""

    def _undecided(self) -> bool:
        """Code, a fence and a table's row wait for their whole line."""
        held = self._held
        return bool(self._fence or _ONLY_MARKS.fullmatch(held) or held.lstrip().startswith(("```", "~~~", "|")))

    def _start_line(self) -> None:
        line, width = self._held.removesuffix("\n"), self._width()
        fence = _FENCE.fullmatch(line)
        if fence and (not self._fence or (fence[2].startswith(self._fence) and not fence[3])):
            self._fence, self._language, self._code = "" if self._fence else fence[2], fence[3].strip(), []
            self._out.append(fence[1] + _styled(f"─── {self._language}".strip(), _DIM))
        elif self._fence:
            self._out.append(self._highlighted(line))
        elif _RULE.fullmatch(line):
            self._out.append(_styled("─" * width, _DIM))
        elif line.lstrip().startswith("|"):  # wrapping, or hiding marks, would spoil its columns
            self._out.append(_styled(line, *self._codes))
        else:
            self._start_prose(width)
            return
        self._held = ""

    def _start_prose(self, width: int) -> None:
        marks = _LINE_START.match(self._held)
        assert marks
        indent = marks[1].expandtabs(4)
        start = indent + {"bullet": "• ", "number": marks["number"], "quote": "│ "}.get(marks.lastgroup or "", "")
        hang = start if marks["quote"] else " " * len(start)
        self._line = _Wrapper(self._out.append, width, start, hang)
        self._line_codes = (*self._codes, _BOLD, _UNDERLINE) if marks["heading"] else self._codes
        self._held, self._previous = self._held[marks.end() :], " "

    def _inline(self, line: _Wrapper, text: str, codes: tuple[str, ...], forced: bool) -> str:
        """Write what is certain, and return the rest."""
        while text and text != "\n":
            # An asterisk after a letter, or before a space, is arithmetic.
            follows = self._previous.isalnum() or self._previous == "*"
            emphasis = text[0] == "*" and not follows and not text.lstrip("*")[:1].isspace()
            if span := _CODE_SPAN.match(text):
                line.add(*(span[2], (*codes, _CYAN)) if self._colour else (span[0], codes))
                size = span.end()
            elif emphasis and (span := _EMPHASIS.match(text)):
                self._inline(line, span[2] + "\n", (*codes, *_EMPHASES[span[1]]), forced=True)
                size = span.end()
            elif (emphasis or text[0] == "`") and not forced:
                break
            else:
                size = len(text) - len(text.lstrip(text[0])) if text[0] in "*`" else 1
                line.add(text[:size], codes)
            self._previous, text = text[size - 1], text[size:]
        return text

    def _highlighted(self, line: str) -> str:
        """The block's earlier lines are read again, as a string or a comment may have begun in them."""
        if not self._colour:
            return _styled(line, *self._codes)
        from pygments import formatters, highlight, lexers, util

        try:
            lexer = lexers.get_lexer_by_name(self._language.split(" ")[0], stripnl=False)
        except util.ClassNotFound:
            return line
        self._code = [*self._code, line] if len(self._code) < _LEXED_LINES else [line]
        coloured = highlight("\n".join(self._code) + "\n", lexer, formatters.TerminalFormatter()).split("\n")
        last = coloured[len(self._code) - 1] if len(coloured) >= len(self._code) else ""
        return last if re.sub("\x1b[^m]*m", "", last) == line else line  # a few lexers drop or add text
