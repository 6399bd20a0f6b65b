import json
import subprocess

import numpy as np
import pytest

import minillm
from tests.arch.cases import case_model
from tests.talk import MINILLM

TEXTS = ["a cat", "", "é 猫", "last"]


@pytest.fixture
def path(tmp_path):
    return case_model(tmp_path, "bert", type_name="Q8_0")


@pytest.fixture
def embed(command, path):
    return lambda *arguments, **options: command("embed", path, "--backend", "cpu", "-c", 64, *arguments, **options)


def vectors(out):
    return np.array([*map(json.loads, out.splitlines())], np.float32)


def test_arguments_and_lines_give_pythons_bits(embed, path, tmp_path):
    expected = minillm.load(path, backend="cpu").embed(TEXTS)
    (file := tmp_path / "texts.txt").write_bytes(("\ufeff" + "\r\n".join(TEXTS)).encode())
    np.testing.assert_array_equal(vectors(embed(*TEXTS).out), expected)
    np.testing.assert_array_equal(vectors(embed("-f", file).out), expected)
    together = json.loads(embed(TEXTS[3], "-f", file, "-f", file, "-o", "json").out)
    np.testing.assert_array_equal(np.float32(together), [expected[3], *expected, *expected])
    assert vectors(embed("a", "--dimensions", 8).out).shape == (1, 8)
    file.write_bytes(b"")
    assert json.loads(embed("-f", file, "-o", "json").out) == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"word " * 100, "tokens, and the model takes 64"),
        (b"w " * 3_000_000, "has over 4,194,304 bytes"),
        (b"caf\xe9", "is not UTF-8"),
    ],
    ids=["long", "huge", "latin-1"],
)
def test_a_bad_line_is_named_after_those_before_it_are_done(embed, tmp_path, line, message):
    (file := tmp_path / "texts.txt").write_bytes(b"one\ntwo\n" + line + b"\nfour\n")
    out, err = embed("-f", file, status=1)
    assert len(vectors(out)) == 2 and "texts.txt: line 3 " in err and message in err
    if line.isascii():
        assert len(vectors(embed("-f", file, "--truncate").out)) == 4


def test_a_pipes_line_is_answered_before_the_next_comes(path):
    arguments = [*MINILLM, "embed", path, "--backend", "cpu"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for line in (b"one\n", b"\n"):
            process.stdin.write(line)
            process.stdin.flush()
            assert len(json.loads(process.stdout.readline())) == 64
    assert process.returncode == 0


def test_a_lone_cr_stays_in_its_line(embed, path, tmp_path):
    (file := tmp_path / "texts.txt").write_bytes(b"one\rmore\ntwo\n")
    expected = minillm.load(path, backend="cpu").embed(["one\rmore", "two"])
    np.testing.assert_array_equal(vectors(embed("-f", file).out), expected)


def test_a_files_name_is_not_taken_for_a_text(embed, tmp_path):
    (file := tmp_path / "notes.txt").write_text("a cat")
    for name in (file, "-"):
        out, err = embed("a dog", name, status=1)
        assert not out and f"use -f {name}" in err
