"""The line editor of a conversation: history, completion, and messages of several lines."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completion, NestedCompleter, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from minillm.commands.terminal import note
from minillm.storage import data_folder

_QUOTES = '"""'


def open_editor(usages: Iterable[str], settings: Iterable[str], saving: bool) -> PromptSession[str]:
    """`usages` are such as `/read FILE`. Tab completes a command, and then a file's or a setting's name."""
    keys, in_block = KeyBindings(), Condition(lambda: _is_open(get_app().current_buffer.text))
    for bind in (keys.add("escape", "enter"), keys.add("enter", filter=in_block)):
        bind(lambda event: event.current_buffer.insert_text("\n"))
    arguments = {"FILE": PathCompleter(expanduser=True), "NAME": WordCompleter([*settings], WORD=True)}
    commands = {usage.split()[0]: arguments.get(usage.partition(" ")[2].partition(" ")[0]) for usage in usages}
    return PromptSession(
        "> ",
        history=_History(data_folder() / "chat-history") if saving else InMemoryHistory(),
        key_bindings=keys,
        completer=_Commands(commands),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stderr) if sys.stderr.isatty() else None,  # stdout may be a transcript
    )


class _Commands(NestedCompleter):
    """Its parent takes a slash for the end of a word."""

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        if " " in document.text_before_cursor:
            return super().get_completions(document, event)
        return WordCompleter([*self.options], WORD=True).get_completions(document, event)


def unquoted(text: str) -> str:
    """The inside of a block in triple quotes. Any other text is itself."""
    block = text.strip()
    if len(block) >= 2 * len(_QUOTES) and block.startswith(_QUOTES) and block.endswith(_QUOTES):
        return block[len(_QUOTES) : -len(_QUOTES)].strip("\n")
    return text


def _is_open(text: str) -> bool:
    """Quotes come in pairs, as a docstring's in a block do. Three on a line of their own always close it."""
    block = text.removeprefix("/system ").strip()
    if not block.startswith(_QUOTES) or block.endswith(f"\n{_QUOTES}"):
        return False
    return block.count(_QUOTES) % 2 == 1 or ("\n" in block and not block.endswith(_QUOTES))


class _History(FileHistory):
    """Its parent lets a full disk end the program. Here, lines that cannot be written wait for the next one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path, self._unwritten = path, list[str]()

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError as error:
            note(f"warning: earlier lines cannot be recalled: {self._path}: {error.strerror}")
            return []

    def store_string(self, string: str) -> None:
        self._unwritten.append(string)
        with suppress(OSError):  # the conversation is saved to the same folder, and that reports the cause
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)  # what people type is private
            while self._unwritten:
                super().store_string(self._unwritten[0])
                del self._unwritten[0]
