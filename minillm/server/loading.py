"""How the server's flags apply to each of its models: its context, and the memory that it may come to take."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

from minillm.arch import read_spec
from minillm.files.gguf import GgufFile
from minillm.runtime.model_file import ModelFile
from minillm.runtime.sequence import MOST_SNAPSHOTS


class Footprint(NamedTuple):
    """Bytes at most. A decoder that embeds keeps no sequences until it is asked to generate."""

    loaded: int
    generating: int


def capped_context(gguf: GgufFile, cap: int) -> int:
    """One -c must do for models of every length, so none gets more than it was made for."""
    spec = read_spec(gguf)
    return min(cap, spec.context, (spec.pooling and spec.pooling.longest) or cap)


def footprint(file: ModelFile, parallel: int) -> Footprint:
    """With `parallel` sequences that each fill the context, and have all their snapshots."""
    if file.problems:
        raise file.problems[0]
    parts = file.memory()
    if not file.spec.pooling:
        return Footprint(*[parts["weights"] + parallel * _sequence_bytes(file)] * 2)
    if not file.spec.causal:
        return Footprint(parts["total"], parts["total"])
    decoder = copy(file)
    decoder.program = file.build(replace(file.spec, pooling=None))
    return Footprint(parts["total"], parts["total"] + parallel * _sequence_bytes(decoder))


def _sequence_bytes(file: ModelFile) -> int:
    parts = file.memory()
    return parts["kv_cache"] + (1 + MOST_SNAPSHOTS) * parts["recurrent_state"]
