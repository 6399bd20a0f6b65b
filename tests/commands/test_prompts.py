"""How `run` makes a prompt of its argument, files and standard input, and what it keeps for --continue."""

import io
import os
import sys
from contextlib import contextmanager

import pytest

from minillm.commands import main
from minillm.runtime.request import Request
from tests.commands.scripted import saying
from tests.models import tiny_model

A, B = "a.txt:\n```\none\n```", "b.md:\n````\n```two```\n````"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{{ messages | map(attribute='content') | join('|') }}"
    return tiny_model(tmp_path_factory.mktemp("model"), **{"tokenizer.chat_template": template})


@pytest.fixture
def run(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n")
    (tmp_path / "b.md").write_text("```two```")
    return lambda *arguments, **status: command("run", model, "--backend", "cpu", *arguments, **status)


@contextmanager
def piped(data):
    """A real pipe as descriptor 0."""
    (reader, writer), earlier, stdin = os.pipe(), os.dup(0), sys.stdin
    os.write(writer, data)
    os.close(writer)
    os.dup2(reader, 0)
    try:
        with open(reader) as sys.stdin:
            yield sys.stdin
    finally:
        sys.stdin = stdin
        os.dup2(earlier, 0)
        os.close(earlier)


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Why?"], "Why?"),
        (["-f", "a.txt"], "one"),
        (["-f", "a.txt", "Why?"], f"{A}\n\nWhy?"),
        (["-f", "a.txt", "-f", "b.md"], f"{A}\n\n{B}"),
        (["-f", "a.txt", "-f", "b.md", "-p", "Compare"], f"{A}\n\n{B}\n\nCompare"),
        (["-p", r"a\nb"], r"a\nb"),
        (["-e", "-p", r"é\n\\n\x41\d", "--system", r"\t"], "\t|é\n\\nA\\d"),
    ],
)
def test_arguments_and_files(run, arguments, prompt):
    assert run(*arguments, "--print-prompt") == (prompt, "")


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ([], r"di\nff"),
        (["-e", "Why?"], "di\\nff\n\nWhy?"),
        (["-f", "-", "-p", "Why?"], "di\\nff\n\nWhy?"),
        (["-f", "a.txt", "Why?"], f"{A}\n\ndi\\nff\n\nWhy?"),
        (["-f", "-", "-f", "a.txt", "Why?"], f"di\\nff\n\n{A}\n\nWhy?"),
    ],
)
def test_piped_text_comes_before_the_question(run, arguments, prompt):
    with piped(b"di\\nff\n"):
        assert run(*arguments, "--print-prompt") == (prompt, "")


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf \r\n"])
def test_an_empty_pipe_or_file_is_refused(run, tmp_path, data):
    with piped(data):
        assert "standard input is empty" in run("Review this", status=1).err
        assert run("-p", "Why?", "--print-prompt").out == "Why?"
    (tmp_path / "none.txt").write_bytes(data)
    out, err = run("-f", "a.txt", "-f", "none.txt", "-p", "Compare", status=1)
    assert not out and "none.txt is empty" in err


@pytest.mark.parametrize("arguments", [["-p", "one"], ["-f", "a.txt"]])
def test_a_scripts_flags_leave_stdin_alone_and_say_so(run, arguments):
    with piped(b"next line") as stdin:
        out, err = run(*arguments, "--print-prompt")
        assert out == "one" and "add -f -" in err
        assert run(*arguments, "--print-prompt", "-q") == (out, err)
        assert stdin.read() == "next line"


def test_a_files_name_is_a_prompt_only_with_the_flag(run):
    assert "use -f a.txt" in run("a.txt", "--print-prompt", "-q", status=1).err
    assert run("-p", "a.txt", "--print-prompt").out == "a.txt"


class Endless(io.RawIOBase):
    given = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.given += len(buffer)
        assert self.given < 4 << 20
        buffer[:] = b"y" * len(buffer)
        return len(buffer)


def test_an_endless_pipe_is_refused_early(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    assert "standard input does not fit in a context of 512" in run("-f", "-", status=1).err


def test_quiet_prints_only_the_answer_and_stops_take_escapes(run, monkeypatch):
    monkeypatch.setattr(Request, "choose", saying("one\ntwo"))
    assert run("hi", "-q", "-e", "--stop", r"\n") == ("one\n", "")
    assert run("hi", "-q", "--stop", r"\n") == ("one\ntwo\n", "")


def test_a_pipe_gets_no_carriage_returns_on_windows(model, monkeypatch):
    monkeypatch.setattr(Request, "choose", saying("é\nb\r\n\x1b"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252", newline="\r\n"))
    with pytest.raises(SystemExit):
        main(["run", str(model), "--backend", "cpu", "hi"])
    assert pipe.getvalue() == "é\nb\r\n\x1b\n".encode()


def test_continue_follows_a_persons_questions_and_not_a_scripts(run, monkeypatch):
    monkeypatch.setattr(Request, "choose", saying("yes"))
    run("-p", "script")
    assert "no conversation to continue" in run("--continue", "a", status=1).err
    run("one", "--system", "kind")
    run("-f", "a.txt")
    run("--continue", "-p", "two")
    assert run("--continue", "three", "--print-prompt").out == "kind|one|yes|two|yes|three"
