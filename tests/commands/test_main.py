import errno
import signal
import subprocess
import sys

import pytest

from minillm.commands import COMMANDS, main
from minillm.storage import atomic
from tools import command_docs


def test_the_reference_is_current():
    assert command_docs.PAGE.read_text(encoding="utf-8") == command_docs.page(), "run python tools/command_docs.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit) as ending:
        main([name, "--help"])
    assert ending.value.code == 0 and f"\n  minillm {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "out\x1b.gguf"), "out\\x1b.gguf: No space left on device"),
        (MemoryError(), "out of memory"),
    ],
)
def test_trouble_with_the_machine_is_one_line(monkeypatch, capsys, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("minillm.runtime.runtime.resolve", fail)
    with pytest.raises(SystemExit) as ending:
        main(["run", "model.gguf", "-p", "hi"])
    (line,) = capsys.readouterr().err.splitlines()
    assert ending.value.code == 1 and line.startswith(f"error: {message}")


def test_ctrl_c_while_starting_prints_no_traceback(tmp_path):
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    ended = subprocess.run([sys.executable, "-m", "minillm", "--help"], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"")


def test_serving_without_the_extra_says_what_to_install(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "minillm.server.app", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install starlette uvicorn" in command("serve", "model.gguf", status=1).err


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
        (fill_the_disk, 1, "error: {}: No space left on device\n"),
    ],
    ids=["killed", "full disk"],
)
def test_a_half_written_file_is_removed(command, monkeypatch, tmp_path, mishap, status, message):
    def convert(_):
        with atomic(tmp_path / "model.gguf") as temporary:
            temporary.write_text("half")
            mishap()

    monkeypatch.setattr("minillm.runtime.runtime.resolve", convert)
    assert command("run", "user/repo", "-p", "hi", status=status).err == message.format(tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
