"""`minillm embed`: a vector for each text."""

import sys
from functools import partial
from typing import Annotated, Literal

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import show
from minillm.commands.texts import LOADING, Files, Loading, Texts, Truncate


@shared.with_groups
def embed(
    model_name: shared.ModelName,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts.")] = None,
    files: Files = None,
    output: Annotated[
        Literal["jsonl", "json"], typer.Option("-o", "--output", help="A JSON list a line, or one list of them all.")
    ] = "jsonl",
    normalize: Annotated[bool, typer.Option(help="Scale each vector to length 1.")] = True,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many numbers.")] = None,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Put the model's prompt of this name, such as query, before each text."),
    ] = None,
    truncate: Truncate = False,
    loading: Loading = LOADING,
) -> None:
    """Print a vector for each text, in their order.

    With no TEXT and no file, it reads a text a line from a pipe. An empty line keeps its place.

    \b
    minillm embed sentence-transformers/all-MiniLM-L6-v2 "A cat" "A kitten"
    minillm embed sentence-transformers/all-MiniLM-L6-v2 -f sentences.txt > vectors.jsonl
    """
    given = Texts(texts, files, truncate, "embed")
    embedder = loading.load(model_name).embedder("embedding")
    embedder.embed([], normalize, dimensions)
    frame = partial(embedder.frame, truncate=truncate, framer=embedder.framer.with_prompt(prompt))
    # Nine digits bring a float32 back exactly.
    vector = "[" + ",".join(["%.9g"] * (dimensions or embedder.width)) + "]"
    before, between, after = ("[", ",", "]\n") if output == "json" else ("", "", "")
    show(before)
    separator = ""
    for batch in given.batches(frame, embedder.limit, not sys.stdout.isatty()):
        vectors = embedder.embed([framed for _, framed in batch], normalize, dimensions)
        if rows := [vector % tuple(row) + "\n" for row in vectors.tolist()]:
            show(separator + between.join(rows))
            separator = between
    show(after)
