"""`minillm tune`: fit the picker to this machine."""

import json
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import typer

from minillm.commands.options import BackendName, Device, ListDevices, Threads
from minillm.commands.tables import markdown
from minillm.commands.terminal import show
from minillm.errors import InputError

_ROWS = {"held_out": "this profile", "shipped": "shipped profile", "best_single_kernel": "best single kernel"}


def tune(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Tune this model's tensor types. Default: every type.")
    ] = None,
    threads: Threads = None,
    backend: BackendName = "auto",
    device: Device = None,
    list_devices: ListDevices = False,
    repetitions: Annotated[int, typer.Option("-r", "--repetitions", min=1, help="Timings of each close rival.")] = 7,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The report's format.")] = "text",
    save_to: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the profile here, and not where minillm reads it.")
    ] = None,
) -> None:
    """Time the matmul kernels on this machine, so that the fastest is picked for each shape.

    Tuning changes speed, never answers. Leave the machine idle meanwhile.

    \b
    minillm tune model.gguf
    """
    from minillm.arch import build_program, read_spec
    from minillm.backends import open_backend
    from minillm.backends.base import KernelBackend
    from minillm.files.gguf import read_gguf
    from minillm.hub.sources import resolve
    from minillm.measure.tuning import tune_backend
    from minillm.picker.profile import save_profile, user_profile
    from minillm.quant.formats import FAST_TYPES

    types = list(FAST_TYPES)
    if model is not None:
        file = read_gguf(resolve(model))
        types = sorted({weights.type.name for weights in build_program(read_spec(file), file).matrices})
    opened = open_backend(backend, threads=threads, device=device)
    if not isinstance(opened, KernelBackend):
        raise InputError(f"the {backend} backend has no kernels to tune")
    path = save_to or user_profile(opened.hardware)
    path.parent.mkdir(parents=True, exist_ok=True)  # fails now, and not after the measuring
    fitted, report = tune_backend(opened, types, repetitions)
    provenance = {"made_by": "minillm tune", "date": date.today().isoformat(), "hardware": opened.description}
    save_profile(path, fitted.costs, provenance)

    if output == "json":
        show(json.dumps(report | {"profile": str(path)}, indent=2) + "\n")
        return
    rows = [
        {"picked by": label} | {name.removesuffix("_regret"): f"{value:.3f}" for name, value in report[key].items()}
        for key, label in _ROWS.items()
    ]
    show(f"{opened.description}\nRegret (time picked / time fastest) on {report['held_out_shapes']} held-out shapes ")
    show(f"of {', '.join(types)}:\n\n{markdown(rows)}\nSaved {path}\n")
