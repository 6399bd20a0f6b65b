"""What users stored with release a433d9c opens whole. That release wrote the fixtures; never remake them."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import minillm
from minillm.backends import open_backend
from minillm.commands import main
from minillm.picker.profile import load_cost_model, user_profile
from tests.models import tiny_model
from tests.talk import user

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.filterwarnings("error")
def test_a_tuning_profile(tmp_path):
    backend = open_backend("cpu")
    path = user_profile(backend.hardware)
    path.parent.mkdir()
    shutil.copy(FIXTURES / "profile.json", path)
    assert load_cost_model(backend.family, backend.hardware).costs == json.loads(path.read_bytes())["costs"]


def test_a_chat_history(tmp_path, data_folder, monkeypatch):
    shutil.copy(FIXTURES / "chat-history", data_folder)
    asked = []
    monkeypatch.setattr("os.isatty", lambda _: True)
    monkeypatch.setattr("minillm.commands.chat.Chat.handle", lambda _, line: asked.append(line))
    monkeypatch.setattr("prompt_toolkit.PromptSession.prompt", recalling())
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()), pytest.raises(SystemExit):
        main(["run", str(tiny_model(tmp_path)), "--backend", "cpu"])
    assert asked == ["/system be kind", "two\nlines", "héllo 你好"]


def recalling():
    """A prompt that gives the history's entries, oldest first, and then Ctrl-D."""
    entries = []

    def prompt(editor):
        entries[:] = entries or [EOFError, *editor.history.load_history_strings()]
        if (entry := entries.pop()) is EOFError:
            raise EOFError
        return entry

    return prompt


def test_a_pickled_model(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):  # its source is ~/llama-F32.gguf
        monkeypatch.setenv(variable, str(tmp_path))
    path = tiny_model(tmp_path)
    with pickle.loads((FIXTURES / "model.pickle").read_bytes()) as model, minillm.load(path, backend="cpu") as fresh:
        assert isinstance(model, minillm.Model)
        assert (model.context, model.chat_template) == (99, "{{ messages[0].content }}")
        options = {"max_tokens": 9, "seed": 1}
        assert "".join(model.chat(user("once"), **options)) == "".join(fresh.generate("once", **options))
        assert pickle.loads(pickle.dumps(model)).context == 99
