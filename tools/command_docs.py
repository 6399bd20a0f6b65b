"""Writes docs/commands.md from the commands themselves: `python tools/command_docs.py`."""

import inspect
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

from minillm.commands import build_app

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"

HEAD = """\
<!-- Made by `python tools/command_docs.py`. Change the commands' help, not this page. -->
# Commands

Results go to stdout, and progress and statistics to stderr. The exit status is 1 after an error, 2 after a mistake in
usage, and 130 after Ctrl-C. `python -m minillm` is the same as `minillm`.
"""


def page() -> str:
    from minillm.commands.chat import HELP

    app = build_app()
    commands = get_command(app).commands  # type: ignore[attr-defined]
    functions = [entry.callback for entry in app.registered_commands]
    sections = [section(function, commands[function.__name__].params) for function in functions]
    sections.insert(1, f"In a conversation:\n\n```text\n{HELP}\n```\n")
    return "\n".join([HEAD, *sections])


def section(function: Any, parameters: list[Any]) -> str:
    paragraphs = [
        f"```sh\n{text[2:]}\n```" if text.startswith("\b") else text for text in inspect.getdoc(function).split("\n\n")
    ]
    hints = get_type_hints(function)
    rows = [row(parameter, hints[parameter.name]) for parameter in parameters]
    table = "\n".join(["| Option | Meaning |", "|---|---|", *rows])
    return "\n\n".join([f"## minillm {function.__name__}", *paragraphs, table]) + "\n"


def row(parameter: Any, hint: Any) -> str:
    is_option = parameter.opts[0].startswith("-")
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.metavar or parameter.name.upper()]
    meaning = [parameter.help or ""]
    for kind in (hint, *get_args(hint)):
        if get_origin(kind) is Literal:
            meaning.append(f"One of {', '.join(f'`{choice}`' for choice in get_args(kind))}.")
    if is_option and parameter.default is True:
        meaning.append("On by default.")
    elif type(parameter.default) in (str, int, float) or isinstance(parameter.default, Path):
        meaning.append(f"Default: `{parameter.default}`.")
    if parameter.envvar:
        meaning.append(f"Also read from `{parameter.envvar}`.")
    cells = [", ".join(f"`{name}`" for name in names), " ".join(meaning).replace("|", "\\|").replace("<", "\\<")]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
