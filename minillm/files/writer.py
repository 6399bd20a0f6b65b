"""Writes GGUF files whole or not at all, holding only a few rows in memory at a time."""

import math
import os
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


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    types: Mapping[str, str],
    rows_of: Callable[[str], Iterable[Weights]],
) -> None:
    """Shapes are in GGUF's order. `rows_of(name)` gives a tensor's rows in order, in pieces of any size."""
    sizes = {name: TYPES[types[name]].row_bytes(math.prod(shape)) for name, shape in shapes.items()}
    header = gguf.GGUFWriter(None, metadata["general.architecture"])
    for key, value in metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if key != "general.architecture":
            header.add_key_value(key, value, kind)
    for name, shape in shapes.items():
        header.add_tensor_info(name, shape[::-1], np.dtype("f4"), sizes[name], gguf.GGMLQuantizationType[types[name]])

    require_space(path.parent, sum(sizes.values()))
    with atomic(path) as temporary:
        try:
            header.write_header_to_file(temporary)
            header.write_kv_data_to_file()
            header.write_ti_data_to_file()
        finally:
            header.close()
        # The package's writer would want each tensor whole in memory.
        with temporary.open("ab") as stream:
            for name in track(list(shapes), f"Writing {path.name}"):
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                stream.writelines(rows.data.tobytes() for rows in rows_of(name))
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            stream.flush()
            os.fsync(stream.fileno())
