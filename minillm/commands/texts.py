"""What `embed` and `rerank` share: their flags, and texts that come as arguments or a line each of files."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from minillm.commands import options as shared
from minillm.errors import ContextError, InputError
from minillm.progress import meter
from minillm.text.files import Line, name_of, read_lines

if TYPE_CHECKING:
    from minillm.runtime.runtime import Runtime
    from minillm.text.framing import Framed

Files = Annotated[
    list[Path] | None,
    typer.Option("-f", "--file", help="A UTF-8 file with a text a line; - for stdin. May be repeated."),
]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut a text that is over the model's limit.")]
Frame = Callable[[str, str], "Framed"]  # takes a text, and what an error calls it

_LONGEST_LINE = 2**22  # bytes
_TEXTS_AT_ONCE = 512  # enough to fill steps, and few enough that results keep coming


class Loading(NamedTuple):
    threads: shared.Threads = None
    context: shared.Context = None
    backend: shared.BackendName = "auto"
    device: shared.Device = None
    list_devices: shared.ListDevices = False

    def load(self, name: str) -> "Runtime":
        from minillm.runtime.options import LoadOptions
        from minillm.runtime.runtime import Runtime

        return Runtime(name, LoadOptions(self.backend, self.threads, self.context, self.device))


LOADING = Loading()


class Texts:
    def __init__(self, texts: list[str] | None, files: list[Path] | None, truncate: bool, verb: str) -> None:
        """Refuses what it can before a long download."""
        if not (texts or files) and (sys.stdin is None or sys.stdin.isatty()):
            raise typer.BadParameter("give the texts as arguments, with -f or through a pipe")
        self._texts, self._paths, self._truncate = texts or [], files or ([] if texts else [Path("-")]), truncate
        for text in self._texts:
            if text == "-" or os.path.isfile(text):
                raise InputError(
                    f"{text} names a file; to {verb} its lines, use -f {text}; to {verb} the name, pipe it in"
                )
        for path in self._paths:
            if str(path) != "-":
                path.stat()

    def batches(self, frame: Frame, limit: int, progress: bool) -> Iterator[list[tuple[str, "Framed"]]]:
        """Each text with its tokens. Those before a bad line come before its error, however the reads fall."""
        yield [(text, frame(text, f"text {number}")) for number, text in enumerate(self._texts, 1)]
        for path in self._paths:
            with meter(path, "texts", shown=progress) as advance:
                for lines, size in read_lines(path, _LONGEST_LINE):
                    for first in range(0, len(lines), _TEXTS_AT_ONCE):
                        batch: list[tuple[str, Framed]] = []
                        try:
                            batch += (
                                self._framed(each, frame, limit) for each in lines[first : first + _TEXTS_AT_ONCE]
                            )
                        except InputError as error:
                            yield batch
                            raise InputError(f"{name_of(path)}: {error}") from None
                        yield batch
                        advance(len(batch), size * len(batch) // len(lines))

    def _framed(self, line: Line, frame: Frame, limit: int) -> tuple[str, "Framed"]:
        text = line.text()
        if line.cut and not self._truncate:
            raise ContextError(
                f"line {line.number} has over {_LONGEST_LINE:,} bytes, and the model takes {limit} tokens; "
                "shorten it, or ask for truncation (--truncate)"
            )
        return text, frame(text, f"line {line.number}")
