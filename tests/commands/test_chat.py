import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import minillm
from minillm.commands.chat import Chat
from minillm.runtime.settings import Settings
from tests.models import tiny_model
from tests.talk import LETTERS, runtime_of


@pytest.fixture
def chat(tmp_path):
    with minillm.load(tiny_model(tmp_path), backend="cpu", context=200) as model:
        yield Chat(runtime_of(model), [], None, Settings(max_tokens=5, seed=1, logit_bias=LETTERS))


def type_in(chat, keys):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys + "\x04")
        chat.loop()


def questions(chat):
    return [message["content"] for message in chat.turns[::2]]


def test_editing_pasting_and_ctrl_c_at_the_prompt(chat, data_folder):
    type_in(chat, "ac\x1b[Db\r" + "\x1b[200~one\r\ntwo\x1b[201~\r" + "never sent\x03" + "x\x1b\ry\r" + "//etc\r")
    assert questions(chat) == ["abc", "one\ntwo", "x\ny", "/etc"]
    assert "abc" in (data_folder / "chat-history").read_text()


def test_commands(chat, capsys):
    type_in(chat, "/system be kind\rhi\r/clear\r/help\r/nonsense\r\rbye\r/exit\rafter\r")
    assert (chat.system, questions(chat)) == ([{"role": "system", "content": "be kind"}], ["bye"])
    err = capsys.readouterr().err
    assert "/system TEXT" in err and "/nonsense is not a command" in err and "reused" in err


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(chat, monkeypatch):
    step, calls = chat.runtime.runner.engine.step, iter(range(100))

    def interrupted(spans):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return step(spans)

    monkeypatch.setattr(chat.runtime.runner.engine, "step", interrupted)
    type_in(chat, "one\rtwo\r")
    assert questions(chat) == ["one", "two"]
    assert 0 < len(chat.turns[1]["content"]) <= 4 < len(chat.turns[3]["content"])


def test_a_full_context_says_what_it_drops(chat, capsys):
    asked = [f"question {letter}" for letter in "abcdefgh"]
    type_in(chat, "/system hi\r" + "\r".join(asked) + "\r" + "long " * 200 + "\r")
    err = capsys.readouterr().err
    dropped = [line.removeprefix("  > ") for line in err.splitlines() if line.startswith("  > ")]
    assert dropped and dropped + questions(chat) == asked
    assert chat.system and "the context is 200" in err


def test_gpt_oss_is_reminded_of_its_answers_without_their_channels(chat, monkeypatch):
    chat.runtime.chat_template = "{% for m in messages %}<|channel|>final<|message|>{{ m.content }}{% endfor %}"
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes"
    monkeypatch.setattr("minillm.runtime.request.Request.text", text)
    chat.answer("hi")
    assert chat.turns[-1] == {"role": "assistant", "content": "yes"}
