"""The memory that a served model may come to take."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from minillm.backends.cpu.engine import guess_bytes
from minillm.hub.library import total_size
from minillm.program import Program
from minillm.quant.packed import packed_type
from minillm.runtime.model_file import ModelFile
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import read_draft
from minillm.runtime.sequence import MOST_HIDDEN, MOST_SNAPSHOTS
from minillm.runtime.speculation.controller import LARGEST_STEP
from minillm.runtime.speculation.draft_model import DRAFT_CONTEXT


class Footprint(NamedTuple):
    """Bytes at most. A decoder that embeds keeps no sequences until it is asked to generate."""

    loaded: int
    generating: int


def footprint(
    file: ModelFile, options: LoadOptions, parallel: int, speculates: bool, projector: Path | None = None
) -> Footprint:
    """With `parallel` sequences that each fill the context, and have all their snapshots."""
    if file.problems:
        raise file.problems[0]
    parts = file.memory()
    if not file.spec.causal:
        return Footprint(parts["total"], parts["total"])
    decoder = file
    if file.spec.pooling:
        decoder = copy(file)
        decoder.program = file.build(replace(file.spec, pooling=None))
    generating = parallel * _sequence_bytes(decoder) + _speculation_bytes(decoder, options, parallel, speculates)
    if projector:  # its weights pack to about the file's size
        from minillm.runtime.vision import KEPT_BYTES

        generating += total_size([projector]) + KEPT_BYTES
    if file.spec.pooling:
        return Footprint(parts["total"], parts["total"] + generating)
    return Footprint(*[parts["weights"] + generating] * 2)


def _sequence_bytes(file: ModelFile) -> int:
    parts = file.memory()
    return parts["kv_cache"] + (1 + MOST_SNAPSHOTS) * parts["recurrent_state"]


def _speculation_bytes(file: ModelFile, options: LoadOptions, parallel: int, speculates: bool) -> int:
    """A draft model is loaded with the model. A head is packed, and guesses' states made, only to speculate."""
    size, draft = 0, read_draft(file, options.draft)
    if isinstance(draft, ModelFile):
        draft.context = min(draft.context, DRAFT_CONTEXT)
        size += draft.memory()["weights"] + speculates * parallel * _sequence_bytes(draft)
    elif draft and speculates:
        cache = sum(op.position_bytes for op in draft.windows) * file.context
        size += _packed_bytes(draft) + parallel * round(cache + 4 * MOST_HIDDEN * file.spec.width)
    guesses = min(guess_bytes(file.program), (LARGEST_STEP - 1) * file.memory()["recurrent_state"])
    return size + speculates * int(guesses)


def _packed_bytes(program: Program) -> int:
    return sum(packed_type(each.type.name).row_bytes(each.rows * each.columns) for each in program.matrices)
