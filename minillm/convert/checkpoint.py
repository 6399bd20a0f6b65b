"""Reads a Hugging Face model folder: its JSON settings and safetensors weights."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from minillm.errors import ModelError
from minillm.files.gguf import MAX_HEADER_BYTES, Tensor, identify
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.mapping import MappedFile
from minillm.quant.types import TYPES

_TYPES = {name: TYPES[name] for name in FLOAT_TYPES} | {"U8": TYPES["I8"]}  # bytes hold MXFP4's blocks
_MODULE_FILES = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
TEMPLATES = "additional_chat_templates"  # the folder of those beside the default one, each as NAME.jinja


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty object, as most of a folder's files are optional."""
    if not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {identify(path) or error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return value


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the model should have, present or not."""
    index = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if not isinstance(index, dict) or (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    return sorted({folder / Path(str(name)).name for name in index.values()})


def modules(folder: Path) -> list[tuple[str, str]]:
    """The class and folder of each step of a sentence-transformers model."""
    path = folder / "modules.json"
    try:
        listed = json.loads(path.read_bytes()) if path.exists() else []
        steps = [(step["type"].rpartition(".")[2], step["path"]) for step in listed]
        if all(re.fullmatch(r"(\w[\w.-]*)?", place) for _, place in steps):
            return steps
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise ModelError(f"{path} should list modules, each with a type and a path inside the model's folder")


def module_files(folder: Path) -> list[str]:
    """What those steps need beside the transformer's own files."""
    return [f"{place}/{name}" for kind, place in modules(folder) if place for name in _MODULE_FILES.get(kind, ())]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The weights of every shard, by their Hugging Face names."""
    return {tensor.name: tensor for path in weight_files(folder) for tensor in read_safetensors(path)}


def read_safetensors(path: Path) -> list[Tensor]:
    # The safetensors package cannot give BF16 to NumPy, and nearly every model is BF16.
    if not path.is_file():
        raise ModelError(f"{path} is missing; minillm converts safetensors weights only, and needs every shard")
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if not 0 < header_bytes <= MAX_HEADER_BYTES:
            raise ModelError(f"{path} is not a safetensors file: {identify(path) or 'its header is damaged'}")
    mapping = MappedFile.open(path)
    data_start = 8 + header_bytes
    tensors = []
    try:
        for name, entry in json.loads(mapping[8:data_start]).items():
            if name == "__metadata__" or name.endswith("embeddings.position_ids"):  # BERT's holds 0, 1, 2, ...
                continue
            if entry["dtype"] not in _TYPES:
                raise ModelError(f"{path} holds {entry['dtype']!r} weights; minillm converts F32, F16 and BF16 only")
            start, stop, *shape = np.array(entry["data_offsets"] + entry["shape"][::-1], np.uint64).tolist()
            kind = _TYPES[entry["dtype"]]
            if stop - start != kind.row_bytes(math.prod(shape)):
                raise ValueError(name)
            tensors.append(Tensor(name, kind, tuple(shape) or (1,), data_start + start, mapping))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise ModelError(f"{path} has a damaged header; download it again") from None
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if needed > len(mapping):
        raise ModelError(f"{path} is cut short: it has {len(mapping):,} bytes and needs {needed:,}; download it again")
    return tensors
