"""`minillm selftest`: check the kernels on this machine."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from minillm.commands.options import Device, ListDevices, Threads
from minillm.commands.terminal import installed_version, show

if TYPE_CHECKING:
    from minillm.backends.base import KernelBackend

_NO_GPU = "vulkan: no GPU was found; --backend vulkan says why, or takes a software driver"


def selftest(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model to summarise in the report.")] = None,
    backend: Annotated[
        Literal["auto", "cpu", "vulkan"], typer.Option("--backend", help="auto checks the CPU and every real GPU.")
    ] = "auto",
    full: Annotated[bool, typer.Option("--full", help="Add the large shapes, which take minutes.")] = False,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The report's format.")] = "text",
    threads: Threads = None,
    device: Device = None,
    list_devices: ListDevices = False,
) -> None:
    """Check that this machine's kernels compute correctly. The exit status is 1 if any does not.

    \b
    minillm selftest --backend vulkan -o json > report.json
    """
    import platform

    from minillm import selftest
    from minillm.commands.summary_text import overview_lines
    from minillm.files.gguf import read_gguf
    from minillm.hub.sources import resolve
    from minillm.measure.summary import summarise

    facts = summarise(read_gguf(resolve(model))) if model else None
    backends, skipped = _open_backends(backend, threads, device)
    skipped += [reason for each in backends for reason in selftest.skipped(each)]
    heading = overview_lines(facts) if facts else []
    reports = [_run(each, full, output == "text", [] if index else heading) for index, each in enumerate(backends)]
    verdicts = [test["passed"] for report in reports for test in report["tests"]]
    passed, failed = verdicts.count(True), verdicts.count(False)
    if output == "json":
        version = installed_version() or "not installed"
        machine = {"minillm": version, "python": platform.python_version(), "platform": platform.platform()}
        totals = {"passed": passed, "failed": failed, "skipped": skipped}
        print(json.dumps(machine | totals | {"model": facts, "backends": reports}, indent=2))
    else:
        show("".join(f"SKIP {reason}\n" for reason in skipped))
        show(f"{passed} passed, {failed} failed, {len(skipped)} skipped\n")
    if failed:
        raise typer.Exit(1)


def _open_backends(name: str, threads: int | None, device: int | None) -> tuple[list[Any], list[str]]:
    """The backends to check, and why any were left out. Asking for one that is absent is an error."""
    from minillm.backends import open_backend, real_gpus

    if name != "auto":
        return [open_backend(name, threads=threads, device=device)], []
    devices = [gpu.index for gpu in real_gpus()] if device is None else [device]
    backends = [open_backend("cpu", threads=threads), *(open_backend("vulkan", device=index) for index in devices)]
    return backends, [] if devices else [_NO_GPU]


def _run(backend: "KernelBackend", full: bool, as_text: bool, heading: list[str]) -> dict[str, Any]:
    from minillm.progress import track
    from minillm.selftest import checks

    def report(*lines: str) -> None:
        if as_text:
            show("".join(f"{line}\n" for line in lines))

    report(f"{backend.name}: Using {backend.description}", *heading)
    pending, tests = list(checks(backend, full)), []
    for check in pending if as_text else track(pending, f"Checking {backend.name}"):
        result = check.run()
        report(*result.lines(check.name))
        tests.append(result.as_json(check.name))
    return {"backend": backend.name, "device": backend.description, "tests": tests}
