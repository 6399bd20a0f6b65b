"""`minillm tokenize`: the tokens of a text."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from minillm.commands.options import ModelName
from minillm.commands.terminal import counted, note, show
from minillm.text.files import read_text


def tokenize(
    model: ModelName,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", help="The text.")] = None,
    file: Annotated[Path | None, typer.Option("-f", "--file", help="A UTF-8 file with the text; - for stdin.")] = None,
    bos: Annotated[bool, typer.Option(help="Start with BOS, if the model expects it.")] = True,
    special: Annotated[
        bool,
        typer.Option("--parse-special/--no-parse-special", help="Read text such as <|im_end|> as a control token."),
    ] = True,
    only_ids: Annotated[bool, typer.Option("--ids", help="Print only the ids, as a JSON list.")] = False,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The format.")] = "text",
) -> None:
    """Show the ids and pieces that a model makes of a text.

    \b
    minillm tokenize model.gguf -p "Hello, world"
    minillm tokenize model.gguf --ids < chapter.txt
    """
    from minillm.hub.sources import resolve
    from minillm.text.tokenizer import Tokenizer

    if prompt is not None and file is not None:
        raise typer.BadParameter("give the text with -p or with -f, not both")
    if prompt is None and file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("give the text with -p, with -f or on stdin")
    text = read_text(file or "-") if prompt is None else prompt
    tokenizer = Tokenizer.from_gguf(resolve(model))
    ids = tokenizer.encode(text, bos=bos, special=special)
    pieces = {token: tokenizer.piece(token, special=True) for token in set(ids)}
    if only_ids:
        print(json.dumps(ids))
    elif output == "json":
        texts = {token: piece.decode(errors="replace") for token, piece in pieces.items()}
        print(json.dumps([{"id": token, "piece": texts[token], "bytes": list(pieces[token])} for token in ids]))
    else:
        show("".join(f"{token:>6} -> {_quote(pieces[token])}\n" for token in ids))
        note(counted(len(ids), "token"))


def _quote(piece: bytes) -> str:
    """On one line, and as bytes if the token holds only part of a character."""
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return repr(piece)
