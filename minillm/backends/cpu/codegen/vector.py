"""The vocabulary that kernels are written in.

A kernel is a Python function that runs once, at compile time. Its arithmetic on `Vector`s emits LLVM instructions.
Nothing here lets LLVM reorder floating-point arithmetic, so a kernel rounds exactly as it reads.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from operator import add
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
F64 = Kind(ir.DoubleType(), 8, floating=True)
I8, I16, I32, I64 = (Kind(ir.IntType(8 * size), size) for size in (1, 2, 4, 8))
U8, U16, U32 = (Kind(ir.IntType(8 * size), size, signed=False) for size in (1, 2, 4))
BOOL = Kind(ir.IntType(1), 0, signed=False)


_Operator = Callable[["Vector", "Value"], "Vector"]


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str = "") -> _Operator:
    def apply(x: "Vector", y: "Value") -> "Vector":
        name = on_floats if x.kind.floating else on_signed if x.kind.signed else on_unsigned or on_signed
        return Vector(getattr(emitter.get(), name)(*(side.value for side in matched(x, y))), x.kind)

    return apply


def _relation(symbol: str) -> _Operator:
    def compare(x: "Vector", y: "Value") -> "Vector":
        name = "fcmp_ordered" if x.kind.floating else "icmp_signed" if x.kind.signed else "icmp_unsigned"
        return Vector(getattr(emitter.get(), name)(symbol, *(side.value for side in matched(x, y))), BOOL)

    return compare


class Vector:
    """Some lanes of one kind. One lane is a scalar. Scalars and Python numbers broadcast."""

    def __init__(self, value: ir.Value, kind: Kind) -> None:
        self.value, self.kind = value, kind
        self.lanes: int = getattr(value.type, "count", 1)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __truediv__ = _arithmetic("fsub", "sub"), _arithmetic("fdiv", "")
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")  # neither side may be negative
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lt__, __le__, __gt__, __ge__ = _relation("<"), _relation("<="), _relation(">"), _relation(">=")

    @staticmethod
    def of(scalars: Sequence["Vector"]) -> "Vector":
        joined = scalars[0].splat(len(scalars)).value
        for lane, scalar in enumerate(scalars[1:], 1):
            joined = emitter.get().insert_element(joined, scalar.value, I32.llvm(lane))
        return Vector(joined, scalars[0].kind)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value while its kernel is compiled; use `when` or `select`")

    def __lshift__(self, bits: int) -> "Vector":
        """A negative count shifts right."""
        return _arithmetic("", "shl")(self, bits) if bits > 0 else self >> -bits

    def __rshift__(self, bits: int) -> "Vector":
        return _arithmetic("", "ashr", "lshr")(self, bits) if bits else self

    def __rtruediv__(self, other: float) -> "Vector":
        return constant(other, self.kind, self.lanes) / self

    def __invert__(self) -> "Vector":
        return Vector(emitter.get().not_(self.value), self.kind)

    def __neg__(self) -> "Vector":
        return self * -1

    def __abs__(self) -> "Vector":
        return (self.view(U32) & 0x7FFFFFFF).view(F32)

    def view(self, kind: Kind) -> "Vector":
        """The same bits as another kind."""
        return Vector(emitter.get().bitcast(self.value, kind.times(self.lanes * self.kind.size // kind.size)), kind)

    def to(self, kind: Kind) -> "Vector":
        """The same values as another kind. A narrower integer keeps the low bits, and a float loses its fraction."""
        wider = kind.size > self.kind.size
        if kind.floating:
            name = "sitofp" if not self.kind.floating else "fpext" if wider else "fptrunc"
        elif self.kind.floating:
            name = "fptosi"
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
        return reduce(add, (self.pick(range(first, self.lanes, run)) for first in range(run)))

    def fold(self, combine: Any = add, lanes: int = 1) -> "Vector":
        """Combine the two halves until `lanes` are left: a sum, by default."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine, lanes)


Value = Vector | int | float
Int = Vector  # a scalar I64


class Float(Vector):
    """Marks a kernel's argument as a scalar F32."""


def constant(values: float | Sequence[float], kind: Kind, lanes: int = 1) -> Vector:
    if isinstance(values, Sequence):
        return Vector(kind.times(len(values))(list(values)), kind)
    return Vector(kind.times(lanes)(values if lanes == 1 else [values] * lanes), kind)


def matched(first: Vector, *others: Value) -> list[Vector]:
    lanes = max(x.lanes for x in (first, *others) if isinstance(x, Vector))
    return [x.splat(lanes) if isinstance(x, Vector) else constant(x, first.kind, lanes) for x in (first, *others)]


def select(condition: Vector, chosen: Vector, otherwise: Value) -> Vector:
    left, right = matched(chosen.splat(max(chosen.lanes, condition.lanes)), otherwise)
    return Vector(emitter.get().select(condition.value, left.value, right.value), chosen.kind)


def any_lane(condition: Vector) -> Vector:
    bits = Kind(ir.IntType(condition.lanes), 0, signed=False)
    return Vector(emitter.get().bitcast(condition.value, bits.llvm), bits) > 0


def maximum(x: Vector, floor: Value) -> Vector:
    """NaN in x survives."""
    x, floor = matched(x, floor)
    return select(floor > x, floor, x)


def minimum(x: Vector, ceiling: Value) -> Vector:
    """NaN in x survives."""
    x, ceiling = matched(x, ceiling)
    return select(ceiling < x, ceiling, x)


def fold_each(vectors: Sequence[Vector], combine: Any) -> Vector:
    """Lane i is `vectors[i].fold(combine)`, in far fewer instructions, for a `combine` whose order does not matter."""
    count = len(vectors)
    level = [x.fold(combine, count) for x in vectors]
    while half := len(level) // 2:
        # Two vectors become one, with each run of 2 * half lanes holding half that many from either.
        low = [count * bool(lane & half) + (lane & ~half) for lane in range(count)]
        orders = [I32.times(count)([lane + shift for lane in low]) for shift in (0, half)]
        level = [
            combine(*(Vector(emitter.get().shuffle_vector(x.value, y.value, order), x.kind) for order in orders))
            for x, y in zip(level[:half], level[half:], strict=True)
        ]
    return level[0]


def intrinsic(name: str, result: Any, values: list[ir.Value]) -> ir.Value:
    module = emitter.get().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [v.type for v in values]), name)
    return emitter.get().call(function, values)


def instruction(name: str, kind: Kind, *operands: Vector) -> Vector:
    """An LLVM intrinsic whose result has as many bytes as its first operand."""
    lanes = operands[0].lanes * operands[0].kind.size // kind.size
    return Vector(intrinsic(name, kind.times(lanes), [x.value for x in operands]), kind)


def float_function(name: str, first: Vector, *others: Value) -> Vector:
    operands = matched(first, *others)
    lanes = operands[0].lanes
    return instruction(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f32", F32, *operands)


def pin(x: Vector, register_class: str) -> Vector:
    """Have x in a register here. Left alone, LLVM regroups integer sums and hoists loads until registers spill."""
    signature = ir.FunctionType(x.value.type, [x.value.type])
    return Vector(emitter.get().asm(signature, "", f"={register_class},0", [x.value], side_effect=True), x.kind)
