import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.files.metadata import Metadata
from tests.files.samples import ARRAY, STRING, array_key, gguf_bytes, integer_key, key, string, tensor

VALUES = np.arange(8, dtype=np.float32)


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, name="model.gguf"):
        (tmp_path / name).write_bytes(data)
        return read_gguf(tmp_path / name)

    return read_bytes


def write(path, tensors, keys=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, (value, *kinds) in (keys or {}).items():
        writer.add_key_value(name, value, *kinds)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_reads_what_the_gguf_package_writes(tmp_path):
    kinds = gguf.GGUFValueType
    samples = {"UINT": 200, "INT": -100, "FLOAT": 0.25, "BOOL": True, "STRING": "naïve"}
    scalars = {kind: samples[kind.name.rstrip("0123456789")] for kind in kinds if kind != kinds.ARRAY}
    keys = {kind.name: (value, kind) for kind, value in scalars.items()}
    keys |= {f"{kind.name}s": ([value] * 3, kinds.ARRAY, kind) for kind, value in scalars.items()}
    keys["nested"] = ([["a"], ["b", "c"]], kinds.ARRAY)
    matrix = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    file = read_gguf(write(tmp_path / "m.gguf", {"matrix": matrix, "vector": VALUES}, keys))
    for kind, value in scalars.items():
        assert file.metadata[kind.name] == value and type(file.metadata[kind.name]) is type(value)
        assert list(file.metadata[f"{kind.name}s"]) == [value] * 3
    assert file.metadata["nested"] == [["a"], ["b", "c"]]
    assert (file.tensors["matrix"].shape, file.tensors["matrix"].nbytes) == ((4, 3, 2), 48)
    assert np.array_equal(file.tensors["matrix"].weights().to_floats(), matrix.reshape(6, 4))
    assert np.array_equal(file.tensors["vector"].weights().to_floats()[0], VALUES)


PIECES = st.binary(max_size=12) | st.sampled_from([b"", b"\0", b"a" + bytes(7), b"x" * 255, b"x" * 256, b"\xe2\x96"])


@given(runs=st.lists(st.tuples(PIECES, st.sampled_from([1, 1, 2, 300, 5000])), max_size=6))
def test_string_arrays_hold_any_bytes(tmp_path_factory, runs):
    pieces = [piece for piece, count in runs for _ in range(count)]
    path = tmp_path_factory.mktemp("strings") / "m.gguf"
    path.write_bytes(
        gguf_bytes([array_key("a", STRING, len(pieces), b"".join(map(string, pieces))), integer_key("b", 7)])
    )
    assert dict(read_gguf(path).metadata) == {"a": [piece.decode(errors="replace") for piece in pieces], "b": 7}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_ordinary_variations_read(read, version, alignment):
    keys = [integer_key("general.alignment", alignment)]
    data = gguf_bytes(keys, [tensor()], VALUES.tobytes() + bytes(100), version, alignment)
    floats = read(data, "модель 模型 without suffix").tensors["t"].weights().to_floats()
    assert np.array_equal(floats[0], VALUES) and floats.flags.aligned


def nested(depth):
    return gguf_bytes([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1) * depth)])


REFUSED = {
    "it is empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "safetensors": string('{"a": {}}'),
    "PyTorch": b"PK\x03\x04" + bytes(50),
    "GGML format": b"tjgg" + bytes(50),
    "unfinished download": bytes(100),
    "begins b'Entr'": b"Entry not found",
    "version 1,": gguf_bytes(version=1),
    "version 4,": gguf_bytes(version=4),
    "big-endian": gguf_bytes(version=3 << 24),
    "has 74 bytes and needs 96": gguf_bytes([], [tensor()], bytes(10)),
    "has 40 bytes and needs at least": gguf_bytes([key("a", STRING, string("x" * 50))])[:40],
    "tensors, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "keys, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "strings, and the limit": gguf_bytes([array_key("a", STRING, 2**40)]),
    "header, and the limit": gguf_bytes([array_key("a", 0, 2**40)]),
    "levels of arrays": nested(5000),
    "bytes in a string": gguf_bytes([integer_key("a" * 2000, 1)]),
    "dimensions": gguf_bytes([], [tensor(shape=(1,) * 9)]),
    "unknown type 13": gguf_bytes([key("a", 13, bytes(8))]),
    "key 'a' twice": gguf_bytes([integer_key("a", 1)] * 2),
    "same name": gguf_bytes([], [tensor(), tensor(offset=32)], bytes(64)),
    "'u' is misaligned": gguf_bytes([], [tensor("u", offset=4)], bytes(64)),
    "overlaps": gguf_bytes([], [tensor("t"), tensor("u")], bytes(64)),
    "not whole Q4_0 blocks": gguf_bytes([], [tensor(shape=(33,), kind=2)], bytes(64)),
    "impossible shape": gguf_bytes([], [tensor(shape=(2**32, 2**32))], bytes(64)),
    "alignment of 0": gguf_bytes([integer_key("general.alignment", 0)]),
    "alignment of 24": gguf_bytes([integer_key("general.alignment", 24)]),
    "shards, and the limit": gguf_bytes([integer_key("split.count", 60000)]),
    "must be named NAME-00001-of-00002": gguf_bytes([integer_key("split.count", 2)]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_file_is_named_for_what_it_is(read, message):
    with pytest.raises(ModelError, match=message):
        read(REFUSED[message])


def test_only_regular_files_are_opened(tmp_path):
    with pytest.raises(ModelError, match="not a regular file"):
        read_gguf(tmp_path)
    with pytest.raises(ModelError, match="does not exist"):
        read_gguf(tmp_path / "absent")


@pytest.mark.parametrize(("kind", "name"), [(31, "retired type 31"), (200, "unknown type 200")])
def test_an_unknown_type_is_listed_but_gives_no_weights(read, kind, name):
    found = read(gguf_bytes([], [tensor(kind=kind)])).tensors["t"]
    with pytest.raises(ModelError, match=name):
        found.weights()


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "m.gguf", {f"t{i}": VALUES + i for i in range(5)}, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_any_shard_finds_the_others(shards):
    assert len(shards) == 3
    for shard in shards:
        file = read_gguf(shard)
        assert (file.path, file.metadata["general.architecture"]) == (shards[0], "llama")
        assert [found.weights().to_floats()[0, 0] for found in file.tensors.values()] == [0, 1, 2, 3, 4]


def test_a_missing_or_misplaced_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(ModelError, match=r"m-00002-of-00003\.gguf is missing"):
        read_gguf(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelError, match="is not shard 2"):
        read_gguf(shards[0])


@pytest.mark.parametrize(
    ("getter", "right", "wrong"),
    [
        ("integer", 3, True),
        ("integer", 3, 3.0),
        ("number", 3, float("nan")),
        ("text", "a", ["a"]),
        ("flag", False, 0),
        ("texts", ["a"], [["a"]]),
        ("array", np.ones(1), "a"),
    ],
)
def test_getters_check_types(getter, right, wrong):
    get = getattr(Metadata({"right": right, "wrong": wrong}), getter)
    assert get("right") == right
    assert get("absent", default=None) is None
    with pytest.raises(ModelError, match="'wrong' should be"):
        get("wrong", default=None)
    with pytest.raises(ModelError, match="lacks the key 'absent'"):
        get("absent")
