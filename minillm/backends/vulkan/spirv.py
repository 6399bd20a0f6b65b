"""A kernel's SPIR-V, with its constants written in.

Drivers can specialise constants themselves, but Metal sizes no array by one, so older MoltenVK could not.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDER = Path(__file__).parent / "shaders" / "spirv"
_HEADER_WORDS = 5
_TRUE, _FALSE, _CONSTANT, _SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _FUNCTION, _DECORATE = 41, 42, 43, 48, 49, 50, 54, 71
_SPEC_ID = 1  # a decoration


class Kernel(NamedTuple):
    shader: str
    constants: tuple[int, ...]  # by constant_id; the first is the workgroup's size

    def __str__(self) -> str:
        return f"{self.shader}({', '.join(str(int(value)) for value in self.constants)})"

    def code(self) -> bytes:
        words = np.fromfile(FOLDER / f"{self.shader}.spv", "<u4")
        head, at = words[:_HEADER_WORDS].tolist(), _HEADER_WORDS
        values: dict[int, int] = {}  # by the id of the result
        while (opcode := words.item(at) & 0xFFFF) != _FUNCTION:  # decorations come first, then constants
            length = words.item(at) >> 16
            operands, at = words[at + 1 : at + length].tolist(), at + length
            if opcode == _DECORATE and operands[1] == _SPEC_ID:
                values[operands[0]] = self.constants[operands[2]] % 2**32
                continue
            if opcode == _SPEC_CONSTANT:
                opcode, operands[2] = _CONSTANT, values[operands[1]]
            elif opcode in (_SPEC_TRUE, _SPEC_FALSE):
                opcode = _TRUE if values[operands[1]] else _FALSE
            head += [length << 16 | opcode, *operands]
        return np.array(head, "<u4").tobytes() + words[at:].tobytes()
