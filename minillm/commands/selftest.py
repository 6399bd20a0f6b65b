"""`minillm selftest`: check the kernels on this machine."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from minillm.commands.options import Device, ListDevices, Threads
from minillm.commands.terminal import installed_version, show

if TYPE_CHECKING:
    from minillm.backends.base import KernelBackend

_NO_GPU = "vulkan: no GPU was found; --backend vulkan says why, or takes a software driver"
_AFTER_FAILURE = "Please report this, with the output of: minillm selftest -o json"
_NAMED_FAILURES = 3

_Log = Literal["all", "failures", "nothing"]


def selftest(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model to summarise in the report.")] = None,
    backend: Annotated[
        Literal["auto", "cpu", "vulkan"], typer.Option("--backend", help="auto checks the CPU and every real GPU.")
    ] = "auto",
    full: Annotated[bool, typer.Option("--full", help="Add the large shapes, which take minutes.")] = False,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The report's format.")] = "text",
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print only the failures and the summary.")] = False,
    threads: Threads = None,
    device: Device = None,
    list_devices: ListDevices = False,
) -> None:
    """Check that this machine's kernels compute correctly. The exit status is 1 if any does not.

    \b
    minillm selftest -q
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
    log: _Log = "nothing" if output == "json" else "failures" if quiet else "all"
    reports = [_run(each, full, log, [] if index else heading) for index, each in enumerate(backends)]
    verdicts = [test["passed"] for report in reports for test in report["tests"]]
    passed, failed = verdicts.count(True), verdicts.count(False)
    if output == "json":
        version = installed_version() or "not installed"
        machine = {"minillm": version, "python": platform.python_version(), "platform": platform.platform()}
        totals = {"passed": passed, "failed": failed, "skipped": skipped}
        print(json.dumps(machine | totals | {"model": facts, "backends": reports}, indent=2))
    else:
        lines = [""] * (failed > 0 or not quiet) + [line for report in reports for line in _summary(report)]
        lines += [_AFTER_FAILURE] * (failed > 0) + [f"SKIP {reason}" for reason in skipped]
        _print(*lines, f"{passed} passed, {failed} failed, {len(skipped)} skipped")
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


def _run(backend: "KernelBackend", full: bool, log: _Log, heading: list[str]) -> dict[str, Any]:
    from minillm.progress import track
    from minillm.selftest import checks

    if log == "all":
        _print(f"{backend.name}: Using {backend.description}", *heading)
    pending, tests = list(checks(backend, full)), []
    for check in pending if log == "all" else track(pending, f"Checking {backend.name}"):
        tests.append((check.name, check.run()))
        if log == "all":
            _print(*tests[-1][1].lines(check.name))
    if log == "failures":  # after the progress bar, which would take them to stderr
        _print(*(line for name, result in tests if not result.passed for line in result.lines(name)))
    results = [result.as_json(name) for name, result in tests]
    return {"backend": backend.name, "device": backend.description, "tests": results}


def _summary(report: dict[str, Any]) -> Iterator[str]:
    """How many checks of each kind passed, and the first that did not."""

    def kind(name: str) -> str:
        return "F16_F32" if name.startswith("F16_F32") else name.split()[0]  # one kind for all of its tiles

    failures = [test["name"] for test in report["tests"] if not test["passed"]]
    ran, failed = Counter(kind(test["name"]) for test in report["tests"]), Counter(map(kind, failures))
    counts = ", ".join(f"{name}={count - failed[name]}/{count}" for name, count in ran.items())
    yield f"{report['backend']}: {'FAIL' if failures else 'PASS'} on {report['device']}"
    yield from textwrap.wrap(counts, 80, initial_indent="  ", subsequent_indent="  ")
    yield from (f"  failed: {name}" for name in failures[:_NAMED_FAILURES])
    if len(failures) > _NAMED_FAILURES:
        yield f"  and {len(failures) - _NAMED_FAILURES} more"


def _print(*lines: str) -> None:
    show("".join(f"{line}\n" for line in lines))
