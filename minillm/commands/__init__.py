"""The command line. Each command is the function of its own name in the module of its own name."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated

import typer

from minillm.commands.terminal import installed_version, note, write_stdout_whole
from minillm.errors import MinillmError

COMMANDS = (
    *("run", "conversations", "serve", "batch", "embed", "rerank", "pull", "list", "rm"),
    *("inspect", "tokenize", "convert", "perplexity", "bench", "tune", "selftest"),
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("minillm", installed_version() or "(not installed)")
        raise typer.Exit


def _program(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run GGUF language models on a CPU or a Vulkan GPU.

    \b
    minillm run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    """


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_program,
        no_args_is_help=True,
        rich_markup_mode=None,  # importing rich would double the time of --help
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in names:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    return app


@contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """`kill` or a closed terminal ends the program as Ctrl-C does, so that work is saved and no half file stays."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores one

    def unwind(received: int, _frame: object) -> None:
        for number in fatal:  # a terminal and its shell each send one, and the second must not cut a save short
            signal.signal(number, lambda *_: None)
        sys.exit(128 + received)

    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and end with SystemExit."""
    arguments = sys.argv[1:] if arguments is None else [*arguments]
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and `print` would send stderr's lines to stdout
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    write_stdout_whole()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="\n")  # Windows would write CRLF
    app = build_app([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)
    with warnings.catch_warnings(), _unwinding_when_killed():
        warnings.showwarning = lambda message, *_: note(f"warning: {message}")
        try:
            app(arguments, prog_name="minillm", obj=arguments)  # `run` reads their order
        except MinillmError as error:
            note(f"error: {error}")
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            note(f"error: {cause}")
        except MemoryError:
            note("error: out of memory; try a smaller model, a smaller quant or a shorter context (-c)")
    sys.exit(1)
