"""What the walker needs beyond Numba: records at raw addresses, calls through pointers, and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from minillm.backends.cpu.host import ARCHITECTURE

_WORD = ir.IntType(64)


def _primitive(result: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """A function of int64s that `emit(builder, *arguments)` implements."""

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result is types.void else value

    typed = result(*[types.int64] * arity), codegen
    # Numba reads the arity from the signature.
    return intrinsic([lambda _: typed, lambda _, a: typed, lambda _, a, b: typed][arity])


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


def records_of(kind: np.dtype) -> Any:
    """Makes `function(address, index)`, which gives that record of an array, to read and to write."""

    def emit(builder: Any, address: Any, index: Any) -> Any:
        start = builder.add(address, builder.mul(index, _WORD(kind.itemsize)))
        return builder.inttoptr(start, ir.ArrayType(ir.IntType(8), kind.itemsize).as_pointer())

    return _primitive(from_dtype(kind), 2, emit)


def _pause(builder: Any) -> None:
    hint = {"x86_64": "pause", "aarch64": "isb"}.get(ARCHITECTURE, "")
    builder.asm(ir.FunctionType(ir.VoidType(), []), hint, "~{memory}", [], side_effect=True)


pause = _primitive(types.void, 0, _pause)
load_acquire = _primitive(types.int64, 1, lambda b, at: b.load_atomic(_word_at(b, at), "acquire", 8))
store_release = _primitive(types.void, 2, lambda b, at, value: b.store_atomic(value, _word_at(b, at), "release", 8))
fetch_add = _primitive(types.int64, 2, lambda b, at, amount: b.atomic_rmw("add", _word_at(b, at), amount, "acq_rel"))


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the native function at an address with a tuple of int64s."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer())
        return builder.call(pointer, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), codegen
