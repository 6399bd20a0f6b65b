"""Knows a model by its content. Batch outputs store these hashes, so they must stay as they are."""

import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from minillm.backends.cpu.matrices.disk import SETTLED_SECONDS
from minillm.files.gguf import GgufFile, Tensor
from minillm.runtime.model_file import ModelFile
from minillm.storage import cache_folder, load_code, path_key, save_code

_READ_BYTES = 1 << 20
_SAMPLE_BYTES = 256  # of each tensor, for systems on which a copy can keep all of a file's times


def model_hash(file: ModelFile, scales: Sequence[float]) -> str:
    """With its adapters, and their scales."""
    return value_hash([[*map(content_hash, [file.gguf, *(each.file for each in file.adapters)])], scales])


def value_hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=np.ndarray.tolist)
    return xxhash.xxh3_64_hexdigest(text.encode())


def content_hash(file: GgufFile) -> str:
    """The same for a copy under any name, in any number of shards. Conversion names a model after its folder."""
    keys = {key: value for key, value in file.metadata.items() if key != "general.name" and key[:6] != "split."}
    keys = {key: value for key, value in keys.items() if ".prompts." not in key}  # no batch uses a named prompt
    tensors = [tensor for _, tensor in sorted(file.tensors.items())]
    return value_hash([keys, [(each.name, each.type.id, each.shape) for each in tensors], _weights(file, tensors)])


def _weights(file: GgufFile, tensors: list[Tensor]) -> str:
    """A hash of every byte. They are read once, and then not again until the file changes."""
    statuses = dict.fromkeys(tensor.mapping.status for tensor in tensors)
    states = [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
    samples = b"".join(_read(each, each.nbytes // 2, _SAMPLE_BYTES) for each in tensors)
    stamp = xxhash.xxh3_128_hexdigest(repr(states).encode() + samples)
    path = cache_folder() / "hashes" / path_key(file.path)
    if (known := load_code(path).decode()).startswith(stamp):
        return known.removeprefix(stamp)
    is_settled = all(abs(time.time() - at) >= SETTLED_SECONDS for s in statuses for at in (s.st_mtime, s.st_ctime))
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        for start in range(0, tensor.nbytes, _READ_BYTES):
            digest.update(_read(tensor, start, _READ_BYTES))
    if is_settled:
        save_code(path, (stamp + digest.hexdigest()).encode())
    return digest.hexdigest()


def _read(tensor: Tensor, start: int, most: int) -> memoryview:
    """Not through the mapping, which would hold a second copy of the weights in memory."""
    piece = np.empty((1, min(most, tensor.nbytes - start)), np.uint8)
    tensor.mapping.read_rows(tensor.offset + start, [0], piece)
    return piece[0].data
