"""Reads GGUF files, checking every count, offset and shape before a kernel can touch a weight."""

import math
import os
import re
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.quant.mapping import MappedFile
from minillm.quant.types import TYPES_BY_ID, TensorType
from minillm.quant.weights import Weights

SHARD_NAME = re.compile(
    r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>(?!00000)[0-9]{5})(?P<suffix>\.gguf)?", re.DOTALL | re.IGNORECASE
)


def shard_names(name: str) -> list[str]:
    """The names of all the model's files in order, given any one of them."""
    shard = SHARD_NAME.fullmatch(name)
    if not shard:
        return [name]
    stem, count, suffix = shard.groups("")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


# These bound the time and memory that any file can cost. Real files stay several times below each.
MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_STRINGS = 1 << 22  # in all arrays together
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 8
MAX_NESTING = 4
MAX_SHARDS = 1024

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_SCALARS = {kind: struct.Struct("<" + code) for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_INNER_ARRAY_COST = 64  # an array inside an array takes as long to read as this many strings
_RETIRED_TYPE_IDS = (4, 5, 31, 32, 33, 36, 37, 38)
_OTHER_FORMATS = {
    rb"\Z": "empty; download it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "an HTML page; use the page's download link",
    rb'(?s).{4}\0{4}\s*\{\s*"': "a safetensors file; give minillm the folder that holds it and its config.json",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    rb"lmgg|fmgg|tjgg|algg": "in the GGML format that GGUF replaced; download a newer file",
    rb"\0{16}": "blank at its start, like an unfinished download",
}


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType  # an unknown type has blocks of 0 bytes
    shape: tuple[int, ...]  # in GGUF's order: a row's length comes first
    offset: int  # in the mapping
    mapping: MappedFile = field(repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.type.row_bytes(self.size)

    def weights(self) -> Weights:
        if not self.type.block_bytes:
            raise ModelError(f"tensor {self.name!r} has {self.type.name}, which minillm cannot run; try another quant")
        if not self.size:
            raise ModelError(f"tensor {self.name!r} is empty; the file is damaged")
        data = np.frombuffer(self.mapping, np.uint8, self.nbytes, self.offset)
        data = data.reshape(-1, self.type.row_bytes(self.shape[0]))
        if self.offset % 4:  # kernels may assume that floats are aligned
            return Weights(self.name, self.type, self.shape[0], data.copy())
        return Weights(self.name, self.type, self.shape[0], data, self.mapping)


@dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path  # of the first shard
    version: int
    metadata: Metadata
    tensors: dict[str, Tensor]


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Read a file's header and map its weights. Given any shard of a split model, join them all."""
    file = _read_one(Path(path))
    count = file.metadata.integer("split.count", 1)
    return _join_shards(file, count) if count > 1 else file


def _join_shards(given: GgufFile, count: int) -> GgufFile:
    if count > MAX_SHARDS:
        raise ModelError(f"{given.path} claims {count:,} shards, and the limit is {MAX_SHARDS:,}")
    named = SHARD_NAME.fullmatch(given.path.name)
    if not named or int(named["count"]) != count:
        raise ModelError(f"{given.path} is one of {count} shards, which must be named NAME-00001-of-{count:05}.gguf")
    paths = [given.path.with_name(name) for name in shard_names(given.path.name)]
    for path in paths:
        if not path.exists():
            raise ModelError(f"{path} is missing; a split model needs all its {count} shards in one folder")
    tensors: dict[str, Tensor] = {}
    for index, path in enumerate(paths):
        shard = given if path == given.path else _read_one(path)
        if index == 0:
            first = shard
        if shard.metadata.integer("split.no") != index or not tensors.keys().isdisjoint(shard.tensors):
            raise ModelError(f"{path} is not shard {index + 1} of this model; download it again")
        tensors |= shard.tensors
        if len(tensors) > MAX_TENSORS:
            raise ModelError(f"the shards of {given.path} hold more than the limit of {MAX_TENSORS:,} tensors")
    expected = first.metadata.integer("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise ModelError(f"the shards of {given.path} hold {len(tensors)} tensors, and should hold {expected}")
    return replace(first, tensors=tensors)


def identify(path: Path) -> str | None:
    """What a file really is, where it is something that downloads often turn out to be."""
    with path.open("rb") as stream:
        head = stream.read(256)
    return next((f"it is {what}" for pattern, what in _OTHER_FORMATS.items() if re.match(pattern, head)), None)


def _read_one(path: Path) -> GgufFile:
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as stream:
        magic = stream.read(4)
        if magic != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file: {identify(path) or f'it begins {magic!r}'}")
    return _Parser(path, MappedFile.open(path)).file()


def _short_strings(window: bytes, most: int) -> tuple[list[str], int]:
    """The leading strings of 1 to 255 bytes, unless one holds a NUL, and the bytes that they take.

    Each string's length says where the next begins, and a Python loop along that chain would add a fifth of a second
    to a start. So take every place that looks like a short length, and keep those that do form the chain.
    """
    data = np.frombuffer(window, np.uint8)
    lengths = np.ndarray((max(0, len(window) - 7),), "<u8", window, strides=(1,)).copy()
    starts = np.flatnonzero((lengths > 0) & (lengths < 256))[:most]
    ends = np.append(0, starts + 8 + data[starts])
    chained = (starts == ends[:-1]) & (ends[1:] <= len(window))
    count = int(np.argmin(np.append(chained, False)))
    text = data[: ends[count]].copy()
    if np.count_nonzero(text) != len(text) - 7 * count:
        return [], 0
    keep = text != 0
    text[starts[:count]] = 0
    return text[keep].tobytes().decode("utf-8", "replace").split("\0")[1:], len(text)


class _Parser:
    def __init__(self, path: Path, mapping: MappedFile) -> None:
        self.path = path
        self.mapping = mapping
        self.at = 0
        self.end = min(len(mapping), MAX_HEADER_BYTES)
        self.strings_read = 0

    def file(self) -> GgufFile:
        self._take(len(b"GGUF"))
        version = self._version()
        tensor_count = self._count(_U64, MAX_TENSORS, "tensors")
        values: dict[str, Any] = {}
        for _ in range(self._count(_U64, MAX_KEYS, "keys")):
            key = self._string(MAX_NAME_BYTES)
            if key in values:
                self._damaged(f"it has the key {key!r} twice")
            values[key] = self._value(self._scalar(_U32))
        metadata = Metadata(values)
        tensors = [self._tensor() for _ in range(tensor_count)]
        return GgufFile(self.path, version, metadata, self._place(tensors, metadata.integer("general.alignment", 32)))

    def _version(self) -> int:
        version = self._scalar(_U32)
        if version and version % (1 << 24) == 0:
            raise ModelError(f"{self.path} is a big-endian GGUF file; download the ordinary, little-endian one")
        if version not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}, and minillm reads versions 2 and 3")
        return version

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        return self._array(depth=1) if kind == _ARRAY else self._scalar(self._layout(kind))

    def _array(self, depth: int) -> Any:
        kind, count = self._scalar(_U32), self._scalar(_U64)
        if kind not in (_STRING, _ARRAY):
            layout = self._layout(kind)
            size = count * layout.size
            stored = np.frombuffer(self.mapping, np.uint8, size, offset=self._take(size))
            return stored != 0 if layout.format == "<?" else stored.copy().view(layout.format)
        self.strings_read += count if kind == _STRING else count * _INNER_ARRAY_COST
        self._limit(self.strings_read, MAX_STRINGS, "strings")
        if kind == _STRING:
            return self._strings(count)
        self._limit(depth + 1, MAX_NESTING, "levels of arrays")
        return [self._array(depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            wanted = count - len(strings)
            window = self.mapping[self.at : min(self.end, self.at + 16 * min(wanted, 4096))]
            run, size = _short_strings(window, wanted)
            self._take(size)
            strings += run
            # What ended the run is read alone. After a short run more are, so that no file makes this slow.
            strings += [self._string() for _ in range(min(wanted - len(run), max(1, 256 - len(run))))]
        return strings

    def _string(self, limit: int = MAX_HEADER_BYTES) -> str:
        start = self._take(self._count(_U64, limit, "bytes in a string"))
        return self.mapping[start : self.at].decode("utf-8", "replace")

    def _tensor(self) -> Tensor:
        """With its offset still counted from the start of the data."""
        name = self._string(MAX_NAME_BYTES)
        shape = tuple(self._scalar(_U64) for _ in range(self._count(_U32, MAX_DIMENSIONS, "dimensions"))) or (1,)
        type_id = self._scalar(_U32)
        unknown = f"{'retired' if type_id in _RETIRED_TYPE_IDS else 'unknown'} type {type_id}"
        kind = TYPES_BY_ID.get(type_id) or TensorType(type_id, unknown, 1, 0)
        if shape[0] % kind.block_size:
            self._damaged(f"tensor {name!r} has rows of {shape[0]}, which are not whole {kind.name} blocks")
        # A tensor that takes no bytes is not bounded by the file's size.
        if math.prod(filter(None, shape)) > 1 << 48:
            self._damaged(f"tensor {name!r} has the impossible shape {shape}")
        return Tensor(name, kind, shape, self._scalar(_U64), self.mapping)

    def _place(self, tensors: list[Tensor], alignment: int) -> dict[str, Tensor]:
        """Check that each tensor has its own bytes inside the file, so that no model is larger than its file."""
        if alignment <= 0 or alignment & (alignment - 1):
            self._damaged(f"its alignment of {alignment} is not a power of two")
        data_start = self.at + -self.at % alignment
        used = 0
        for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
            if tensor.offset % alignment or tensor.offset < used:
                self._damaged(f"tensor {tensor.name!r} is misaligned or overlaps another")
            used = tensor.offset + tensor.nbytes
        if tensors and data_start + used > len(self.mapping):
            self._cut_short(f"{data_start + used:,}")
        placed = {tensor.name: replace(tensor, offset=data_start + tensor.offset) for tensor in tensors}
        if len(placed) < len(tensors):
            self._damaged("two tensors have the same name")
        return placed

    def _layout(self, kind: int) -> struct.Struct:
        return _SCALARS.get(kind) or self._damaged(f"a value has the unknown type {kind}")

    def _scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self.mapping, self._take(layout.size))[0]

    def _count(self, layout: struct.Struct, limit: int, what: str) -> int:
        return self._limit(self._scalar(layout), limit, what)

    def _take(self, size: int) -> int:
        """Step over some bytes of the header, and return where they start."""
        start, self.at = self.at, self.at + size
        if self.at > self.end:
            self._limit(self.at, MAX_HEADER_BYTES, "bytes of header")
            self._cut_short(f"at least {self.at:,}")
        return start

    def _limit(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _cut_short(self, expected: str) -> NoReturn:
        actual = len(self.mapping)
        raise ModelError(f"{self.path} is cut short: it has {actual:,} bytes and needs {expected}; download it again")

    def _damaged(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.path} is damaged: {reason}")
