"""`minillm rm`: delete a downloaded model."""

import os
from typing import Annotated

import typer

from minillm.commands.options import complete_model
from minillm.commands.terminal import note, size_text
from minillm.errors import InputError, ModelError

_NAME_HELP = "A name from `minillm list`, or a unique part of one. Without :QUANT, all of its quants."


def rm(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help=_NAME_HELP, autocompletion=complete_model)],
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")] = False,
    download: Annotated[
        bool, typer.Option("--download", help="Delete only the safetensors that it was converted from.")
    ] = False,
) -> None:
    """Delete a downloaded model. It lists the files, and asks first.

    \b
    minillm rm smollm2-135m
    minillm rm --download granite-4.0-350m
    """
    from minillm.hub.library import named, total_size
    from minillm.hub.removal import delete, files_of, stays_shared

    if not (models := named(model_name)):
        own = "; minillm does not delete your own files" * os.path.exists(model_name)
        raise ModelError(f"no downloaded model has {model_name} in its name{own}; `minillm list` shows them")
    paths = files_of(models, download)
    what = f"the download of {models[0].stem}" if download else ", ".join(model.name for model in models)
    freed = total_size(path for path in paths if not path.is_symlink())
    size = size_text(freed) if freed else "nothing"
    note("\n  ".join([f"Removing {what} frees {size}, by deleting:", *map(str, paths)]))
    if kept := total_size(stays_shared(paths)):
        note(f"Another {size_text(kept)} stays, since other downloads share it.")
    if not yes and not os.isatty(0):
        raise InputError("nothing was deleted, since there is no terminal to ask on; add --yes")
    if not (yes or typer.confirm("Delete them?", err=True)):
        note("Nothing was deleted.")
        raise typer.Exit(1)
    delete(paths)
    note("Deleted.")
