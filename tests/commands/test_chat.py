import os
from dataclasses import replace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import minillm
from minillm.commands.chat import Chat
from minillm.commands.conversation import Conversation, Setup, read
from minillm.commands.conversation_store import ConversationFile
from minillm.runtime.request import Request
from minillm.runtime.settings import Settings
from tests.commands.scripted import saying, stored
from tests.models import tiny_model
from tests.talk import LETTERS, runtime_of


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with minillm.load(tiny_model(tmp_path), backend="cpu", context=200) as model:
        settings = Settings(max_tokens=5, seed=1, logit_bias=LETTERS)
        yield Chat(runtime_of(model), Setup("tiny"), Conversation(), ConversationFile(), settings, None, quiet=False)


def type_in(chat, keys):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys + "\x04")
        chat.loop()


def said(chat, role):
    return [message["content"] for message in chat.conversation.turns if message["role"] == role]


def test_editing_pasting_and_ctrl_c_at_the_prompt(chat, data_folder):
    type_in(chat, "ac\x1b[Db\r" + "\x1b[200~one\r\ntwo\x1b[201~\r" + "never sent\x03" + "x\x1b\ry\r" + "//etc\r")
    assert said(chat, "user") == ["abc", "one\ntwo", "x\ny", "/etc"]
    assert "abc" in (data_folder / "chat-history").read_text()


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ('"""\r/clear\r\r  b\r"""', "/clear\n\n  b"),
        ('"""a\rb"""', "a\nb"),
        ('"""\r """doc"""\rx\r"""', ' """doc"""\nx'),
        ('"""doc""" is what?', '"""doc""" is what?'),
    ],
)
def test_triple_quotes_hold_several_lines(chat, keys, sent):
    type_in(chat, f'/system """be\rkind"""\r{keys}\r')
    assert [message["content"] for message in chat.conversation.seen[:-1]] == ["be\nkind", sent]


def test_commands(chat, capsys):
    type_in(chat, "/system be kind\rhi\r/clear\r/help\r\rbye\r/exit\rafter\r")
    assert (chat.conversation.system, said(chat, "user")) == (({"role": "system", "content": "be kind"},), ["bye"])
    err = capsys.readouterr().err
    assert "/system TEXT" in err and "reused" in err


def test_system_shows_the_models_own_message_until_another_is_set(chat, capsys):
    chat.runtime.modelfile = replace(chat.runtime.modelfile, system="You are Mario.")
    type_in(chat, "/system\r/system be kind\r/system\r")
    assert capsys.readouterr().err.endswith("You are Mario.\nThe system message is set.\nbe kind\n")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("/sav a", "/sav is not a command. Did you mean /save? /help lists them"),
        ("/load", "Type /load FILE"),
        ("/load absent", "absent: No such file"),
        ("/read .", "error: .: "),
        ("/read -", "./-: No such file"),
        ("/read llama-F32.gguf", "is a GGUF model"),
        ("/save llama-F32.gguf", "not a saved conversation"),
        ("/set temp", "/set temp 0.2"),
        ("/set temp 0,2", "a number from 0 to 1000"),
        ("/set top-k 0.5", "whole number"),
        ("/set heat 1", "they are temp, "),
        ("/set reasoning on", "cannot be turned on"),
    ],
)
def test_a_mistake_says_what_to_type_and_loses_nothing(chat, capsys, line, advice):
    chat.handle("hi")
    before = chat.conversation, chat.settings, chat.reasoning
    chat.handle(line)
    assert advice in capsys.readouterr().err and (chat.conversation, chat.settings, chat.reasoning) == before


def test_set_changes_the_next_answer(chat, capsys):
    type_in(chat, "/set temp 0.2\r/set parameter top_k 1\r/set --n-predict=0\r/set\rhi\r")
    assert (chat.settings.temperature, chat.settings.top_k, said(chat, "assistant")) == (0.2, 1, [""])
    assert "temp 0.2\nn-predict 0\nseed 1\ntop-k 1\n" in capsys.readouterr().err


def test_retry_answers_anew_despite_a_seed_and_undo_takes_back(chat, capsys):
    type_in(chat, "/retry\r/undo\rone\rtwo\r")
    assert capsys.readouterr().err.count("error: there is no") == 2
    first = said(chat, "assistant")
    chat.handle("/retry")
    assert said(chat, "user") == ["one", "two"] and first[0] == said(chat, "assistant")[0]
    assert first[1] != said(chat, "assistant")[1]
    chat.handle("/undo")
    assert (said(chat, "user"), said(chat, "assistant")) == (["one"], first[:1])
    assert stored() == [["one", first[0]]]
    chat.handle("/undo")
    assert stored() == []


def test_read_sends_files_with_the_next_message_only(chat, tmp_path, capsys):
    (tmp_path / "a b").write_bytes(b"\xef\xbb\xbfone\r\n")
    (tmp_path / "c").write_text("two")
    (tmp_path / "long").write_text("word " * 500)
    type_in(chat, "/read 'a b'\r/read long\r/read c\r/undo\r/read a\\ b \rwhy\rhow\r")
    assert said(chat, "user") == ["a b:\n```\none\n```\n\n" * 2 + "why", "how"]
    assert "the context is 200" in capsys.readouterr().err


def test_save_and_load(chat, tmp_path):
    type_in(chat, "/system hi\rone\r/save talk.json\rtwo\r")
    whole = chat.conversation
    type_in(chat, "/system other\r/clear\r/load talk.json\rtwo\r/save talk.json\r")
    assert chat.conversation == whole == read(tmp_path / "talk.json")[0]


def test_clear_and_load_leave_the_conversation_before_them(chat):
    type_in(chat, "one\r/save talk.json\r/clear\r/system hi\r/clear\rtwo\r/load talk.json\rthree\r")
    assert sorted(texts[::2] for texts in stored()) == [["one"], ["one", "three"], ["two"]]


@pytest.fixture
def disk(monkeypatch):
    """It is full until `disk.clear()`."""
    full = [True]

    def failing(function):
        def write(*arguments):
            if full:
                raise OSError(28, "No space left on device")
            return function(*arguments)

        return write

    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    monkeypatch.setattr(FileHistory, "store_string", failing(FileHistory.store_string))
    return full


def test_what_a_full_disk_held_up_is_saved_once_there_is_room(chat, disk, data_folder, capsys, monkeypatch):
    handle = chat.handle
    monkeypatch.setattr(chat, "handle", lambda line: disk.clear() if line == "room" else handle(line))
    type_in(chat, "one\rtwo\r/clear\rthree\rroom\r/help\r")
    assert sorted(texts[::2] for texts in stored()) == [["one", "two"], ["three"]]
    history = FileHistory(data_folder / "chat-history").load_history_strings()
    assert [*history] == ["/help", "room", "three", "/clear", "two", "one"]
    err = capsys.readouterr().err
    assert err.count("No space left") == err.count("is saved now") == 1


def test_leaving_an_unsaved_conversation_takes_two_tries_and_is_an_error(chat, disk, capsys):
    with pytest.raises(minillm.InputError, match=r"was not saved: .*No space left"):
        type_in(chat, "one\r/exit\rtwo\r")
    assert said(chat, "user") == ["one", "two"] and "use /save FILE" in capsys.readouterr().err


def test_a_data_folder_that_cannot_be_written_leaves_save(chat, data_folder, tmp_path):
    (data_folder / "conversations").touch()
    (data_folder / "chat-history").mkdir()
    type_in(chat, "one\r/exit\r/save talk.json\r")
    assert read(tmp_path / "talk.json")[0] == chat.conversation


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(chat, monkeypatch):
    step, calls = chat.runtime.runner.engine.step, iter(range(100))

    def interrupted(spans, keep):
        if next(calls) in (2, 3):  # in the first answer, and before the retry has a token
            raise KeyboardInterrupt
        return step(spans, keep)

    monkeypatch.setattr(chat.runtime.runner.engine, "step", interrupted)
    type_in(chat, "one\r/retry\rtwo\r")
    assert said(chat, "user") == ["one", "two"]
    assert 0 < len(said(chat, "assistant")[0]) <= 4 < len(said(chat, "assistant")[1])


def test_a_full_context_says_what_it_drops_and_still_saves_it(chat, capsys):
    asked = [f"question {letter}" for letter in "abcdefgh"]
    type_in(chat, "/system hi\r" + "\r".join(asked) + "\r" + "long " * 200 + "\r")
    err = capsys.readouterr().err
    dropped = [line.removeprefix("  > ") for line in err.splitlines() if line.startswith("  > ")]
    system, *seen = chat.conversation.seen
    assert dropped and dropped + [message["content"] for message in seen[::2]] == asked
    assert system["content"] == "hi" and "context of 200" in err.splitlines()[-1]
    assert stored()[0][::2] == asked


def exchanges(*questions):
    conversation = Conversation()
    for question in questions:
        conversation = conversation.then("user", question).then("assistant", "a")
    return conversation


OLD_AND_RECENT = exchanges("9" * 60, "b")


@pytest.mark.parametrize(
    ("questions", "first"),
    [
        (["9" * 170, "b"], 0),  # it all fits, though with little room
        (["8" * 80, "9" * 120, "b"], 2),  # only the first document must go
        (["9" * 20] * 10, 12),  # of short ones, enough go to last for a while
    ],
)
def test_a_document_is_dropped_only_if_it_does_not_fit(chat, questions, first):
    chat.runtime.chat_template = "{{ messages | map(attribute='content') | join }}"
    chat.conversation = exchanges(*questions)
    chat.handle("go")
    assert len(chat.conversation.questions) == len(questions) + 1 and chat.conversation.first == first


def test_undo_brings_back_what_was_dropped(chat):
    chat.conversation = OLD_AND_RECENT
    chat.handle("9" * 90)
    assert chat.conversation.first == 2
    chat.handle("/undo")
    assert chat.conversation == OLD_AND_RECENT


@pytest.mark.parametrize("padding", range(4))  # so that the context ends at each byte of a character
@pytest.mark.parametrize("stop", [(), ("🙂" * 30 + "!",)])
def test_old_turns_make_way_in_the_middle_of_an_answer(chat, capsys, monkeypatch, padding, stop):
    chat.conversation = OLD_AND_RECENT
    text = "." * padding + "🙂" * 30
    monkeypatch.setattr(Request, "choose", saying(text + "!"))
    chat.settings = Settings(stop=stop)
    chat.handle("go")
    out, err = capsys.readouterr()
    expected = "." * padding if stop else text + "!"
    assert out.strip() == said(chat, "assistant")[-1] == expected
    assert "Dropped 1 old exchange" in err and "stopped" not in err


def test_an_answer_that_goes_on_keeps_its_grammar_and_its_limit(chat, capsys):
    chat.conversation = OLD_AND_RECENT
    chat.settings = Settings(grammar='root ::= "1" "2"{125} "3"')
    chat.handle("go")
    assert said(chat, "assistant")[-1] == "1" + "2" * 125 + "3" and chat.conversation.first == 2
    chat.settings = replace(chat.settings, max_tokens=120)
    type_in(chat, "/undo\rgo\r")
    assert said(chat, "assistant")[-1] == "1" + "2" * 119 and chat.conversation.first == 2
    chat.settings = Settings(grammar='root ::= "2"{900}')
    chat.handle("go")
    assert "stopped: the context of 200 tokens is full" in capsys.readouterr().err


def test_gpt_oss_is_reminded_of_its_answers_without_their_channels(chat, monkeypatch):
    chat.runtime.chat_template = "{% for m in messages %}<|channel|>final<|message|>{{ m.content }}{% endfor %}"
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes"
    monkeypatch.setattr(Request, "choose", saying(text))
    chat.settings = Settings()
    chat.handle("hi")
    assert chat.conversation.turns[-1] == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
