import io
import json
import os
import subprocess
import time
from contextlib import nullcontext

import numpy as np
import pytest

import minillm
from minillm.commands.batching import Batching
from minillm.files.writer import write_gguf
from minillm.quant.weights import Weights
from minillm.runtime import identity
from tests.commands.editors import SAVES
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
    assert len(mended) == 3 and mended["request-3"]["response"] == first["request-10"]["response"]
    assert "2 kept" in batch.errors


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


@pytest.mark.parametrize(
    "held", [b"notes", b'{"prompt": "a"}\n', b"{\n}\n", b'{"id": "batch_req_0123", "error": null}']
)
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


def texts(records):
    return {name: said(record) for name, record in records.items()}


def afresh(batch, *arguments, **options):
    batch.out.unlink()
    return batch(*arguments, **options)


@pytest.fixture
def settled(monkeypatch):
    """Hashes of files that were only just written are cached too."""
    monkeypatch.setattr("minillm.runtime.identity.SETTLED_SECONDS", 0)


def test_a_model_is_known_by_its_content(batch, tmp_path, settled):
    model, lines = tiny_model(tmp_path), [asking("a"), asking("b")]
    first, data, status = batch(lines[:1], model=model), model.read_bytes(), model.stat()
    model.write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns + 1000 * (os.name == "nt")))
    assert batch(lines, model=model, status=1) == first and "another model" in batch.errors
    (copy := tmp_path / "copy.gguf").write_bytes(data)
    assert batch(lines, model=copy)["request-1"] == first["request-1"] and "1 kept" in batch.errors


def test_the_weights_are_hashed_once(batch, path, settled, monkeypatch):
    batch([asking("a")])
    sizes, read = [], identity._read  # noqa: SLF001
    monkeypatch.setattr(identity, "_read", lambda *given: sizes.append(len(piece := read(*given))) or piece)
    batch([asking("a")])
    assert 0 < sum(sizes) < path.stat().st_size / 20


def test_an_adapter_is_known_by_its_content_and_scale(batch, tmp_path):
    def adapter(name, value):
        shapes = {"blk.0.attn_q.weight.lora_a": (64, 4), "blk.0.attn_q.weight.lora_b": (4, 64)}
        keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
        rows = {name: [Weights.from_floats(np.full(shape[::-1], value))] for name, shape in shapes.items()}
        write_gguf(tmp_path / name, keys, shapes, dict.fromkeys(shapes, "F32"), rows.get)
        return tmp_path / name

    first = batch([asking("a")], "--lora", adapter("a.gguf", 0.1))
    assert batch([asking("a")], "--lora", adapter("copy.gguf", 0.1)) == first
    for other in (adapter("a.gguf", 0.2), f"{tmp_path / 'copy.gguf'}:0.5"):
        assert batch([asking("a")], "--lora", other, status=1) == first and "other adapters" in batch.errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--cache-type", "q8_0"], "other flags"), (["-c", 100], "more room (-n 6 -c 512)"), (["-n", 5], "more room")],
)
def test_flags_that_would_change_its_answers_are_refused(batch, flags, cause):
    first = batch([asking("a")])
    assert batch([asking("a"), asking("b")], *flags, status=1) == first and cause in batch.errors


@pytest.mark.parametrize(("before", "after"), [([], ["-n", 9]), (["-n", 30, "-c", 40], ["-n", 30, "-c", 99])])
def test_more_room_redoes_only_what_the_limit_cut(batch, before, after):
    lines = [asking("a"), asking("b", max_tokens=2), {"url": "/v1/responses", "body": {"input": "c", "top_k": 1}}]

    def results(records):
        body = records.pop("request-3")["response"]["body"]
        return texts(records), body["usage"]["output_tokens"]

    short, resumed = results(batch(lines, *before)), results(batch(lines, *after))
    assert "2 lines answered, and 1 kept" in batch.errors
    assert short != resumed == results(afresh(batch, lines, *after))


def test_a_longer_context_embeds_a_truncated_text_again(batch, tmp_path):
    model, lines = tiny_model(tmp_path, "bert"), [{"input": "a"}, {"input": "word " * 50, "truncate": True}]
    batch(lines, "-c", 16, model=model)
    assert batch(lines, "-c", 32, model=model)["request-2"]["response"]["body"]["usage"]["total_tokens"] == 32
    assert "1 kept" in batch.errors


@pytest.mark.parametrize(("flags", "limit"), [([], "(-n, "), (["-n", 99, "-c", 40], "(-c)")])
def test_unfinished_json_fails_and_is_redone_with_more_room(batch, flags, limit):
    value = {"name": "abcdefghijklmnopqrstuvwxyz"}
    lines = [{"prompt": "a", "json_schema": {"const": value}}, asking("b", max_tokens=2)]
    first = batch(lines, *flags, status=1)
    assert first["request-1"]["response"] is None and limit in first["request-1"]["error"]["message"]
    assert json.loads(said(batch(lines, "-n", 99)["request-1"])) == value and "1 kept" in batch.errors


@pytest.mark.parametrize("through_a_pipe", [False, True])
def test_default_ids_follow_their_lines(batch, command, path, monkeypatch, through_a_pipe):
    a, b, new = asking("a"), asking("bb"), asking("something new")
    batch([a, "{", "{", b, b], status=1)
    lines = [new, a, b, b, asking("last")]
    if through_a_pipe:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(map(json.dumps, lines)).encode())))
        assert "2 lines answered, and 3 kept" in command("batch", path, "-f", "-", "-o", batch.out, *FLAGS).err
    resumed = texts(batch(lines))
    assert batch.out.read_bytes().count(b"\n") == 5 and resumed == texts(afresh(batch, lines))


def test_a_new_line_cannot_take_an_answered_ones_id(batch):
    batch(lines := [asking("a", custom_id="x")])
    batch([asking("b", custom_id="x"), *lines], status=1)
    assert "line 1: another line has the custom_id 'x'" in batch.errors


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n") + b" \r\n",
        lambda data: b"\xef\xbb\xbf" + data.rstrip(),
        lambda data: data.replace(b'": ', b'":'),
    ],
    ids=["crlf", "blank lines", "byte-order mark and no last newline", "compact"],
)
def test_an_output_that_an_editor_saved_resumes(batch, save):
    lines = [asking(text) for text in "abc"]
    first = batch(lines[:2])
    batch.out.write_bytes(save(batch.out.read_bytes()))
    assert batch(lines).items() > first.items() and "1 line answered, and 2 kept" in batch.errors


@pytest.mark.parametrize("damage", [(b"}\n", b"\n", 1), (b"\n", b"\r"), (b"\n", b"")])
def test_a_damaged_record_is_not_erased(batch, command, path, tmp_path, damage):
    batch([asking("a"), asking("b")])
    batch.out.write_bytes(held := batch.out.read_bytes().replace(*damage))
    assert "line 1 is not" in command("batch", path, "-f", tmp_path / "in.jsonl", "-o", batch.out, *FLAGS, status=1).err
    assert batch.out.read_bytes() == held


def test_a_system_message_is_never_dropped(batch):
    def size(record):
        usage = record["response"]["body"]["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"]

    own = "a line's own message"
    lines = [
        asking("a", system=own),
        {"messages": user("a"), "system": own},
        {"messages": [{"role": "system", "content": own}, *user("a")]},
        asking("a"),
        {"url": "/v1/responses", "body": {"input": "a"}},
    ]
    records = batch(lines, "--system", "s")
    sizes = [size(records[f"request-{number}"]) for number in range(1, 6)]
    assert sizes[0] == sizes[1] == sizes[2] > sizes[3] == sizes[4]
    chat = {"url": "/v1/chat/completions", "body": {"messages": user("a")}}
    records = afresh(batch, [asking("a", system=own), chat | {"system": own}], "--raw", status=1)
    assert all("system" in each["error"]["message"] for each in records.values())


def test_a_field_beside_the_body_is_not_dropped(batch):
    line = {"url": "/v1/completions", "body": asking("a"), "row": 7}
    assert batch([line, line | {"max_tokens": 1}], status=1)["request-1"]["response"]
    assert 'line 2: its "max_tokens" has no effect' in batch.errors


@pytest.mark.parametrize("save", SAVES)
def test_an_output_that_is_saved_meanwhile_stops_the_batch(batch, command, path, monkeypatch, save):
    whole = batch(lines := [*map(asking, "abc")])
    batch.out.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Batching, "meter", lambda *_: nullcontext(lambda *_: save(batch.out)))
        stopped = command("batch", path, "-f", batch.out.with_name("in.jsonl"), "-o", batch.out, *FLAGS, status=1)
    assert "was changed while the batch was writing it" in stopped.err
    assert {key: said(each) for key, each in batch(lines).items()} == {key: said(each) for key, each in whole.items()}
