"""Writes GGUF files whole or not at all, holding only a few rows in memory at a time."""

import math
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from minillm.progress import track
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.storage import atomic, require_space

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_Kind = gguf.GGUFValueType
_NUMBERS = {_Kind.BOOL: "?", _Kind.UINT32: "I", _Kind.INT32: "i", _Kind.FLOAT32: "f"}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    types: Mapping[str, str],
    rows_of: Callable[[str], Iterable[Weights]],
) -> None:
    """Shapes are in GGUF's order. `rows_of(name)` gives a tensor's rows in order, in pieces of any size."""
    sizes = {name: TYPES[types[name]].row_bytes(math.prod(shape)) for name, shape in shapes.items()}
    # The package's writer would want each tensor whole in memory, and takes seconds over a large vocabulary.
    header = [b"GGUF", struct.pack("<IQQ", gguf.GGUF_VERSION, len(shapes), len(metadata))]
    header += [_text(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for name, shape in shapes.items():
        header += [_text(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, TYPES[types[name]].id, offset)]
        offset += sizes[name] + -sizes[name] % _ALIGNMENT

    require_space(path.parent, offset)
    with atomic(path) as temporary, temporary.open("wb") as stream:
        stream.writelines(header)
        for name in track(list(shapes), f"Writing {path.name}"):
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            stream.writelines(rows.data.data for rows in rows_of(name))
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        stream.flush()
        os.fsync(stream.fileno())


def _text(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def _value(value: Any) -> bytes:
    """With its type. llama.cpp wants a lone integer unsigned, and takes those of an array signed."""
    if isinstance(value, bytes):
        return struct.pack("<IIQ", _Kind.ARRAY, _Kind.UINT8, len(value)) + value
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list):
        items, kind = value, _Kind.get_type(value[0]) if value else _Kind.STRING
        head = struct.pack("<IIQ", _Kind.ARRAY, kind, len(value))
    else:
        items, kind = [value], _Kind.UINT32 if type(value) is int else _Kind.get_type(value)
        head = struct.pack("<I", kind)
    if kind == _Kind.STRING:
        return head + b"".join(map(_text, items))
    return head + struct.pack(f"<{len(items)}{_NUMBERS[kind]}", *items)
