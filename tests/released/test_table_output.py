"""A table's output of format 1 resumes. Never remake the fixtures."""

import shutil
from pathlib import Path

from tests.commands.conftest import command  # noqa: F401
from tests.models import tiny_model

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = "id,review\n1,a\n2,bb\n3,ccc\n"
FLAGS = ["-p", "Say: {review}", "--system", "be kind", "--backend", "cpu", "-t", "1", "-s", "1", "--stop", "e"]


def test_its_answers_stay_and_those_that_were_cut_are_redone(command, tmp_path):  # noqa: F811
    (rows := tmp_path / "in.csv").write_text(ROWS)
    out = Path(shutil.copy(FIXTURES / "table-output.csv", tmp_path / "out.csv"))
    shutil.copy(FIXTURES / "table-notes.jsonl", tmp_path / ".out.csv.minillm")
    batch = ["batch", tiny_model(tmp_path), "-f", rows, "-o", out, *FLAGS]
    assert "0 rows answered, and 3 kept" in command(*batch, "-n", 8).err
    assert out.read_bytes() == (FIXTURES / "table-output.csv").read_bytes()
    assert "1 row answered, and 2 kept" in command(*batch, "-n", 9).err
