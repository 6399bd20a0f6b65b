"""What `run` keeps of each conversation, and how it is listed, continued and deleted."""

import json
import os
import signal
import sys
import warnings
from types import SimpleNamespace

import pytest

from minillm.commands import conversation_store
from minillm.commands.conversation import Conversation, Setup, read
from minillm.commands.conversation_store import ConversationFile, find, stored_paths
from minillm.runtime.model_file import ModelFile
from minillm.runtime.request import Request
from minillm.runtime.settings import Settings
from tests.commands.scripted import saying, stored
from tests.models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{{ messages | map(attribute='content') | join('|') }}"
    return tiny_model(tmp_path_factory.mktemp("model"), **{"tokenizer.chat_template": template})


@pytest.fixture
def run(command, monkeypatch):
    monkeypatch.setattr(Request, "choose", saying("yes"))
    monkeypatch.setattr("minillm.hub.library.downloaded", lambda *_: [])
    return lambda *arguments, **status: command("run", *arguments, "--backend", "cpu", **status)


@pytest.fixture
def listed(command):
    return lambda: json.loads(command("conversations", "-o", "json").out)


def test_each_conversation_is_listed_resumed_and_deleted_by_itself(run, command, listed, model):
    assert "No conversations" in command("conversations").err
    run(model, "one\x1b")
    run(model, "other")
    other, one = listed()
    assert (one["first_question"], one["model"], one["one_off"]) == ("one\x1b", str(model), True)
    assert f"Continuing {one['id']}" in run("--resume", one["id"], "two").err
    run("--continue", "three")
    assert stored() == [["one\x1b", "yes", "two", "yes", "three", "yes"], ["other", "yes"]]
    _, first, second = (line.split() for line in command("conversations").out.splitlines())
    assert (first[0], first[3:5], second[3]) == (one["id"], ["3", model.name], "one-off")

    assert "no conversation has" in command("conversations", "--delete", one["id"], "--delete", "../x", status=1).err
    command("conversations", "--delete", one["id"])
    assert [entry["id"] for entry in listed()] == [other["id"]]
    assert "no conversation has" in run("--resume", one["id"], "a", status=1).err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
def test_only_the_owner_can_read_them(run, model, data_folder):
    run(model, "one")
    run("--continue", "two")
    run(model, "other")
    assert [path.stat().st_mode & 0o077 for path in (data_folder / "conversations", *stored_paths())] == [0] * 3


def test_continue_brings_back_the_model_and_its_setup_in_any_folder(run, model, tmp_path, monkeypatch):
    (template := tmp_path / "template").write_text("{{ messages | map(attribute='content') | join('+') }}")
    monkeypatch.chdir(model.parent)
    run(model.name, "one", "--chat-template-file", template, "-c", 50)
    monkeypatch.chdir(tmp_path)
    assert run("--continue", "two", "--print-prompt").out == "one+yes+two"
    assert "context of 50" in run("--continue", "9" * 60, status=1).err
    assert run(model, "--continue", "two", "--print-prompt").out == "one|yes|two"


def test_continue_brings_back_the_adapters(run, model, tmp_path):
    ConversationFile().save(Conversation().then("user", "a"), Setup(str(model), [f"{tmp_path / 'gone.gguf'}:0.5"]))
    assert "gone.gguf does not exist" in run("--continue", "b", status=1).err


def test_a_lone_argument_is_never_taken_for_the_wrong_thing(run, model, monkeypatch):
    run(model, "one")
    assert "mistyped does not exist" in run("mistyped", "--continue", status=1).err
    assert "absent.gguf does not exist" in run("--continue", "absent.gguf", status=1).err
    assert run("--continue", model, "-p", "two", "--print-prompt").out == "one|yes|two"
    assert "name a model" in run(status=2).err
    monkeypatch.setattr("minillm.hub.library.downloaded", lambda *_: [SimpleNamespace(name="google/gemma")])
    assert "a question or the model google/gemma" in run("--continue", "Gemma", status=2).err
    assert run("--continue", "go", "--print-prompt").out == "one|yes|go"


def test_only_questions_that_were_never_continued_make_way(run, model, monkeypatch):
    monkeypatch.setattr(conversation_store, "MOST_ONE_OFFS", 2)
    run(model, "kept")
    run("--continue", "on")
    for question in "abc":
        run(model, question)
    assert [texts[0] for texts in stored()] == ["c", "b", "kept"]


def test_no_save_stores_and_changes_nothing(run, model, data_folder):
    run(model, "secret", "--no-save")
    assert not [*data_folder.iterdir()]
    run(model, "one")
    run("--continue", "secret", "--no-save")
    assert stored() == [["one", "yes"]]


@pytest.mark.parametrize("one_off", [False, True])
@pytest.mark.parametrize("takes_back", [False, True])
def test_two_terminals_on_one_conversation_lose_nothing(one_off, takes_back):
    start, setup = Conversation().then("user", "one"), Setup("m")
    ConversationFile(one_off).save(start, setup)
    left, right = ConversationFile(), ConversationFile()
    left.open(find(None))
    right.open(find(None))
    if takes_back:
        left.save(Conversation(), setup)
    for count in (1, 2):
        right.save(start.then("user", "right" * count), setup)
        left.save(start.then("user", "left" * count), setup)
    assert sorted(stored()) == [["one", "leftleft"], ["one", "rightright"]]


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not valid JSON"), ('{"format": "minillm-conversation", "version": 3}', "upgrade")]
)
def test_an_unreadable_conversation_is_named_and_left_alone(run, listed, model, text, cause):
    run(model, "one")
    (path := find(None)).write_text(text)
    assert cause in run("--continue", "two", status=1).err and cause in listed()[0]["error"]
    run(model, "other")
    assert path.read_text() == text and len(listed()) == 2


def test_a_follow_up_that_cannot_be_saved_fails(run, model, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    run(model, "one")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in run("--continue", "two", "-q", status=1).err
    assert "No space left" in run(model, "other", "-q").err
    assert stored() == [["one", "yes"]]


def test_signals_during_a_save_lose_nothing(run, model, monkeypatch):
    run(model, "one")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    run("--continue", "two", status=143)
    assert stored() == [["one", "yes", "two", "yes"]]


def test_a_follow_up_sees_its_document_or_is_refused(run, model, monkeypatch):
    prompts, choose = [], saying("yes")
    monkeypatch.setattr(Request, "choose", lambda *given: prompts.append(given[0].prompt_tokens) or choose(*given))
    run(model, "9" * 438, "-c", 500)
    assert "Dropped" not in run("--continue", "Shorter").err and prompts[-1] > 438

    run(model, "9" * 438, "-c", 500)
    assert "raise the context (-c)" in run("--continue", "8" * 70, status=1).err
    monkeypatch.setattr(Request, "choose", saying("7" * 100))
    out, err = run("--continue", "Longer", "-q", status=1)
    assert "is full" in err and "Dropped" not in err and len(out) < 62


def test_a_models_own_limit_holds_unless_the_flag_is_given(run, model, monkeypatch):
    monkeypatch.setattr("minillm.runtime.runtime.file_settings", lambda _: Settings(max_tokens=2))
    assert (run(model, "one").out, run(model, "one", "-n", -1).out) == ("ye\n", "yes\n")


def test_quiet_hides_nothing_that_bears_on_the_answer(run, model, monkeypatch):
    monkeypatch.setattr(ModelFile, "_check_head", lambda *_: warnings.warn("slow", stacklevel=1))
    assert "warning: slow" in run(model, "9" * 400, "-q").err
    run("--continue", "b")
    assert "Dropped 1 old exchange" in run("--continue", "8" * 300, "-q").err
    assert len(read(find(None))[0].questions) == 3
