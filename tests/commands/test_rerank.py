import io
import json

import pytest

import minillm
from tests.arch.cases import case_model

TEXTS = ["a cat", "é 猫", "dogs bark", "a cat", "last"]


@pytest.fixture
def path(tmp_path):
    return case_model(tmp_path, "bert-ranking")


@pytest.fixture
def rerank(command, path):
    return lambda *given, **options: command("rerank", path, "--backend", "cpu", "-t", 1, "-c", 64, *given, **options)


def test_the_order_and_the_scores_are_pythons(rerank, path, monkeypatch):
    scores = minillm.load(path, backend="cpu", threads=1).rerank("pets", TEXTS).tolist()
    order = sorted(range(len(TEXTS)), key=lambda at: -scores[at])
    expected = [{"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}} for at in order]
    assert order != sorted(order) and json.loads(rerank("pets", *TEXTS, "-o", "json").out) == expected
    assert rerank("pets", *TEXTS).out == "".join(f"{scores[at]:.4f}\t{TEXTS[at]}\n" for at in order)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(("\ufeff" + "\r\n".join(TEXTS)).encode())))
    assert [*map(json.loads, rerank("pets", "-n", 4, "-o", "jsonl").out.splitlines())] == expected[:4]


def test_an_empty_line_is_left_out_and_still_counted(rerank, tmp_path):
    (file := tmp_path / "texts.txt").write_text("one\n\nthree\n")
    assert {each["index"] for each in json.loads(rerank("pets", "-f", file, "-o", "json").out)} == {0, 2}


def test_what_cannot_be_ranked_is_named(rerank, command, tmp_path):
    (file := tmp_path / "texts.txt").write_text("one\n" + "word " * 100)
    out, err = rerank("pets", "-f", file, status=1)
    assert not out and "texts.txt: line 2 has" in err
    assert rerank("pets", "-f", file, "--truncate").out.count("\n") == 2
    assert f"use -f {file}" in rerank("pets", file, status=1).err
    assert "query is empty" in rerank(" ", "a", status=1).err
    assert "no ranking head" in command("rerank", case_model(tmp_path, "bert"), "a", "b", "--backend=cpu", status=1).err
