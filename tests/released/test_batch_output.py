"""An output of format 1 resumes. Release da11e5a wrote the fixture, with `FLAGS` and -n 6; never remake it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.commands.conftest import command  # noqa: F401
from tests.models import tiny_model

FIXTURES = Path(__file__).parent / "fixtures"
FLAGS = ["--backend", "cpu", "-t", "1", "-s", "1", "--system", "be kind"]
ANSWERED = ("request-1", "request-2", "mine")  # request-4 is JSON that -n cut off, and request-5 is an error


def bodies(path):
    records = [*map(json.loads, path.read_bytes().splitlines())]
    assert len({record["custom_id"] for record in records}) == len(records)
    return {record["custom_id"]: record["response"] and record["response"]["body"] for record in records}


@pytest.fixture
def resume(command, tmp_path):  # noqa: F811
    def run(*flags, status):
        errors = command("batch", run.model, "-f", questions, "-o", run.out, *FLAGS, *flags, status=status).err
        return bodies(run.out), errors

    run.model, questions, run.out = tiny_model(tmp_path), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    questions.write_bytes((FIXTURES / "batch-input.jsonl").read_bytes().replace(b"question", b"prompt"))
    shutil.copy(FIXTURES / "batch-output.jsonl", run.out)
    return run


@pytest.mark.parametrize("limits", [[6, 99], [99]])
def test_its_answers_stay_and_the_rest_are_done(resume, limits):
    before = bodies(resume.out)
    for limit in limits:
        after, errors = resume("-n", limit, status=int(limit == 6))
        assert [after[name] for name in ANSWERED] == [before[name] for name in ANSWERED] and "3 kept" in errors
    assert json.loads(after["request-4"]["choices"][0]["message"]["content"]) == {"name": "abcdefghijklmnop"}
    assert after["request-5"]["choices"]


def test_other_flags_leave_it_as_it_is(resume):
    assert "other flags" in resume("-n", 6, "--temp", 0, status=1)[1]
    assert resume.out.read_bytes() == (FIXTURES / "batch-output.jsonl").read_bytes()


def test_once_resumed_it_knows_its_model_by_content(resume, tmp_path):
    resume("-n", 99, status=0)
    tiny_model(tmp_path, seed=1)
    assert "another model" in resume("-n", 99, status=1)[1]


def test_a_conversion_that_was_redone_with_more_keys_is_the_same_model(resume, tmp_path, monkeypatch):
    (folder := tmp_path / "models").mkdir()
    resume.model = tiny_model(folder, **{"general.sampling.top_k": 20})
    assert "another model" in resume("-n", 99, status=1)[1]
    monkeypatch.setattr("minillm.server.batch_resume.cache_folder", lambda: tmp_path)
    assert "3 kept" in resume("-n", 99, status=0)[1]
