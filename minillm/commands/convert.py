"""`minillm convert`: safetensors to GGUF."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from minillm.commands.terminal import note
from minillm.errors import InputError, MinillmError


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A safetensors folder, or a Hugging Face user/repo.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The GGUF file to write.")],
    type_name: Annotated[
        Literal["q8_0", "q4_0", "q4_1", "f16", "q4_k_m", "q5_k_m", "q6_k"] | None,
        typer.Option("--type", case_sensitive=False, help="The weights' type. Default: q8_0."),
    ] = None,
) -> None:
    """Convert a safetensors model to GGUF. A vision model's projector goes beside it, as mmproj-FILE.

    \b
    minillm convert HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf --type q4_k_m
    """
    from minillm.convert import model as conversion
    from minillm.convert.checkpoint import read_json
    from minillm.convert.projector import convert_projector, has_projector
    from minillm.hub.contents import PROJECTOR_PREFIX
    from minillm.hub.conversions import converted_type
    from minillm.hub.sources import locate

    _check_output(output)
    folder, name, quant = locate(source, "safetensors")
    if not folder.is_dir():
        raise InputError(f"{source} is not a safetensors model with a config.json; a GGUF file runs as it is")
    chosen, projector = converted_type(type_name or quant, name), output.with_name(PROJECTOR_PREFIX + output.name)
    conversion.convert(folder, output, chosen, name)
    _report(output)
    is_older = projector.is_file()
    try:
        if has_projector(read_json(folder / "config.json")):
            _check_output(projector)
            convert_projector(folder, projector, chosen, name)
            is_older = False
            _report(projector)
    except MinillmError as error:
        note(f"warning: the model has no projector, and so sees no images: {error}")
    finally:
        if is_older:  # another model's could fit by its sizes, and give nonsense
            note(f"renamed the earlier model's projector to {projector.replace(f'{projector}.old')}")


def _report(path: Path) -> None:
    note(f"wrote {path} ({path.stat().st_size / 2**20:,.1f} MiB)")


def _check_output(path: Path) -> None:
    """A slip of the hand must not replace the source's weights, or anything else that is not a converted model."""
    if path.is_file():
        with path.open("rb") as stream:
            if stream.read(4) not in (b"GGUF", b"") and path.suffix != ".gguf":
                raise InputError(f"{path} exists and is not a GGUF file; choose another name")
    elif path.exists():
        raise InputError(f"{path} is not a regular file; give -o a file's name")
