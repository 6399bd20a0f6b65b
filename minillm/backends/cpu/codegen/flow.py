"""The rest of the kernels' vocabulary: memory, variables, branches and loops.

`for ... in loop(...)` emits a loop, and an ordinary Python loop unrolls.
"""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from llvmlite import ir

from minillm.backends.cpu.codegen.vector import F32, I8, I32, I64, Int, Kind, Vector, constant, emitter, intrinsic
from minillm.rounding import ceil_div


class Strip(NamedTuple):
    """`lanes` neighbouring elements, from element `start`."""

    start: Int | int
    lanes: int

    def after(self, offset: Int | int) -> "Strip":
        return Strip(self.start + offset, self.lanes)


class Pointer:
    """An address. Adding moves it by bytes."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @classmethod
    def at(cls, address: Int) -> "Pointer":
        return cls(emitter.get().inttoptr(address.value, I8.llvm.as_pointer()))

    @classmethod
    def to_stack(cls, size: int) -> "Pointer":
        with emitter.get().goto_entry_block():
            room = emitter.get().alloca(I8.llvm, size)
        room.align = 64
        return cls(room)

    @classmethod
    def to_constant(cls, data: bytes) -> "Pointer":
        """A table that lies in the kernel's object code."""
        module, name = emitter.get().module, f"table_{hashlib.sha256(data).hexdigest()[:16]}"
        if name not in module.globals:
            table = ir.GlobalVariable(module, ir.ArrayType(I8.llvm, len(data)), name)
            table.initializer = table.value_type(bytearray(data))
            table.linkage, table.global_constant, table.align = "private", True, 64
        return cls(emitter.get().bitcast(module.globals[name], I8.llvm.as_pointer()))

    def __add__(self, offset: Int | int) -> "Pointer":
        return Pointer(emitter.get().gep(self.value, [_as_word(offset)]))

    def load(self, kind: Kind, lanes: int = 1) -> Vector:
        typed = emitter.get().bitcast(self.value, kind.times(lanes).as_pointer())
        return Vector(emitter.get().load(typed, align=1), kind)

    def store(self, x: Vector) -> None:
        emitter.get().store(x.value, emitter.get().bitcast(self.value, x.value.type.as_pointer()), align=1)

    def element(self, kind: Kind, index: Vector) -> Vector:
        return (self + index.to(I64) * kind.size).load(kind)

    def word(self, index: Int | int) -> Int:
        return (self + index * I64.size).load(I64)

    def fetch_add(self, amount: Int | int) -> Int:
        """Add to a word atomically, and give what it held."""
        word = emitter.get().bitcast(self.value, I64.llvm.as_pointer())
        return Vector(emitter.get().atomic_rmw("add", word, _as_word(amount), "acq_rel"), I64)

    def prefetch(self, level: int = 1) -> None:
        """Into the cache of this level, and those beyond it."""
        to_read, locality, as_data = I32.llvm(0), I32.llvm(4 - level), I32.llvm(1)
        intrinsic("llvm.prefetch.p0", ir.VoidType(), [self.value, to_read, locality, as_data])


def _as_word(x: Int | int | Pointer) -> ir.Value:
    if isinstance(x, Pointer):
        return emitter.get().ptrtoint(x.value, I64.llvm)
    return x.value if isinstance(x, Vector) else I64.llvm(x)


def call_words(function: Pointer, *arguments: Int | int | Pointer) -> None:
    typed = ir.FunctionType(I64.llvm, [I64.llvm] * len(arguments)).as_pointer()
    emitter.get().call(emitter.get().bitcast(function.value, typed), [_as_word(x) for x in arguments])


class FloatPointer(Pointer):
    """An array of F32, indexed by element or by Strip."""

    def __getitem__(self, at: Strip | Int | int) -> Vector:
        start, lanes = at if isinstance(at, Strip) else (at, 1)
        return (self + start * F32.size).load(F32, lanes)

    def __setitem__(self, at: Strip | Int | int, x: Vector) -> None:
        start, lanes = at if isinstance(at, Strip) else (at, 1)
        (self + start * F32.size).store(x.splat(lanes))

    def after(self, count: Int | int) -> "FloatPointer":
        return FloatPointer((self + count * F32.size).value)


class Variable:
    """A value that a loop carries."""

    def __init__(self, initial: Vector) -> None:
        with emitter.get().goto_entry_block():
            self._slot = emitter.get().alloca(initial.value.type)
        self._kind = initial.kind
        self.set(initial)

    def get(self) -> Vector:
        return Vector(emitter.get().load(self._slot), self._kind)

    def set(self, x: Vector) -> None:
        emitter.get().store(x.value, self._slot)


def when(condition: Vector) -> AbstractContextManager:
    """Emit `if`. The body runs once here."""
    return emitter.get().if_then(condition.value)


def loop(stop: Int | int, step: Int | int = 1, start: Int | int = 0) -> Iterator[Int]:
    """Emit a loop like `range(start, stop, step)`. The body runs once here."""
    builder = emitter.get()
    first = start if isinstance(start, Vector) else constant(start, I64)
    counter = Variable(first)
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch((first < stop).value, body, end)
    builder.position_at_end(body)
    index = counter.get()
    yield index
    following = index + step
    counter.set(following)
    builder.cbranch((following < stop).value, body, end)
    builder.position_at_end(end)


def strips(count: Int, lanes: int) -> Iterator[Strip]:
    """Cover `count` elements with whole vectors and then single lanes. The body is emitted once for each."""
    whole = count & -lanes
    for start in loop(whole, lanes):
        yield Strip(start, lanes)
    for start in loop(count, start=whole):
        yield Strip(start, 1)


def even_runs(count: Int, most: int) -> Iterator[tuple[Int, Int]]:
    """A loop over the start and length of each of the fewest runs that cover `count`. A narrow tile would be slow."""
    runs, done = ceil_div(count, most), Variable(count & 0)
    for run in loop(runs):
        first = done.get()
        done.set(first + (length := ceil_div(count - first, runs - run)))
        yield first, length
