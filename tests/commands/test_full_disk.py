"""A limit on file size makes the system take part of a write and refuse the rest, as a full disk does."""

import os
import subprocess
import sys

import pytest

from tests.models import tiny_model

pytest.importorskip("resource")
LIMITED = (
    "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); from minillm.__main__ import main; main()"
)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("bert", ["embed", "a cat", "--backend", "cpu"]),
        ("llama", ["batch", "-f", "in.jsonl", "-n", "1", "--backend", "cpu"]),
        ("llama", ["batch", "-f", "in.jsonl", "-n", "1", "--backend", "cpu", "-o", "answers.jsonl"]),
        ("llama", ["run", "-p", "a cat", "--print-prompt", "--backend", "cpu"]),
        ("llama", ["tokenize", "-p", "a cat", "--ids"]),
        ("llama", ["inspect", "-o", "json"]),
    ],
    ids=["embed", "batch", "batch to a file", "run", "tokenize", "inspect"],
)
def test_output_that_was_cut_short_is_an_error(tmp_path, command, monkeypatch, architecture, arguments, unbuffered):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    arguments = [arguments[0], tiny_model(tmp_path, architecture), *arguments[1:]]
    command(*arguments)  # fills the kernel cache, which the limit would prevent
    (tmp_path / "answers.jsonl").unlink(missing_ok=True)
    variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with open("out", "wb") as out:
        ended = subprocess.run(
            [sys.executable, "-c", LIMITED, *arguments], stdout=out, stderr=subprocess.PIPE, env=environment
        )
    assert (ended.returncode, ended.stderr) == (1, b"error: File too large\n")
