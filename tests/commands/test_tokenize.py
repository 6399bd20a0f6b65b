import io
import json

import pytest

from tests.text.vocabularies import make_tokenizer, write_vocabulary

TOKENIZER = make_tokenizer("spm-unprefixed")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("tokenize") / "vocabulary.gguf", "spm-unprefixed")


def test_each_token_gets_one_harmless_line(command, model):
    result = command("tokenize", model, "-p", "\x1b<|im_end|>\n🦙")
    ids, pieces = zip(*(line.split(" -> ") for line in result.out.splitlines()), strict=True)
    assert list(map(int, ids)) == TOKENIZER.encode("\x1b<|im_end|>\n🦙", bos=True, special=True)
    assert pieces == ("'<s>'", r"'\x1b'", "'<|im_end|>'", r"'\n'", r"b'\xf0'", r"b'\x9f'", r"b'\xa6'", r"b'\x99'")
    assert result.err == "8 tokens\n"


def test_bos_and_special_parsing_can_be_turned_off(command, model):
    result = command("tokenize", model, "-p", "a<|im_end|>", "--ids", "--no-bos", "--no-parse-special")
    assert json.loads(result.out) == TOKENIZER.encode("a<|im_end|>")


def test_json_has_the_bytes_of_each_piece(command, model):
    tokens = json.loads(command("tokenize", model, "-p", "Hello 🦙", "-o", "json").out)
    assert tokens[0] == {"id": 1, "piece": "<s>", "bytes": list(b"<s>")}
    assert b"".join(bytes(token["bytes"]) for token in tokens[1:]).decode() == "Hello 🦙"


def test_a_windows_file_gives_the_same_ids_by_name_or_on_stdin(command, model, tmp_path, monkeypatch):
    data = "é\r\nab\r\n".encode("utf-8-sig")
    (tmp_path / "text.txt").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    for source in (["-f", tmp_path / "text.txt"], []):
        assert json.loads(command("tokenize", model, *source, "--ids").out) == TOKENIZER.encode("é\nab\n", bos=True)


def test_mistakes_are_named(command, model, tmp_path):
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    assert "not UTF-8" in command("tokenize", model, "-f", tmp_path / "latin.txt", status=1).err
    assert "not valid UTF-8" in command("tokenize", model, "-p", "caf\udce9", status=1).err
    assert "absent.txt" in command("tokenize", model, "-f", tmp_path / "absent.txt", status=1).err
    assert "not both" in command("tokenize", model, "-p", "a", "-f", "b", status=2).err
