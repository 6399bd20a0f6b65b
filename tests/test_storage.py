"""What killed writers leave behind."""

import os
import subprocess
import sys
from collections import namedtuple

import pytest

from minillm import storage
from minillm.storage import atomic, require_space

WRITER = """
import pathlib, sys
from minillm.storage import atomic
with atomic(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def writer(tmp_path, monkeypatch):
    """A process that is in the middle of writing out/model.gguf."""
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, "-c", WRITER, tmp_path / "out" / "model.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def write(path):
    with atomic(path) as temporary:
        temporary.write_text("whole")


def files(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("folder", "cache"), [("out", "another cache"), ("elsewhere", "cache")])
def test_the_next_write_removes_what_a_killed_one_left(writer, tmp_path, monkeypatch, folder, cache):
    writer.kill()
    writer.wait()
    assert len(files(tmp_path / "out")) == 1
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path / cache))
    write(tmp_path / folder / "next")
    assert files(tmp_path / "out") | files(tmp_path / cache) <= {"next"}


def test_its_space_counts_as_free(writer, tmp_path, monkeypatch):
    writer.kill()
    writer.wait()
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda folder: usage(4 - 4 * len(files(folder))))
    require_space(tmp_path / "out", 4)


def test_a_running_write_is_left_alone(writer, tmp_path):
    write(tmp_path / "out" / "next")
    writer.communicate()
    assert writer.returncode == 0 and (tmp_path / "out" / "model.gguf").read_text() == "half"
    assert files(tmp_path) == {"model.gguf", "next"}


def test_one_whose_writer_cannot_be_seen_goes_only_when_it_is_old(tmp_path):
    unsigned, foreign = f".{'a' * 32}.partial", f".00000000-999999999-{'a' * 32}.partial"
    for name in (unsigned, foreign, "mine.partial"):
        (tmp_path / name).write_text("half")
    write(tmp_path / "next")
    assert files(tmp_path) == {unsigned, foreign, "mine.partial", "next"}
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    write(tmp_path / "next")
    assert files(tmp_path) == {"mine.partial", "next"}
