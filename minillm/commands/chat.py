"""The conversation that `minillm run` opens at a terminal."""

import difflib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minillm.commands.answers import Answer
from minillm.commands.conversation import Conversation, Setup, excerpt, read, save
from minillm.commands.conversation_store import ConversationFile
from minillm.commands.editor import open_editor, unquoted
from minillm.commands.options import REASONING
from minillm.commands.prompts import STDIN, Document, compose, count_tokens, read_document
from minillm.commands.terminal import counted, note
from minillm.errors import ContextError, InputError
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings

_COMMANDS = {
    "/read FILE": "send a text file, a PDF or an image with the next message",
    "/retry": "answer the last message again",
    "/undo": "take back the last message and its answer, or a file not yet sent",
    "/set NAME VALUE": "change a setting, as in /set temp 0.2; with no name, show them",
    "/system TEXT": "set the system message; with no text, show it",
    "/save FILE": "save the conversation as JSON",
    "/load FILE": "go on with a copy of a conversation that was saved as JSON",
    "/clear": "start a new conversation, with the same system message",
    "/help": "show this",
    "/exit": "leave, as Ctrl-D does; minillm run --continue comes back",
}
_KEYS = {
    "//TEXT": "send a message that begins with a slash",
    '"""': "begin and end a message of several lines",
    "Alt-Enter": "start a new line; pasted lines stay one message too",
    "Tab": "complete a command, a file's name or a setting",
    "Up, Ctrl-R": "recall or search earlier messages",
    "Ctrl-C": "stop the answer and keep the conversation",
}
HELP = "\n".join(f"{typed:<16} {meaning}" for typed, meaning in (_COMMANDS | _KEYS).items())

# Named as the flags are.
_SETTINGS = {"temp": "temperature", "n-predict": "max_tokens", "seed": "seed"} | {
    name.replace("_", "-"): name
    for name in ("top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty")
}


class Chat:
    def __init__(
        self,
        runtime: Runtime,
        setup: Setup,
        conversation: Conversation,
        file: ConversationFile | None,
        settings: Settings,
        reasoning: bool | None,
        quiet: bool,
    ) -> None:
        self.runtime, self.conversation, self.settings, self.reasoning = runtime, conversation, settings, reasoning
        self._setup, self._quiet = setup, quiet
        self._files = [file] if file else []  # none with --no-save; the last is this conversation's
        self._failure: str | None = None  # why one of them is not up to date
        self._exported: Conversation | None = None  # by /save
        self._documents: list[Document] = []  # for the next message
        self._retries = 0

    def loop(self) -> None:
        editor = open_editor(_COMMANDS, [*_SETTINGS, "reasoning"], saving=bool(self._files))
        if not self._quiet:
            note("/help lists the commands, and Ctrl-D leaves.")
            self._recall("Resumed")
        try:
            self._converse(editor.prompt)
            self._flush()
            if self._at_risk():
                note("The conversation is not saved. Free some space or use /save FILE; leaving again gives it up.")
                self._converse(editor.prompt)
        finally:
            self._flush()
        if self._at_risk():
            raise InputError(f"the conversation was not saved: {self._failure}")

    def _converse(self, prompt: Callable[[], str]) -> None:
        with suppress(EOFError):
            while True:
                with suppress(KeyboardInterrupt):
                    self.handle(prompt())

    def handle(self, line: str) -> None:
        try:
            self._obey(line)
        except InputError as error:
            note(f"error: {error}")
        except BrokenPipeError:
            raise
        except OSError as error:
            note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        self._flush()

    def _keep(self, conversation: Conversation, new: bool = False) -> None:
        """A `new` one gets a file of its own, and the one before it stays as it is."""
        self.conversation = conversation
        if self._files:
            self._files += [ConversationFile()] if new else []
            self._files[-1].save(conversation, self._setup, self.runtime.scheduler.slots.settle)

    def _flush(self) -> None:
        """Try again each save that has failed, and say when that changes anything."""
        for file in self._files:
            file.flush()
        earlier, self._failure = self._failure, next((file.failure for file in self._files if file.failure), None)
        if self._failure and not earlier:
            note(f"warning: the conversation is not saved yet, and each message tries again: {self._failure}")
        elif earlier and not self._failure:
            note("The conversation is saved now.")

    def _at_risk(self) -> bool:
        exported = self.conversation == self._exported
        return any(file.failure for file in (self._files[:-1] if exported else self._files))

    def _obey(self, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case []:
                pass
            case ["/exit" | "/quit" | "/bye"]:
                raise EOFError
            case ["/help" | "/?"]:
                note(HELP)
            case ["/clear"]:
                self._documents = []
                self._keep(self.conversation.before(0), new=True)
                note("This is a new conversation.")
            case ["/system"]:
                system = self.conversation.system
                note(system[0]["content"] if system else self.runtime.modelfile.system or "There is no system message.")
            case ["/system", text]:
                self._keep(self.conversation.with_system(unquoted(text)))
                note("The system message is set.")
            case ["/read", name]:
                self._read(_path(name))
            case ["/retry"]:
                self._retry()
            case ["/undo"]:
                self._undo()
            case ["/set", *words]:
                self._set("".join(words).replace("=", " ").removeprefix("parameter ").split())  # Ollama's form too
            case ["/save", name]:
                path, replaced = _path(name), _path(name).exists()
                save(self.conversation, path, self._setup)
                self._exported = self.conversation
                note(f"Saved {self._exchanges()} to {path}{', in place of what it held' * replaced}.")
            case ["/load", name]:
                self._load(_path(name))
            case [word, *_] if word.startswith("/") and (word == "/" or word[1:].isalpha()):
                note(_mistyped(word))
            case _:
                self._ask(line[1:] if line.startswith("//") else unquoted(line))

    def _ask(self, question: str) -> None:
        if question.strip():
            asked = self.conversation.then("user", compose(self._documents, question))
            self._answer(asked, self.settings, after_files=question if self._documents else "")

    def _answer(self, asked: Conversation, settings: Settings, again: bool = False, after_files: str = "") -> None:
        answer = Answer(self.runtime, asked, settings, self.reasoning, self._quiet)
        answer.request.question_tokens = len(self.runtime.tokenizer.encode(after_files))

        def keep(answered: Conversation) -> None:
            if answer.request.tokens or not again:
                self._documents = self._documents if again else []
                self._keep(answered)

        try:
            answer.show_and_keep(keep)
        except KeyboardInterrupt:
            note("(stopped)")

    def _retry(self) -> None:
        if not (questions := self.conversation.questions):
            raise InputError("there is no message to answer again; type one first")
        self._retries += 1
        seed = self.settings.seed  # a fixed one would give the same answer
        settings = replace(self.settings, seed=seed + self._retries if seed >= 0 else seed)
        asked = self.conversation._replace(turns=self.conversation.turns[: questions[-1] + 1])
        self._answer(asked, settings, again=True)
        if settings.temperature == 0:
            note("At temp 0 the answer is the same every time; try /set temp 0.8")

    def _undo(self) -> None:
        if self._documents:
            note(f"{self._documents.pop().name} will not be sent.")
        elif questions := self.conversation.questions:
            note(f"Took back: {excerpt(self.conversation.turns[questions[-1]])}")
            self._keep(self.conversation.before(questions[-1]))
        else:
            raise InputError("there is nothing to take back")

    def _read(self, path: Path) -> None:
        runtime, name = self.runtime, "./-" if str(path) == STDIN else str(path)
        documents = [*self._documents, read_document(name, runtime, self._documents)]
        count = count_tokens(compose(documents, ""), runtime)
        if count >= runtime.context:
            raise ContextError(
                f"{path} makes a message of {count:,} tokens, and the context is {runtime.context}; "
                f"give only a part of it{runtime.more_room}"
            )
        self._documents = documents
        note(f"Read {path}. Now ask about it; the message has {counted(count, 'token')} so far.")

    def _load(self, path: Path) -> None:
        self._keep(read(path)[0], new=True)
        self._recall("Loaded")
        if not self.conversation.questions:
            note(f"Loaded {path}, which has no exchanges yet.")

    def _recall(self, verb: str) -> None:
        if questions := self.conversation.questions:
            question, *answers = map(excerpt, self.conversation.turns[questions[-1] :])
            note("\n  ".join([f"{verb} {self._exchanges()}, ending:", f"> {question}", *answers[-1:]]))

    def _exchanges(self) -> str:
        return counted(len(self.conversation.questions), "exchange")

    def _set(self, words: list[str]) -> None:
        if len(words) not in (0, 2):
            raise InputError("/set takes a name and a value, as in /set temp 0.2; /set alone shows the settings")
        names = [self._change(words[0].lstrip("-").lower().replace("_", "-"), words[1])] if words else []
        values = {name: f"{getattr(self.settings, field):.10g}" for name, field in _SETTINGS.items()}
        values["reasoning"] = next(word for word, wanted in REASONING.items() if wanted is self.reasoning)
        note("\n".join(f"{name} {values[name]}" for name in names or values))

    def _change(self, name: str, value: str) -> str:
        """Returns the setting's usual name."""
        if name == "reasoning":
            if value not in REASONING:
                raise InputError(f"reasoning must be {', '.join(REASONING)}, not {value!r}")
            self.runtime.reasoning(REASONING[value], self.settings)  # refuses what the model cannot do
            self.reasoning = REASONING[value]
            return name
        name = next((flag for flag, field in _SETTINGS.items() if field == name.replace("-", "_")), name)
        if name not in _SETTINGS:
            raise InputError(f"there is no setting {name}; they are {', '.join(_SETTINGS)} and reasoning")
        self.settings = self.settings.updated({_SETTINGS[name]: _number(value)})
        return name


def _number(text: str) -> float | str:
    """Any other text is left for the setting to refuse, which names its range."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _path(typed: str) -> Path:
    """A file that is dragged onto a terminal arrives in quotes, or with its spaces escaped."""
    if len(typed) > 2 and typed[0] == typed[-1] and typed[0] in "'\"":
        return Path(os.path.expanduser(typed[1:-1]))
    return Path(os.path.expanduser(typed.replace("\\ ", " ")))


def _mistyped(word: str) -> str:
    usages = {usage.split()[0]: f"{usage}, to {meaning}" for usage, meaning in _COMMANDS.items()}
    if word in usages:
        return f"Type {usages[word]}."
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(word.lower(), usages, 1, 0.7))
    return f"{word} is not a command.{guess} /help lists them, and /{word} sends it as text."
