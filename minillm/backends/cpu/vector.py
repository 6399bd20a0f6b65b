"""The vocabulary that kernels are written in.

A kernel is a Python function that runs once, at compile time. Its arithmetic on `Vector`s emits LLVM instructions,
its `for ... in loop(...)` emits a loop, and its ordinary Python loops unroll. Nothing here lets LLVM reorder
floating-point arithmetic, so a kernel rounds exactly as it reads.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from llvmlite import ir

emitter: ContextVar[ir.IRBuilder] = ContextVar("emitter")


class Kind(NamedTuple):
    """The type of one lane."""

    llvm: Any
    size: int  # bytes
    signed: bool = True
    floating: bool = False

    def times(self, lanes: int) -> Any:
        return self.llvm if lanes == 1 else ir.VectorType(self.llvm, lanes)


F32, F16 = Kind(ir.FloatType(), 4, floating=True), Kind(ir.HalfType(), 2, floating=True)
I8, I16, I32, I64 = (Kind(ir.IntType(8 * size), size) for size in (1, 2, 4, 8))
U8, U16, U32 = (Kind(ir.IntType(8 * size), size, signed=False) for size in (1, 2, 4))
BOOL = Kind(ir.IntType(1), 0, signed=False)


class Vector:
    """Some lanes of one kind. One lane is a scalar. Scalars and Python numbers broadcast."""

    def __init__(self, value: ir.Value, kind: Kind) -> None:
        self.value, self.kind = value, kind
        self.lanes: int = getattr(value.type, "count", 1)

    def _apply(self, other: "Operand", on_floats: str, on_signed: str, on_unsigned: str = "") -> "Vector":
        left, right = _matched(self, other)
        name = on_floats if self.kind.floating else on_signed if self.kind.signed else on_unsigned or on_signed
        return Vector(getattr(emitter.get(), name)(left.value, right.value), self.kind)

    def _compare(self, relation: str, other: "Operand") -> "Vector":
        left, right = _matched(self, other)
        name = "fcmp_ordered" if self.kind.floating else "icmp_signed" if self.kind.signed else "icmp_unsigned"
        return Vector(getattr(emitter.get(), name)(relation, left.value, right.value), BOOL)

    def __add__(self, other: "Operand") -> "Vector":
        return self._apply(other, "fadd", "add")

    def __sub__(self, other: "Operand") -> "Vector":
        return self._apply(other, "fsub", "sub")

    def __mul__(self, other: "Operand") -> "Vector":
        return self._apply(other, "fmul", "mul")

    def __truediv__(self, other: "Operand") -> "Vector":
        return self._apply(other, "fdiv", "sdiv", "udiv")

    def __mod__(self, other: "Operand") -> "Vector":
        return self._apply(other, "", "srem", "urem")

    def __and__(self, other: "Operand") -> "Vector":
        return self._apply(other, "", "and_")

    def __or__(self, other: "Operand") -> "Vector":
        return self._apply(other, "", "or_")

    def __lshift__(self, bits: int) -> "Vector":
        """A negative count shifts right."""
        return self._apply(bits, "", "shl") if bits > 0 else self >> -bits

    def __rshift__(self, bits: int) -> "Vector":
        return self._apply(bits, "", "ashr", "lshr") if bits else self

    def __lt__(self, other: "Operand") -> "Vector":
        return self._compare("<", other)

    def __gt__(self, other: "Operand") -> "Vector":
        return self._compare(">", other)

    def __ge__(self, other: "Operand") -> "Vector":
        return self._compare(">=", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return constant(other, self.kind, self.lanes) / self

    def __neg__(self) -> "Vector":
        return self * -1

    def __abs__(self) -> "Vector":
        return (self.view(U32) & 0x7FFFFFFF).view(F32) if self.kind.floating else select(self < 0, -self, self)

    __radd__, __rmul__ = __add__, __mul__

    def view(self, kind: Kind) -> "Vector":
        """The same bits as another kind."""
        return Vector(emitter.get().bitcast(self.value, kind.times(self.lanes * self.kind.size // kind.size)), kind)

    def to(self, kind: Kind) -> "Vector":
        """The same values as another kind. A narrower integer keeps the low bits."""
        wider = kind.size > self.kind.size
        if kind.floating:
            name = "sitofp" if not self.kind.floating else "fpext" if wider else "fptrunc"
        else:
            name = "trunc" if not wider else "sext" if self.kind.signed else "zext"
        return Vector(getattr(emitter.get(), name)(self.value, kind.times(self.lanes)), kind)

    def splat(self, lanes: int) -> "Vector":
        if lanes == self.lanes:
            return self
        first = emitter.get().insert_element(self.kind.times(lanes)(ir.Undefined), self.value, I32.llvm(0))
        return Vector(first, self.kind).pick([0] * lanes)

    def pick(self, lanes: Sequence[int]) -> "Vector":
        """The given lanes, in that order. Lane -1 is zero."""
        if self.lanes == 1:
            return self.splat(len(lanes))
        if len(lanes) == 1:
            return Vector(emitter.get().extract_element(self.value, I32.llvm(lanes[0])), self.kind)
        order = I32.times(len(lanes))([self.lanes if lane < 0 else lane for lane in lanes])
        return Vector(emitter.get().shuffle_vector(self.value, self.value.type(None), order), self.kind)

    def interleave(self, other: "Vector") -> "Vector":
        """Lanes from each in turn."""
        lanes = max(2, self.lanes)
        order = I32.times(2 * self.lanes)([lane + side for lane in range(self.lanes) for side in (0, lanes)])
        return Vector(emitter.get().shuffle_vector(self.splat(lanes).value, other.splat(lanes).value, order), self.kind)

    def sum_runs(self, run: int) -> "Vector":
        """Sums of each `run` neighbouring lanes."""
        return self if run == 1 else (self._every_other(0) + self._every_other(1)).sum_runs(run // 2)

    def _every_other(self, first: int) -> "Vector":
        return self.pick(range(first, self.lanes, 2))

    def fold(self, combine: Any = lambda a, b: a + b, lanes: int = 1) -> "Vector":
        """Combine the two halves until `lanes` are left: a sum, by default."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine, lanes)


Operand = Vector | int | float
Int = Vector  # a scalar I64


class Float(Vector):
    """Marks a kernel's argument as a scalar F32."""


def constant(values: float | Sequence[float], kind: Kind, lanes: int = 1) -> Vector:
    if isinstance(values, Sequence):
        return Vector(kind.times(len(values))(list(values)), kind)
    return Vector(kind.times(lanes)(values if lanes == 1 else [values] * lanes), kind)


def _matched(first: Vector, *others: Operand) -> list[Vector]:
    lanes = max(x.lanes for x in (first, *others) if isinstance(x, Vector))
    return [x.splat(lanes) if isinstance(x, Vector) else constant(x, first.kind, lanes) for x in (first, *others)]


def select(condition: Vector, chosen: Vector, otherwise: Operand) -> Vector:
    left, right = _matched(chosen.splat(max(chosen.lanes, condition.lanes)), otherwise)
    return Vector(emitter.get().select(condition.value, left.value, right.value), chosen.kind)


def maximum(x: Vector, floor: Operand) -> Vector:
    """NaN in x survives."""
    x, floor = _matched(x, floor)
    return select(floor > x, floor, x)


def minimum(x: Vector, ceiling: Operand) -> Vector:
    """NaN in x survives."""
    x, ceiling = _matched(x, ceiling)
    return select(ceiling < x, ceiling, x)


def _call(name: str, result: Any, values: list[ir.Value]) -> ir.Value:
    module = emitter.get().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [v.type for v in values]), name)
    return emitter.get().call(function, values)


def instruction(name: str, kind: Kind, *operands: Vector) -> Vector:
    """An LLVM intrinsic whose result has as many bytes as its first operand."""
    lanes = operands[0].lanes * operands[0].kind.size // kind.size
    return Vector(_call(name, kind.times(lanes), [x.value for x in operands]), kind)


def float_function(name: str, first: Vector, *others: Operand) -> Vector:
    operands = _matched(first, *others)
    lanes = operands[0].lanes
    return instruction(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f32", F32, *operands)


def pin(x: Vector, register_class: str) -> Vector:
    """Have x in a register here. Left alone, LLVM regroups integer sums and hoists loads until registers spill."""
    signature = ir.FunctionType(x.value.type, [x.value.type])
    return Vector(emitter.get().asm(signature, "", f"={register_class},0", [x.value], side_effect=True), x.kind)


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

    def __add__(self, offset: Int | int) -> "Pointer":
        step = offset.value if isinstance(offset, Vector) else I64.llvm(offset)
        return Pointer(emitter.get().gep(self.value, [step]))

    def load(self, kind: Kind, lanes: int = 1) -> Vector:
        typed = emitter.get().bitcast(self.value, kind.times(lanes).as_pointer())
        return Vector(emitter.get().load(typed, align=1), kind)

    def store(self, x: Vector) -> None:
        emitter.get().store(x.value, emitter.get().bitcast(self.value, x.value.type.as_pointer()), align=1)

    def prefetch(self) -> None:
        to_read, into_every_cache, as_data = I32.llvm(0), I32.llvm(3), I32.llvm(1)
        _call("llvm.prefetch.p0", ir.VoidType(), [self.value, to_read, into_every_cache, as_data])


class Floats(Pointer):
    """An array of F32, indexed by element or by Strip."""

    def __getitem__(self, at: Strip | Int | int) -> Vector:
        start, lanes = at if isinstance(at, Strip) else (at, 1)
        return (self + start * F32.size).load(F32, lanes)

    def __setitem__(self, at: Strip | Int | int, x: Vector) -> None:
        start, lanes = at if isinstance(at, Strip) else (at, 1)
        (self + start * F32.size).store(x.splat(lanes))

    def after(self, count: Int | int) -> "Floats":
        return Floats((self + count * F32.size).value)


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
