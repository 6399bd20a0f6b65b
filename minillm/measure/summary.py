"""What a GGUF file holds, how much memory it needs, and whether minillm can run it. No weights are read."""

import math
import warnings
from typing import Any

import numpy as np

from minillm import program as ops
from minillm.backends import speeds
from minillm.backends.placement import warn_of_cpu
from minillm.errors import BackendError, MinillmError, ModelError
from minillm.files.gguf import GgufFile, Tensor
from minillm.runtime.model_file import ModelFile
from minillm.runtime.settings import file_settings
from minillm.text.chat.template import ChatTemplate

Facts = dict[str, Any]  # plain JSON

_LISTED_ITEMS = 128  # a longer array is a vocabulary, and only its start is shown


def summarise(file: GgufFile, context: int | None = None, cache_type: ops.CacheType = "f16") -> Facts:
    """Memory is counted for `context` tokens, by default the model's own context."""
    tensors = list(file.tensors.values())
    types = sorted({tensor.type.name for tensor in tensors})
    return {
        "path": str(file.path),
        "version": file.version,
        "architecture": _plain(file.metadata.get("general.architecture")),
        "name": _plain(file.metadata.get("general.name")),
        **_totals(tensors),
        **_assess(file, context or 0, cache_type),
        "types": {name: _totals([tensor for tensor in tensors if tensor.type.name == name]) for name in types},
        "metadata": {key: _plain(value) for key, value in file.metadata.items()},
        "tensors": [{"name": t.name, "type": t.type.name, "shape": list(t.shape), "bytes": t.nbytes} for t in tensors],
    }


def _totals(tensors: list[Tensor]) -> Facts:
    parameters = sum(tensor.size for tensor in tensors)
    known = all(tensor.type.block_bytes for tensor in tensors)
    size = sum(tensor.nbytes for tensor in tensors)
    return {
        "tensor_count": len(tensors),
        "parameters": parameters,
        "bytes": size if known else None,
        "bits_per_weight": 8 * size / parameters if known and parameters else None,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        shown = value[: _LISTED_ITEMS if len(value) <= _LISTED_ITEMS else 8]
        items = [_plain(item) for item in (shown.tolist() if isinstance(shown, np.ndarray) else shown)]
        return items if len(items) == len(value) else {"length": len(value), "first": items}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _assess(gguf: GgufFile, context: int, cache_type: ops.CacheType) -> Facts:
    """Go through the steps of loading, and collect what they object to."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        file = ModelFile(gguf, context, None, cache_type, measuring=True)
        try:
            measured = {} if file.problems else speeds(file.program)
        except BackendError as error:
            measured = {}
            warn_of_cpu(error)
    notes, problems = [str(warning.message) for warning in caught], list(map(str, file.problems))
    notes += file_settings(gguf.metadata).required.values()
    purpose = file.purpose if hasattr(file, "spec") else None
    try:
        if hasattr(file, "chat_template") and purpose in (None, "generation"):
            if not file.chat_template:
                raise ModelError("it has no chat template, so it completes text")
            ChatTemplate(file.chat_template, file.tokenizer).render([{"role": "user", "content": "Hello"}])
    except MinillmError as error:
        notes.append(str(error))
    memory = file.memory() if hasattr(file, "program") else None
    experts = experts_of(file.program, gguf) if hasattr(file, "program") else None
    best = min(measured.values(), key=lambda speed: speed.seconds, default=None)
    figures = [{"device": name, **speed._asdict(), "chosen": speed is best} for name, speed in measured.items()]
    verdict = {"runnable": not problems, "problems": problems, "notes": notes}
    return verdict | {"memory": memory, "experts": experts, "purpose": purpose, "speeds": figures}


def experts_of(program: ops.Program, file: GgufFile) -> Facts | None:
    """The active parameters are all but those of the experts that a token passes over."""
    routed = [op for op in program.ops if isinstance(op, ops.ExpertMatmul)]
    if not routed:
        return None
    idle = sum(each.rows * each.columns for op in routed for each in op.experts[op.route.used :])
    active = sum(tensor.size for tensor in file.tensors.values()) - idle
    return {"count": routed[0].route.experts, "used": routed[0].route.used, "active_parameters": active}
