"""From Python functions to machine code: the vector vocabulary, instruction sets, the compiler and its cache."""

from minillm.backends.cpu.codegen.compiler import Kernel, declaration
from minillm.backends.cpu.codegen.isa.portable import Isa
from minillm.backends.cpu.codegen.library import Library, open_library
from minillm.backends.cpu.codegen.records import Operand, Record, RowArgument, checked

__all__ = ["Isa", "Kernel", "Library", "Operand", "Record", "RowArgument", "checked", "declaration", "open_library"]
