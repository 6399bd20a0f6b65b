"""`minillm inspect`: what a GGUF file holds."""

import json
from typing import Annotated, Literal

import typer

from minillm.commands.options import CacheType, ModelName
from minillm.commands.terminal import show


def inspect(
    model: ModelName,
    context: Annotated[
        int,
        typer.Option(
            "-c", "--ctx-size", min=0, max=2**31 - 1, help="Tokens to count memory for; 0 for the model's own context."
        ),
    ] = 0,
    cache_type: CacheType = "f16",
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor. JSON always does.")] = False,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The report's format.")] = "text",
) -> None:
    """Describe any GGUF file, and say whether minillm can run it.

    \b
    minillm inspect model.gguf -c 8192
    """
    from minillm.commands.summary_text import metadata_lines, overview_lines, tensor_lines
    from minillm.hub.modelfile import read_model
    from minillm.hub.sources import resolve
    from minillm.measure.summary import summarise

    gguf, _ = read_model(resolve(model))
    facts = summarise(gguf, context, cache_type)
    if output == "json":
        print(json.dumps(facts, indent=2))
        return
    sections = [metadata_lines(facts), tensor_lines(facts) if tensors else [], overview_lines(facts)]
    show("\n\n".join("\n".join(section) for section in sections if section) + "\n")
