import json
import os
import sys

import pytest

from minillm import InputError
from minillm.commands.conversation import Conversation, Setup, read, save

TALK = (
    Conversation().with_system("be kind").then("user", "héllo 你好\n").then("assistant", "hi", reasoning_content="hm")
)
SETUP = Setup("m.gguf")
# As the first release of this format wrote it.
VERSION_1 = """{"format": "minillm-conversation", "version": 1, "model": "m.gguf", "messages": [
{"role": "system", "content": "be kind"},
{"role": "user", "content": "héllo 你好\\n"},
{"role": "assistant", "content": "hi", "reasoning_content": "hm"}]}"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "talk.json"


def test_the_format(path):
    save(TALK._replace(first=2), path, SETUP)
    assert json.loads(path.read_bytes()) == json.loads(VERSION_1) and "你好".encode() in path.read_bytes()
    path.write_bytes(VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(path)[0] == TALK


def test_another_programs_messages_load_whole_but_are_not_replaced(path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}], "name": "ada"}, call]
    for stored in (messages, {"model": "other", "messages": messages}):
        path.write_text(json.dumps(stored))
        assert read(path)[0].turns == ({"role": "user", "content": "a", "name": "ada"}, call)
        with pytest.raises(InputError, match="not a saved conversation"):
            save(TALK, path, SETUP)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (VERSION_1[:100].encode(), "line 2 is not valid JSON"),
        (VERSION_1.replace(": 1,", ": 3,").encode(), "version 3.*upgrade"),
        (VERSION_1.encode("utf-16"), "not UTF-8"),
        (b"my notes", "line 1 is not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"name": "package"}', 'no list of "messages"'),
        (b'[{"role": "user", "content": "a"}, {"role": ["user"]}]', 'message 2 .* "role"'),
        (b'[{"role": "user", "content": [{"type": "input_file"}]}]', 'message 1 .* "content"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_neither_loaded_nor_replaced(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read(path)
    with pytest.raises(InputError, match=r"talk\.json"):
        save(TALK, path, SETUP)
    assert path.read_bytes() == data


def test_a_failed_write_leaves_the_earlier_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.touch()
    save(TALK, path, SETUP)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"talk\.json"):
        save(TALK.then("user", "more"), path, SETUP)
    assert read(path)[0] == TALK and os.listdir(path.parent) == [path.name]


@posix
def test_it_is_private_and_leaves_links_and_pipes_as_they_are(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path)
    save(TALK, link, SETUP)
    assert link.is_symlink() and read(path)[0] == TALK and path.stat().st_mode & 0o077 == 0
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="not a saved conversation"):
        save(TALK, pipe, SETUP)


def test_the_setup_is_kept_and_checked(path):
    save(TALK, path, setup := Setup("m.gguf", ["a.gguf:0.5"], 0, "{{ messages }}"))
    assert read(path) == (TALK, setup)
    path.write_text(path.read_text("utf-8").replace('"a.gguf:0.5"', "1"), "utf-8")
    with pytest.raises(InputError, match="wrong type"):
        read(path)
