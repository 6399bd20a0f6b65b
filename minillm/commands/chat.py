"""The conversation that `minillm run` opens at a terminal."""

import os
import sys
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from minillm.commands.terminal import note, stream
from minillm.errors import ContextError, InputError
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.storage import data_folder
from minillm.text.replies import Reply, is_harmony

HELP = """\
/clear        forget the conversation
/system TEXT  set the system message; with no text, show it
/help         show this
/exit         leave, as Ctrl-D does
//TEXT        send a message that begins with a slash
Alt-Enter     start a new line; pasted lines stay one message too
Up, Ctrl-R    recall or search earlier messages
Ctrl-C        stop the answer and keep the conversation"""


class Chat:
    def __init__(self, runtime: Runtime, system: list[dict], reasoning: bool | None, settings: Settings) -> None:
        self.runtime, self.reasoning, self.settings = runtime, reasoning, settings
        self.system = system  # one message or none
        self.turns: list[dict[str, str]] = []

    def loop(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        screen = create_output(sys.stderr) if sys.stderr.isatty() else None  # stdout may be a transcript
        editor: PromptSession[str] = PromptSession("> ", history=_history(), key_bindings=keys, output=screen)
        note("/help lists the commands, and Ctrl-D leaves.")
        with suppress(EOFError):
            while True:
                with suppress(KeyboardInterrupt):
                    self.handle(editor.prompt())

    def handle(self, line: str) -> None:
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/exit" | "/quit" | "/bye"]:
                raise EOFError
            case ["/help" | "/?"]:
                note(HELP)
            case ["/clear"]:
                self.turns.clear()
                note("The conversation is cleared.")
            case ["/system"]:
                note(self.system[0]["content"] if self.system else "There is no system message.")
            case ["/system", text]:
                self.system = [{"role": "system", "content": text}]
                note("The system message is set.")
            case [word, *_] if word.startswith("/") and word[1:].isalpha():
                note(f"{word} is not a command in this form; /help lists them.")
            case _:
                try:
                    self.answer(line[1:] if line.startswith("//") else line)
                except InputError as error:
                    note(f"error: {error}")

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        request = self.runtime.request(self._fit(question), self.settings)
        try:
            stream(self.runtime, request)
        except KeyboardInterrupt:
            request.cancel()
            note("(stopped)")
        answer, template = request.text, self.runtime.template.source
        if is_harmony(template):  # other templates cut the reasoning out themselves, and this one refuses it
            answer = Reply(None, template, "").push(answer, final=True).content
        self.turns += [question, {"role": "assistant", "content": answer}]

    def _fit(self, question: dict[str, str]) -> list[int]:
        """The prompt, less the oldest exchanges if it would leave too little room for an answer."""

        def encode(dropped: int) -> list[int]:
            messages = [*self.system, *self.turns[dropped:], question]
            return self.runtime.template.encode(messages, reasoning=self.reasoning)

        context, ids = self.runtime.context, encode(0)
        if len(ids) <= context - min(context // 4, 1024):
            return ids
        if (alone := len(encode(len(self.turns)))) >= context:
            raise ContextError(f"that message makes a prompt of {alone} tokens, and the context is {context} (-c)")
        # What is kept must be computed again, so make room for several turns at once.
        dropped = 0
        while len(ids) > context // 2 and dropped < len(self.turns):
            dropped += 2
            ids = encode(dropped)
        if dropped:
            note(f"The context of {context} tokens is nearly full. Dropping the oldest exchanges:")
            for message in self.turns[:dropped:2]:
                words = " ".join(message["content"].split())
                note(f"  > {words[:60]}{'...' if len(words) > 60 else ''}")
            del self.turns[:dropped]
        return ids


def _history() -> History:
    path = data_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # what people type is private
    except OSError as error:
        note(f"warning: history will not be saved: {path}: {error.strerror}")
        return InMemoryHistory()
    return FileHistory(path)
