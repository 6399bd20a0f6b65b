"""Packed weights on disk never give a wrong answer, and a model's file may change under it."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import minillm
from minillm.backends.cpu.matrices import disk, store
from tests.models import tiny_model

IDS = [1, 300, 301]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(disk, "LEAST_BYTES", 1)
    monkeypatch.setattr(disk, "SETTLED_SECONDS", 0)
    return tmp_path / "packed"


def model_file(tmp_path, seed=0):
    return tiny_model(tmp_path / str(seed), type_name="Q4_0", seed=seed)


def logits(path):
    with minillm.load(path, backend="cpu", threads=2) as model:
        return model.session().eval(IDS).tolist()


def packed_in_memory(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINILLM_PACKED_GIB", "0")
        return logits(path)


@pytest.fixture
def path(tmp_path):
    return model_file(tmp_path)


def test_a_second_load_packs_nothing(path, folder, monkeypatch):
    expected = packed_in_memory(path)
    assert not folder.exists()
    assert logits(path) == expected and len(list(folder.iterdir())) == 1
    monkeypatch.setattr(store, "for_rows", pytest.fail)
    assert logits(path) == expected


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-4097],
        lambda data: data + b"\0",
        lambda data: data[:9999] + bytes([data[9999] ^ 1]) + data[10_000:],
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
    ],
)
def test_a_damaged_entry_is_replaced(path, folder, spoil):
    expected = logits(path)
    (entry,) = folder.iterdir()
    sound = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(spoil(sound))
    assert logits(path) == expected and entry.read_bytes() == sound


def test_a_changed_file_with_the_same_size_and_date_gets_a_new_entry(tmp_path, path, folder):
    before, status, other = logits(path), path.stat(), model_file(tmp_path, seed=1)
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != logits(path) == packed_in_memory(other)
    assert len(list(folder.iterdir())) == 1


def test_a_file_that_was_just_written_is_not_kept(path, folder, monkeypatch):
    monkeypatch.setattr(disk, "SETTLED_SECONDS", 3600)
    logits(path)
    assert not folder.exists()


def test_the_least_recently_used_go_to_keep_the_bound(tmp_path, folder, monkeypatch):
    paths, entries = [model_file(tmp_path, seed) for seed in range(3)], []
    for age, path in enumerate(paths[:2]):
        logits(path)
        entries += set(folder.iterdir()) - set(entries)
        os.utime(entries[-1], (age, age))
    monkeypatch.setenv("MINILLM_PACKED_GIB", str(2.5 * entries[0].stat().st_size / 2**30))
    logits(paths[0])
    logits(paths[2])
    assert [entry.exists() for entry in entries] == [True, False] and len(list(folder.iterdir())) == 2


def test_a_bound_that_is_no_number_is_named(path, monkeypatch):
    monkeypatch.setenv("MINILLM_PACKED_GIB", "lots")
    with pytest.raises(minillm.InputError, match="MINILLM_PACKED_GIB"):
        logits(path)


@pytest.mark.parametrize("trouble", ["nearly full", "full", "read-only", "not a folder"])
def test_a_disk_that_takes_nothing_costs_only_packing(path, folder, monkeypatch, trouble):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC if trouble == "full" else errno.EROFS, trouble)

    expected = packed_in_memory(path)
    if trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    elif trouble == "not a folder":
        folder.touch()
    else:
        monkeypatch.setattr("pathlib.Path.replace" if trouble == "full" else "pathlib.Path.mkdir", refuse)
    assert logits(path) == expected and not list(folder.glob("*"))


SCRIPT = """
import os, pathlib, signal, sys, minillm
from minillm.backends.cpu.matrices import disk
disk.LEAST_BYTES, disk.SETTLED_SECONDS, disk.cache_folder = 1, 0, lambda: pathlib.Path(sys.argv[2]).parent
if sys.argv[3:]:
    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
print(minillm.load(sys.argv[1], backend="cpu", threads=1).session().eval([1, 300, 301]).tolist())
"""


def start(*arguments):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments], stdout=subprocess.PIPE, text=True)


def test_first_runs_at_once_agree_and_leave_one_entry(path, folder):
    expected = f"{packed_in_memory(path)}\n"
    assert [run.communicate()[0] for run in [start(path, folder) for _ in range(3)]] == [expected] * 3
    assert len(list(folder.iterdir())) == 1


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="this system has no SIGKILL")
def test_what_a_killed_writer_left_is_never_read_and_is_cleared(path, folder):
    expected = packed_in_memory(path)
    with start(path, folder, "kill") as run:
        assert run.wait() == -signal.SIGKILL
    (leftover,) = folder.iterdir()
    os.utime(leftover, (0, 0))
    assert logits(path) == expected and not leftover.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a mapped file")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("size", [0, 2000, None])
def test_copying_over_a_loaded_model_is_an_error_and_no_crash(tmp_path, path, backend, size):
    os.utime(path, (0, 0))
    with minillm.load(path, backend=backend) as model:
        model.session().eval(IDS)
        path.write_bytes(model_file(tmp_path, seed=1).read_bytes()[:size])
        with pytest.raises(minillm.ModelError, match="changed while the model was loaded"):
            list(model.generate("a"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a mapped file")
def test_a_file_replaced_by_renaming_goes_on_with_the_old_weights(tmp_path, path, folder):
    with minillm.load(path, backend="cpu") as model:
        before = model.session().eval(IDS)
        model_file(tmp_path, seed=1).replace(path)
        shutil.rmtree(folder)
        assert np.array_equal(model.session().eval(IDS), before)
