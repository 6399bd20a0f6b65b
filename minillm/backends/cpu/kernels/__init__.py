"""Vector kernels.

A kernel's first parameters, after the instruction set, are fixed when it is compiled. Its keyword-only parameters are
its arguments at run time. Most handle one token's row, and `loops.py` calls them for each row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    function: Callable[..., None]
    settings: tuple[Any, ...] = ()
    direct: bool = False  # takes its arguments as they are, and not through a table of operands

    @property
    def name(self) -> str:
        return "_".join([self.function.__name__, *map(str, self.settings)])

    @property
    def arguments(self) -> dict[str, type]:
        """The run-time arguments' types by name, in order."""
        code = self.function.__code__
        names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        return {name: self.function.__annotations__[name] for name in names}
