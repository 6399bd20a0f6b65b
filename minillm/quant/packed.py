"""What a block becomes in the CPU's memory. Most keep their bits. Grids and trits are slow to read, and are recoded."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from minillm.quant.fields import OCTET, Field, Grid, plane
from minillm.quant.formats import BLOCK_FORMATS, BlockFormat
from minillm.quant.types import TYPES, TensorType

# Plain codes are read about twice as fast as a grid, so a block may grow this much to have them.
_MOST_GROWTH = 1.37


class Recoding(NamedTuple):
    """An f16 d, the scales as nibbles, a grid's indices if they are kept, and the bits of the codes that those lack."""

    form: BlockFormat  # says where d and the scales now lie
    indices_at: int
    index_bits: int  # 0 where the codes are plain
    code_bits: int

    @property
    def codes_at(self) -> int:
        return self.indices_at + len(self.form.codes) // OCTET * self.index_bits // 8

    @property
    def block_bytes(self) -> int:
        return self.codes_at + len(self.form.codes) * self.code_bits // 8


@cache
def recoding_of(type_name: str) -> Recoding | None:
    form = BLOCK_FORMATS.get(type_name)
    if not form or (isinstance(form.codes, Field) and not form.codes.ternary):
        return None
    groups = len(form.scales or ())
    scales = form.scales and replace(form.scales, planes=(plane(groups, at=2, width=4, run=4),))
    plain = Recoding(replace(form, d_at=0, d_type="f16", scales=scales), 2 + groups // 2, 0, form.codes.bits)
    if isinstance(form.codes, Grid) and plain.block_bytes > _MOST_GROWTH * TYPES[type_name].block_bytes:
        (points,) = form.codes.points
        return plain._replace(index_bits=points.indices.bits, code_bits=1 if form.codes.signs else 0)
    return plain


def packed_type(type_name: str) -> TensorType:
    """The type, with the size of a packed block."""
    kind, recoding = TYPES[type_name], recoding_of(type_name)
    return kind._replace(block_bytes=recoding.block_bytes) if recoding else kind
