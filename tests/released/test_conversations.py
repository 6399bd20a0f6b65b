"""The conversation that release da11e5a kept opens whole. That release wrote the fixture; never remake it."""

import json
import shutil
from pathlib import Path

import pytest

from minillm.commands import main
from minillm.commands.conversation import read
from minillm.commands.conversation_store import stored_paths
from tests.models import tiny_model

FIXTURE = Path(__file__).parent / "fixtures" / "last-conversation.json"
MESSAGES = json.loads(FIXTURE.read_bytes())["messages"]


def succeed(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(arguments)


def test_it_loads_as_a_file_from_save():
    """That release wrote both with one function."""
    conversation, setup = read(FIXTURE)
    assert (conversation.seen, setup.model) == (MESSAGES, "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_it_outlives_new_questions_and_is_continued_whole(data_folder, tmp_path, monkeypatch, capsys):
    model, asked_for = tiny_model(tmp_path), []
    monkeypatch.setattr("minillm.runtime.runtime.resolve", lambda name: asked_for.append(name) or model)
    shutil.copy(FIXTURE, data_folder)
    succeed("run", "--continue", "more", "--print-prompt", "--backend", "cpu")
    prompt = capsys.readouterr().out
    assert asked_for == ["HuggingFaceTB/SmolLM2-135M-Instruct"] and all(each["content"] in prompt for each in MESSAGES)

    succeed("run", str(model), "other", "-n", "1", "--backend", "cpu")
    succeed("conversations")
    assert "last-conversation" in capsys.readouterr().out
    succeed("run", "--resume", "last-conversation", "more", "-n", "1", "--backend", "cpu")
    continued, _other = stored_paths()
    assert read(continued)[0].seen[:-1] == [*MESSAGES, {"role": "user", "content": "more"}]
