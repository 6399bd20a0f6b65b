"""`minillm conversations`: list or delete the conversations that `run` has kept."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from minillm.commands.conversation import Conversation, Setup, excerpt, read
from minillm.commands.conversation_store import complete_id, find, is_one_off, stored_paths
from minillm.commands.tables import as_json
from minillm.commands.terminal import counted, note, show
from minillm.errors import InputError
from minillm.runtime.prompt_store import forget

_DELETE_HELP = "Delete this conversation, with its saved prompts. May be repeated."


def conversations(
    delete: Annotated[
        list[str] | None, typer.Option(metavar="ID", help=_DELETE_HELP, autocompletion=complete_id)
    ] = None,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The list's format.")] = "text",
) -> None:
    """List the saved conversations, newest first, or delete some.

    `minillm run --resume ID` goes on with one. Of the one-off questions that were never continued, the newest 100 are
    kept.

    \b
    minillm conversations
    minillm conversations --delete 3fa9c1d2
    """
    if delete:
        paths = {find(conversation_id) for conversation_id in delete}  # a wrong id is found before any is deleted
        forget([path.stem for path in paths], unheld_too=True)
        for path in paths:
            path.unlink(missing_ok=True)
        note(f"Deleted {counted(len(paths), 'conversation')}.")
        return
    entries = []
    for path in stored_paths():
        with suppress(FileNotFoundError):
            entries.append(_entry(path))
    if output == "json":
        show(as_json(entries))
    elif not entries:
        note("No conversations are saved yet. `minillm run MODEL` starts one.")
    else:
        rows = [("ID", "SAVED", "EXCHANGES", "MODEL", "FIRST QUESTION"), *map(_row, entries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        show("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def _entry(path: Path) -> dict[str, Any]:
    """A file that cannot be read is listed too, with the cause."""
    conversation, setup, problem = Conversation(), Setup(""), None
    try:
        conversation, setup = read(path, read_image=lambda *_: None)
    except (InputError, PermissionError) as error:
        problem = str(error)
    questions = conversation.questions
    return {
        "id": path.stem,
        "saved": datetime.fromtimestamp(int(path.stat().st_mtime)).astimezone().isoformat(),
        "exchanges": len(questions),
        "one_off": is_one_off(path),
        "model": setup.model,
        "first_question": excerpt(conversation.turns[questions[0]]) if questions else "",
        "path": str(path),
        "error": problem,
    }


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    saved, exchanges = datetime.fromisoformat(entry["saved"]), "one-off" if entry["one_off"] else entry["exchanges"]
    about = entry["error"] or entry["first_question"]
    return entry["id"], f"{saved:%F %R}", str(exchanges), Path(entry["model"]).name, about
