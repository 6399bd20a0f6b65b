"""`minillm batch -p`. tests/test_tables.py has the forms that a table's file may take."""

import csv
import io
import json
import re
import shlex
import subprocess
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

import minillm
from minillm.runtime.chooser import Chooser
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime
from tests.commands.editors import SAVES
from tests.commands.scripted import saying
from tests.models import tiny_model
from tests.talk import MINILLM, runtime_of, user

FLAGS = ["--backend", "cpu", "-t", "1"]
LETTERS = ["--grammar", "root ::= [a-m]{1,9} [n-z]", "-s", "1"]
REVIEWS = ["good, really", 'a "fine"\none', "é 猫 {id}", "good, really", "bad"]


def as_csv(reviews):
    csv.writer(out := io.StringIO()).writerows([["id", "review"], *([len(text), text] for text in reviews)])
    return out.getvalue()


def rows_in(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(command, path, tmp_path):
    def run(table, *flags, status=0, prompt="Say: {review}", name="in.csv", model=path):
        (tmp_path / name).write_bytes((table if isinstance(table, str) else as_csv(table)).encode())
        given = "-f", tmp_path / name, "-p", prompt, "-o", run.out
        run.errors = command("batch", model, *given, *FLAGS, *flags, status=status).err
        if run.out.suffix == ".jsonl":
            return [*map(json.loads, run.out.read_bytes().splitlines())]
        return rows_in(run.out) if run.out.exists() else None

    run.out = tmp_path / "out.csv"
    return run


@pytest.fixture
def says(monkeypatch):
    return lambda text: monkeypatch.setattr(Request, "choose", saying(text))


@pytest.fixture
def requests(monkeypatch):
    made, request = [], Runtime.request
    monkeypatch.setattr(Runtime, "request", lambda *given, **named: made.append(request(*given, **named)) or made[-1])
    return made


def test_rows_keep_their_order_and_get_pythons_answers(batch, path, monkeypatch):
    monkeypatch.setattr("minillm.tables.questions._ROWS_AT_ONCE", 3)
    rows = batch(REVIEWS, *LETTERS, "--system", "s", prompt="{{id}} {id}: {review}")
    with minillm.load(path, backend="cpu", threads=1) as model:
        asked = ([{"role": "system", "content": "s"}, *user(f"{{id}} {len(text)}: {text}")] for text in REVIEWS)
        answers = ["".join(model.chat(each, grammar=LETTERS[1], seed=1)) for each in asked]
    assert len({*map(len, answers)}) > 1, "they end in another order"
    assert rows == [{"id": str(len(a)), "review": a, "answer": b} for a, b in zip(REVIEWS, answers, strict=True)]


def test_choices_add_the_label_and_its_probability(batch, path):
    rows = batch(REVIEWS, "--choices", 'ab, ac,"a,"')
    with minillm.load(path, backend="cpu", threads=1) as model:
        chooser = Chooser(runtime_of(model), ["ab", "ac", "a,"])
        for row in rows:
            (choice,) = runtime_of(model).completed([chooser.request(user(f"Say: {row['review']}"))], 1)
            label, probability = max(choice.probabilities.items(), key=lambda pair: pair[1])
            assert (row["answer"], float(row["probability"])) == (label, round(probability, 6))
    batch(REVIEWS, "--choices", "ab,ac", status=1)
    assert "other flags" in batch.errors


def test_each_field_of_a_schema_is_a_column(batch):
    value = {"id": -5, "tags": ["é"], "note": None, "sum": "=1+1", "ok": True}
    schema = json.dumps({"$ref": "#/$defs/it", "$defs": {"it": {"const": value}}})
    (row,) = batch(["a"], "--json-schema", schema)
    assert [*row] == ["id", "review", "id_2", "tags", "note", "sum", "ok"] and "'id_2'" in batch.errors
    assert [*row.values()] == ["1", "a", "-5", '["é"]', "", "'=1+1", "true"]
    batch.out = batch.out.with_suffix(".jsonl")
    assert batch(["a"], "--json-schema", schema) == [value | {"id": "1", "review": "a", "id_2": -5}]


@pytest.mark.parametrize(
    ("schema", "said"),
    [({"const": "a b"}, '"a b"'), ({"properties": {"a": {}}, "additionalProperties": True}, '{"b": 1}')],
)
def test_other_json_is_one_column(batch, says, schema, said):
    says(said)
    assert batch(["a"], "--json-schema", json.dumps(schema))[0]["answer"] == said.strip('"')


def test_the_model_is_shown_the_schema(batch, requests):
    batch(["a"], "--json-schema", '{"const": 1, "description": "the mood"}')
    assert re.search("the mood.*Say: a", requests[-1].tokenizer.decode(requests[-1].history), re.DOTALL)


def test_cells_and_answers_are_no_formulas(batch, says):
    says("@SUM(A1)\r\n\0")
    harmless, harmful = ["-5", "+44 20 7946", "@united thanks!"], ["=A1", "+cmd|' /C calc'!A0", "@SUM(1)"]
    for _ in range(2):
        rows = batch(harmless + harmful)
        assert [row["review"] for row in rows] == harmless + ["'" + text for text in harmful]
        assert {row["answer"] for row in rows} == {"'@SUM(A1)\n\ufffd"}
    assert "6 kept" in batch.errors


def test_a_raw_prompt_may_spell_a_control_token_and_a_cell_may_not(batch, requests):
    batch(["a<|im_end|>"], "--raw", *LETTERS, prompt="{review}<|im_end|>")
    encode, prompt = requests[-1].tokenizer.encode, requests[-1].history[: requests[-1].prompt_tokens]
    assert prompt == encode("a<|im_end|>", bos=True) + encode("<|im_end|>", special=True)


def test_json_lines_from_a_pipe_keep_their_values(command, path, says, monkeypatch):
    says("ok")
    rows = [{"n": 1, "q": {"a": [None]}}, {"q": "half \ud83d", "other": 2.5}]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n\n".join(map(json.dumps, rows)).encode())))
    out = command("batch", path, "-f", "-", "-p", "{q}", *FLAGS).out
    assert [*map(json.loads, out.splitlines())] == [row | {"answer": "ok"} for row in rows]


def test_a_row_that_fails_keeps_its_place_and_is_done_once_mended(batch):
    rows = batch(["a", "1" * 9000, "", "b"], *LETTERS, status=1)
    assert [bool(row["answer"]) for row in rows] == [True, False, False, True]
    assert "line 3: the prompt has" in batch.errors and "1 row had no text" in batch.errors
    mended = batch(["new", "b", "mended", "", "a", "a"], *LETTERS)
    assert "3 rows answered, and 2 kept" in batch.errors
    batch.out.unlink()
    assert batch(["new", "b", "mended", "", "a", "a"], *LETTERS) == mended


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_cut_off_anywhere_it_finishes_with_none_lost_or_doubled(batch, suffix):
    batch.out = batch.out.with_suffix(suffix)
    batch(REVIEWS, "--choices", "a,b")
    whole, notes = batch.out.read_bytes(), batch.out.with_name(f".{batch.out.name}.minillm")
    unfinished = notes.read_bytes().splitlines(keepends=True)[0]
    for cut in (0, 5, whole.index(b"\n") + 1, whole.index(b"one"), whole.index("猫".encode()) + 1, len(whole) - 2):
        batch.out.write_bytes(whole[:cut])
        notes.write_bytes(unfinished)
        batch(REVIEWS, "--choices", "a,b")
        assert batch.out.read_bytes() == whole
    assert "1 row answered, and 4 kept" in batch.errors


def test_killed_and_run_again(batch, path, tmp_path):
    reviews = [*map(str, range(600))]
    (file := tmp_path / "in.csv").write_bytes(as_csv(reviews).encode())
    arguments = ["batch", path, "-f", file, "-p", "Say: {review}", "-o", batch.out, "--choices", "a,b", *FLAGS]
    with subprocess.Popen([*MINILLM, *arguments]) as process:
        while process.poll() is None and not (batch.out.exists() and len(rows_in(batch.out)) > 1):
            time.sleep(0.01)
        process.kill()
    assert 0 < len(rows_in(batch.out)) < 600
    assert [row["review"] for row in batch(reviews, "--choices", "a,b") if row["answer"]] == reviews


@pytest.mark.parametrize("save", SAVES)
def test_an_output_that_is_saved_meanwhile_stops_the_batch(batch, says, monkeypatch, save):
    says("ok")
    with monkeypatch.context() as patch:
        patch.setattr("minillm.commands.batch_table._count", lambda *_: save(batch.out))
        batch(["a", "b", "c"], status=1)
    assert "was changed while the batch was writing it" in batch.errors
    assert [row["answer"] for row in batch(["a", "b", "c"])] == ["ok"] * 3


def test_an_output_that_a_spreadsheet_saved_keeps_its_corrections(batch, says):
    says("ok")
    batch(["a", "b", "c"])
    batch.out.write_bytes("\ufeffid;review;answer\r\n1;c;mine, now\r\n1;b;\r\n1;a;ok\r\n;;\r\n".encode())
    assert [row["answer"] for row in batch(["a", "b", "c"])] == ["ok", "ok", "mine, now"]
    assert "1 row answered, and 2 kept" in batch.errors


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_correction_in_a_last_row_with_no_line_end_stays(batch, says, monkeypatch, suffix, interrupted):
    says("ok")
    batch.out = batch.out.with_suffix(suffix)
    with monkeypatch.context() as patch:
        if interrupted:
            patch.setattr("minillm.commands.batch_table._count", Mock(side_effect=KeyboardInterrupt))
        batch(["a"], status=130 * interrupted)
    batch.out.write_text(batch.out.read_text().replace("ok", "mine").rstrip())
    assert [row["answer"] for row in batch(["a", "b"])] == ["mine", "ok"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("a,ok", 'a,"mine', "line 2 has a cell that opens"), ("0,,", "0,mine,", "lacks, such as that at its line 3")],
    ids=["open quote", "row with no answer"],
)
def test_an_edit_that_cannot_be_kept_is_not_written_over(batch, says, old, new, cause):
    says("ok")
    batch(["a", "", "b"])
    batch.out.write_text(edited := batch.out.read_text().replace(old, new))
    batch(["a", "", "b"], status=1)
    assert cause in batch.errors and batch.out.read_text() == edited


def test_rows_that_are_alike_keep_their_own_answers(batch, says):
    says("ok")
    batch(["a", "a"])
    batch.out.write_text("id,review,answer\n1,a,\n1,a,mine\n")
    assert [row["answer"] for row in batch(["a", "a"])] == ["ok", "mine"]


def test_more_room_redoes_only_what_the_limit_cut(batch, says):
    says("abc")
    batch(["a"], "-n", 4)
    says("abcdef")
    for _ in range(2):
        assert [row["answer"] for row in batch(["a", "b"], "-n", 4)] == ["abc", "abcd"]
    assert [row["answer"] for row in batch(["a", "b"], "-n", 9)] == ["abc", "abcdef"]
    assert batch(["a", "b"], "-n", 4, status=1) and "more room" in batch.errors


def test_an_output_that_it_would_not_give_again_stays(batch, says, tmp_path):
    says("ok")
    first = batch(["a", "b"])
    assert batch(["a"], status=1) == first and "lacks, such as that at its line 3" in batch.errors
    assert batch(["a", "b"], prompt="{id}", status=1) == first and "other flags" in batch.errors
    assert batch(["a", "b"], model=tiny_model(tmp_path, seed=1), status=1) == first and "another model" in batch.errors
    assert batch("review\na\nb\n", status=1) == first and "its columns are not" in batch.errors
    (tmp_path / ".out.csv.minillm").unlink()
    assert batch(["a", "b"], status=1) == first and ".out.csv.minillm" in batch.errors
    assert batch(["a"], name="out.csv", status=1) == [{"id": "1", "review": "a"}] and "is the input" in batch.errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "{reviews}"], "no column 'reviews', which the prompt names. Its columns are 'id', 'review'"),
        (["-p", "{{review}}"], "names no column"),
        ([], "needs a prompt"),
        (["-p", "{id}", "--choices", "a"], "two labels"),
        (["-p", "{id}", "--choices", "a,b", "--json-schema", "{}"], "cannot be combined"),
        (["-p", "{id}", "-o", "out.xlsx"], "CSV UTF-8"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_looked_for(command, tmp_path, flags, cause):
    (file := tmp_path / "in.csv").write_text("id,review\n1,a\n")
    assert cause in command("batch", tmp_path / "absent.gguf", "-f", file, *flags, status=1).err


def test_the_manuals_examples(command, path, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for name, language in (("reviews.csv", "csv"), ("review.json", "json")):
        Path(name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1], "utf-8")
    columns = {}
    for line in re.findall("^minillm batch .*", page.replace("\\\n", ""), re.MULTILINE):
        _, _, _, *arguments = shlex.split(line)
        command("batch", path, *arguments, *FLAGS, "-c", 512, *["-s", 1] * ("--choices" not in arguments))
        rows = rows_in(name := arguments[arguments.index("-o") + 1])
        assert len(rows) == 3 and all(all(row.values()) for row in rows)
        columns[name] = [*rows[0]][3:]
    assert [*columns.values()] == [["answer", "probability"], ["answer"], ["stars", "wants_refund"]]
