"""When `run` saves and restores prompts, and how they go with their conversations."""

import re

import pytest

from minillm.commands import conversation_store
from minillm.commands.conversation import Conversation, Setup
from minillm.commands.conversation_store import ConversationFile, stored_paths
from minillm.runtime import prompt_store
from minillm.runtime.prompt_store import entries
from tests.models import tiny_model
from tests.test_prompt_cache import prompts  # noqa: F401

TEXT = " ".join(map(str, range(1000, 1150)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=2048)


@pytest.fixture
def document(tmp_path):
    (path := tmp_path / "report.txt").write_text(TEXT)
    return path


@pytest.fixture
def run(command, monkeypatch):
    """Returns whether the document was reused."""
    monkeypatch.setattr("minillm.hub.library.downloaded", lambda *_: [])

    def run(*arguments):
        speed = command("run", *arguments, "--backend", "cpu", "-t", 1, "-n", 2, "--temp", 0).err
        return int(re.search(r"prompt: (\d+) tokens", speed)[1]) < 80

    return run


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_follow_up_and_a_second_question_resume(run, document, tmp_path, family):
    model = tiny_model(tmp_path, family, context=2048)
    assert not run(model, "-f", document, "Which of these numbers are even? " * 9)
    assert run("--continue", "And odd?")
    assert run(model, "-f", document, "-p", "Sum them")


def test_no_save_and_scripts_leave_the_store_alone(run, model, document):
    run(model, "-f", document, "Why?", "--no-save")
    run(model, "-p", TEXT)
    assert not prompt_store.folder().exists()
    run(model, "-f", document, "Why?")
    before = {path: path.stat() for path in prompt_store.folder().iterdir()}
    assert not run(model, "-f", document, "How?", "--no-save") and not run("--continue", "How?", "--no-save")
    assert {path: path.stat() for path in prompt_store.folder().iterdir()} == before


def test_deleting_a_conversation_removes_what_no_other_has(run, command, model, document):
    run(model, "-f", document, "Why?")
    kept = entries()
    run(model, "-f", document, "A secret")
    run("--continue", "Another " * 40)
    run(model, "-f", document, "-p", "From a script")
    secret, first = (path.stem for path in stored_paths())
    command("conversations", "--delete", secret)
    assert entries() == kept
    command("conversations", "--delete", first)
    assert not [*prompt_store.folder().iterdir()]


def test_prompts_go_with_a_pruned_one_off_and_with_a_conversation_that_is_undone(run, model, document, monkeypatch):
    monkeypatch.setattr(conversation_store, "MOST_ONE_OFFS", 1)
    run(model, "-f", document, "Why?")
    first = entries()
    run(model, "-f", document, "How?")
    assert len(first - entries()) == 1 and len(first) == len(entries())
    (file := ConversationFile()).open(*stored_paths())
    file.save(Conversation(), Setup(""))
    assert not entries()
