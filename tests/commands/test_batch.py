import json
import subprocess
import time

import pytest

import minillm
from tests.models import tiny_model
from tests.talk import LETTERS, MINILLM, user

FLAGS = ["--backend", "cpu", "-t", "1", "-n", "6", "-s", "1"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(command, path, tmp_path):
    def run(lines, *flags, status=0, model=path, joint="\n", start=""):
        text = start + joint.join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / "in.jsonl").write_bytes(text.encode(errors="surrogateescape"))
        run.errors = command(
            "batch", model, "-f", tmp_path / "in.jsonl", "-o", run.out, *FLAGS, *flags, status=status
        ).err
        return {record["custom_id"]: record for record in map(json.loads, run.out.read_bytes().splitlines())}

    run.out = tmp_path / "out.jsonl"
    return run


def asking(text, **fields):
    return {"prompt": text, "logit_bias": LETTERS, **fields}


def said(record):
    (choice,) = record["response"]["body"]["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def test_every_kind_of_line_gets_pythons_answer(batch, path):
    chat, options = {"messages": user("b"), "logit_bias": LETTERS}, {"max_tokens": 6, "seed": 1, "logit_bias": LETTERS}
    lines = [
        asking("a"),
        chat,
        {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": chat | {"seed": 2}},
    ]
    records = batch([*lines, {"custom_id": "d", "url": "/v1/completions", "body": asking("d")}], "--system", "s")
    with minillm.load(path, backend="cpu") as model:
        system = [{"role": "system", "content": "s"}]
        expected = [
            model.chat(system + user(text), **options | {"seed": seed}) for text, seed in (("a", 1), ("b", 1), ("b", 2))
        ]
        expected = ["".join(each) for each in (*expected, model.generate("d", **options))]
    assert [said(records[name]) for name in ("request-1", "request-2", "c", "d")] == expected


def test_a_shared_prefix_is_computed_once(batch):
    records = batch([asking(f"{'1' * 100}{at}") for at in "abcdefghijkl"])
    cached = sorted(
        each["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for each in records.values()
    )
    assert cached[0] == 0 and cached[1] >= 100


def test_embeddings(batch, tmp_path):
    model, texts = tiny_model(tmp_path, "bert"), [f"text {at}" for at in range(300)]
    lines = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in texts]
    records = batch([*lines, {"prompt": "chat"}], model=model, status=1)
    vectors = [records[text]["response"]["body"]["data"][0]["embedding"] for text in texts]
    assert vectors == minillm.load(model, backend="cpu").embed(texts).tolist() and "line 301" in batch.errors


def test_a_bad_line_gets_a_record_with_its_number_and_is_tried_again(batch):
    bad = [
        "{",
        "[]",
        {"url": "/v1/x", "body": {}},
        asking("a", top_k="x"),
        asking("1" * 9000),
        '"\udcff"',
        "x" * 3_000_000,
    ]
    lines = [asking("a", custom_id="one"), "", *bad, asking("b", custom_id="one"), asking("c")]
    first = batch(lines, status=1)
    records = [*map(json.loads, batch.out.read_bytes().splitlines())]
    assert sorted(each["error"]["line"] for each in records if each["error"]) == list(range(3, 11))
    assert "8 lines failed" in batch.errors and said(first["request-10"])
    mended = batch([lines[0], asking("mended"), lines[-1]])
    assert len(mended) == 3 and mended["request-10"] == first["request-10"] and "2 kept" in batch.errors


def test_a_byte_order_mark_crlf_and_empty_lines_change_nothing(batch):
    lines = [asking("a"), asking("a"), asking("b")]
    first = batch(lines)
    assert len(first) == 3 and batch(lines, joint="\r\n \r\n", start="\ufeff\r\n") == first
    batch.out.unlink()
    again = batch(lines, joint="\r\n \r\n", start="\ufeff\r\n")
    assert {name: said(each) for name, each in again.items()} == {name: said(each) for name, each in first.items()}


def test_cut_off_anywhere_it_finishes_with_none_lost_or_doubled(batch):
    lines = [asking(text) for text in "abc"]
    expected, whole = {name: said(record) for name, record in batch(lines).items()}, batch.out.read_bytes()
    for cut in (0, 1, 20, 40, 70, whole.index(b"\n"), whole.index(b"\n") + 1, whole.index(b"\n") + 30, len(whole) - 1):
        batch.out.write_bytes(whole[:cut])
        assert {name: said(record) for name, record in batch(lines).items()} == expected
        kept = whole[: whole.rfind(b"\n", 0, cut) + 1]
        assert batch.out.read_bytes().count(b"\n") == 3 and batch.out.read_bytes().startswith(kept)


def test_killed_and_run_again(batch, path, tmp_path, command):
    lines = [asking(str(at)) for at in range(1500)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["batch", path, "-f", tmp_path / "in.jsonl", "-o", batch.out, *FLAGS]
    with subprocess.Popen([*MINILLM, *arguments]) as process:
        while process.poll() is None and not (batch.out.exists() and batch.out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert 0 < batch.out.read_bytes().count(b"\n") < 1500
    assert len(batch(lines)) == batch.out.read_bytes().count(b"\n") == 1500


@pytest.mark.parametrize("held", [b"notes", b'{"prompt": "a"}\n', b"\n", b'{"id": "batch_req_0123", "error": null}'])
def test_a_file_that_is_not_its_own_output_stays(batch, held, command, path, tmp_path):
    batch.out.write_bytes(held)
    assert "not the output" in command("batch", path, "-f", batch.out, "-o", batch.out, *FLAGS, status=1).err
    assert batch.out.read_bytes() == held


def test_the_output_of_another_input_or_other_flags_stays(batch):
    first = batch([asking("a")])
    assert batch([asking("b")], status=1) == first and "this input lacks" in batch.errors
    assert batch([asking("a")], "--temp", 0, status=1) == first and "other flags" in batch.errors


def test_a_file_that_is_not_text_is_refused_whole(batch):
    assert batch(["\0" * 5_000_000], status=1) == {} and "not UTF-8" in batch.errors
