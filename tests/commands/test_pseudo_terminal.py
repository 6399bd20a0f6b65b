"""`run` as a person meets it: a process of its own, on a real pseudo-terminal 40 columns wide."""

import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from minillm.commands.conversation import read
from tests.commands.scripted import stored
from tests.models import tiny_model
from tests.talk import MINILLM

fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
ROOT = Path(__file__).parents[2]
CODE = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]|\r")
PROMPT = "\x1b[?2004h"  # the editor asks for bracketed paste once it reads keys
HOSTILE = "\x1b]0;title\x07\x9b2J"
ANSWER = f"**Bold** words that go on for well over forty columns {HOSTILE}\r\n```python\nif a: b\n```"


class Terminal:
    def __init__(self, process, keyboard):
        self.process, self._keyboard, self._unread = process, keyboard, b""

    def until(self, text):
        """All that was written before `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._keyboard], [], [], 120)[0], self._unread
            self._unread += os.read(self._keyboard, 65536)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def close(self):
        """As its window would be. The descriptor stays valid, for the fixture to close."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._keyboard)

    def type(self, keys, until=PROMPT):
        os.write(self._keyboard, keys.encode())
        return until and self.until(until)


@pytest.fixture
def terminal(tmp_path):
    @contextmanager
    def opened(*arguments, says=None, environment=(), model=None, **streams):
        program = MINILLM if says is None else [sys.executable, "-m", "tests.commands.scripted", says]
        keyboard, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, b"".join(size.to_bytes(2, sys.byteorder) for size in (24, 40, 0, 0)))
        kept = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}

        def take_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            fcntl.ioctl(2, termios.TIOCSCTTY, 0)

        with subprocess.Popen(
            [*program, "run", model or tiny_model(tmp_path, context=100_000), "--backend", "cpu", *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], device) | streams,
            cwd=tmp_path,
            env=kept | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONPATH": str(ROOT), **dict(environment)},
            start_new_session=True,
            preexec_fn=take_terminal,
        ) as process:
            try:
                yield Terminal(process, keyboard)
            finally:
                process.kill()
                os.close(device)
                os.close(keyboard)

    return opened


def contents(conversation):
    return [message["content"] for message in conversation.turns]


def test_a_whole_conversation_and_its_return_after_a_kill(terminal, tmp_path):
    (tmp_path / "notes.txt").write_text(HOSTILE, encoding="utf-8")
    with terminal(says=ANSWER) as screen:
        screen.until(PROMPT)
        shown = screen.type('"""\rone\rtwo"""\r')
        assert "\x1b[1mBold\x1b[0m" in shown and "\x1b[34mif" in shown
        expected = "Bold words that go on for well over\nforty columns \\x1b]0;title\\x07\\x9b2J\n─── python\nif a: b\n"
        assert expected in CODE.sub("", shown)
        screen.type("/rea\t", until="d")
        screen.type(" not\t", until="es.txt")
        for line in ("", "why", "/retry", "/save talk.json", "/undo", "/set temp 0.2", "/load talk.json", "/undo"):
            shown += screen.type(f"{line}\r")
        assert "Took back: notes.txt: ``` \\x1b]0;title" in shown and not re.search("\x1b]|[\x07\x9b]", shown)
    assert contents(read(tmp_path / "talk.json")[0]) == [
        "one\ntwo",
        ANSWER,
        f"notes.txt:\n```\n{HOSTILE}\n```\n\nwhy",
        ANSWER,
    ]

    with terminal("--continue", says="Yes") as screen:
        assert "Resumed 1 exchange, ending:\r\n  > one two" in screen.until(PROMPT)
        screen.type("more\r")
        screen.type("\x04", until="")
        assert screen.process.wait(120) == 0
    assert stored()[0] == ["one\ntwo", ANSWER, "more", "Yes"]


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(terminal):
    with terminal("-c", "0", "--grammar", 'root ::= "7"{60000}') as screen:
        screen.until(PROMPT)
        screen.type("hi\r", until="777")
        assert "(stopped)" in screen.type("\x03")
        assert "Took back: hi" in screen.type("/undo\r")


@pytest.mark.parametrize("ending", ["closed", "killed"])
@pytest.mark.parametrize("one_off", [False, True])
def test_the_exchange_under_way_outlives_the_process(terminal, ending, one_off):
    with terminal(*["hi"] * one_off, "-c", "0", "--grammar", 'root ::= "7"{60000}') as screen:
        if not one_off:
            screen.until(PROMPT)
            screen.type("hi\r", until="")
        screen.until("777")
        screen.close() if ending == "closed" else screen.process.terminate()
        assert screen.process.wait(120) != 0
    ((question, answer),) = stored()
    assert question == "hi" and answer.startswith("777")


def test_no_save_stores_nothing(terminal, data_folder):
    with terminal("--no-save", says="Yes") as screen:
        screen.until(PROMPT)
        screen.type("secret\r")
        assert "Yes" in screen.type("\x1b[A\r")  # the line can still be recalled
        screen.type("\x04", until="")
        assert screen.process.wait(120) == 0
    assert not [*data_folder.iterdir()]


def test_a_transcript_gets_the_models_own_bytes(terminal):
    with terminal("-q", says=ANSWER, stdout=subprocess.PIPE) as screen:
        screen.until(PROMPT)
        assert "tokens" not in screen.type("hi\r")
        screen.type("/exit\r", until="")
        assert screen.process.stdout.read() == ANSWER.encode() + b"\n"


@pytest.mark.parametrize(("arguments", "environment"), [(["--raw"], {}), ([], {"TERM": "dumb"})])
def test_raw_text_and_a_dumb_terminal_get_no_styles_and_no_controls(terminal, arguments, environment):
    with terminal("hi", *arguments, says=ANSWER, environment=environment) as screen:
        shown = screen.until("prompt: ")
    assert shown.startswith("**Bold** words") and not re.search("[\x1b\x07\x9b]", shown)


def test_reasoning_is_dim_and_apart(terminal, tmp_path):
    model = tiny_model(tmp_path, **{"tokenizer.chat_template": "{{ messages[0].content }}<think>{# </think> #}"})
    with terminal("hi", says="hm\n</think>\n\nYes", model=model) as screen:
        assert screen.until("prompt: ") == "\x1b[2mThinking...\x1b[0m\r\n\x1b[2mhm\x1b[0m\r\n\r\nYes\r\n"
