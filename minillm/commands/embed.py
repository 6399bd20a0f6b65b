"""`minillm embed`: a vector for each text."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import show
from minillm.errors import ContextError, InputError
from minillm.progress import meter
from minillm.text.files import Line, name_of, read_lines

if TYPE_CHECKING:
    from minillm.runtime.embedding import Embedder
    from minillm.text.framing import Framed

_LONGEST_LINE = 2**22  # bytes
_TEXTS_AT_ONCE = 512  # enough to fill steps, and few enough that vectors keep coming


def embed(
    model_name: shared.ModelName,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts.")] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("-f", "--file", help="A UTF-8 file with a text a line; - for stdin. May be repeated."),
    ] = None,
    output: Annotated[
        Literal["jsonl", "json"], typer.Option("-o", "--output", help="A JSON list a line, or one list of them all.")
    ] = "jsonl",
    normalize: Annotated[bool, typer.Option(help="Scale each vector to length 1.")] = True,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many numbers.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is over the model's limit.")] = False,
    threads: shared.Threads = None,
    context: shared.Context = None,
    backend: shared.BackendName = "auto",
    device: shared.Device = None,
    list_devices: shared.ListDevices = False,
) -> None:
    """Print a vector for each text, in their order.

    With no TEXT and no file, it reads a text a line from a pipe. An empty line keeps its place.

    \b
    minillm embed sentence-transformers/all-MiniLM-L6-v2 "A cat" "A kitten"
    minillm embed sentence-transformers/all-MiniLM-L6-v2 -f sentences.txt > vectors.jsonl
    """
    from minillm.runtime.options import LoadOptions
    from minillm.runtime.runtime import Runtime

    if not (texts or files) and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("give the texts as arguments, with -f or through a pipe")
    for text in texts or []:
        if text == "-" or os.path.isfile(text):
            raise InputError(f"{text} names a file; to embed its lines, use -f {text}; to embed the name, pipe it in")
    paths = files or ([] if texts else [Path("-")])
    for path in paths:  # before a long download
        if str(path) != "-":
            path.stat()
    embedder = Runtime(model_name, LoadOptions(backend, threads, context, device)).embedder("embedding")
    embedder.embed([], normalize, dimensions)
    # Nine digits bring a float32 back exactly.
    vector = "[" + ",".join(["%.9g"] * (dimensions or embedder.width)) + "]"
    before, between, after = ("[", ",", "]\n") if output == "json" else ("", "", "")
    show(before)
    separator = ""
    for batch in _batches(embedder, texts or [], paths, truncate):
        if rows := [vector % tuple(row) + "\n" for row in embedder.embed(batch, normalize, dimensions).tolist()]:
            show(separator + between.join(rows))
            separator = between
    show(after)


def _batches(embedder: "Embedder", texts: list[str], paths: list[Path], truncate: bool) -> Iterator[list["Framed"]]:
    """What comes before a bad line is embedded before its error, however the reads happened to fall."""
    yield [embedder.frame(text, f"text {number}", truncate) for number, text in enumerate(texts, 1)]
    for path in paths:
        with meter(path, "texts", shown=not sys.stdout.isatty()) as advance:
            for lines, size in read_lines(path, _LONGEST_LINE):
                for first in range(0, len(lines), _TEXTS_AT_ONCE):
                    batch: list[Framed] = []
                    try:
                        batch += (_frame(embedder, line, truncate) for line in lines[first : first + _TEXTS_AT_ONCE])
                    except InputError as error:
                        yield batch
                        raise InputError(f"{name_of(path)}: {error}") from None
                    yield batch
                    advance(len(batch), size * len(batch) // len(lines))


def _frame(embedder: "Embedder", line: Line, truncate: bool) -> "Framed":
    text = line.text()
    if line.cut and not truncate:
        raise ContextError(
            f"line {line.number} has over {_LONGEST_LINE:,} bytes, and the model takes {embedder.limit} tokens; "
            "shorten it, or ask for truncation (--truncate)"
        )
    return embedder.frame(text, f"line {line.number}", truncate)
