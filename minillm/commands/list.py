"""`minillm list`: the models on this machine."""

import json
from datetime import datetime
from typing import Annotated, Literal

import typer

from minillm.commands.terminal import note, show, size_text


def list(
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The list's format.")] = "text",
) -> None:
    """List the downloaded models, Ollama's among them. Any unique part of a name stands for it.

    DOWNLOAD is the size of the safetensors that a model was converted from, which `minillm rm --download` frees.

    \b
    minillm list -o json
    """
    from minillm.hub.library import downloaded, total_size

    models = [
        (model, total_size(model.download), datetime.fromtimestamp(int(model.last_used))) for model in downloaded()
    ]
    if output == "json":
        entries = [
            {"name": model.name, "quant": model.quant, "size": model.size, "download_size": download}
            | {"last_used": used.astimezone().isoformat(), "origin": model.origin}
            | {"path": str(model.files[0]) if model.files else None}
            | {"projector": next(map(str, model.projectors), None)}
            for model, download, used in models
        ]
        show(json.dumps(entries, indent=2) + "\n")
    elif not models:
        note("No models are downloaded yet. Try: minillm pull HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        rows = [("NAME", "QUANT", "SIZE", "DOWNLOAD", "LAST USED", "FROM")]
        rows += [
            (model.name, model.quant or "-", size_text(model.size), size_text(download), f"{used:%F %R}", model.origin)
            for model, download, used in models
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        show("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
