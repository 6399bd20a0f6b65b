"""The likeliest tokens and their shares, by a kernel. A step leaves the caches cold, and then Python is slow."""

import ctypes
import math

import numpy as np

from minillm.backends import top_k
from minillm.backends.cpu.codegen import Isa, Kernel, Library
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, F64, I32, I64, Int, Vector, any_lane, constant, maximum, select
from minillm.quant.maths import EXP_LOWEST, EXP_STEPS, exp_table
from minillm.quant.weights import Floats

_KEPT, _RUN = 64, 32  # the most that it finds, and logits that it looks at together
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)


class _Call(ctypes.Structure):
    """The cuts, which are zeros if there are none, and room for the result."""

    _fields_ = (
        *((name, ctypes.c_double) for name in top_k.Cuts._fields),
        ("values", ctypes.c_double * _KEPT),
        ("ids", ctypes.c_int32 * _KEPT),
    )


def search(isa: Isa, *, call: Pointer, logits: FloatPointer, width: Int, count: Int) -> Int:
    """Insertion into a sorted vector. Few logits beat the count-th so far, so nearly every run is passed over."""
    best, floor = FloatPointer(Pointer.to_stack(_KEPT * F32.size).value), Variable(constant(-math.inf, F32))
    best[Strip(0, _KEPT)] = floor.get()
    for run in strips(width, _RUN):
        with when(any_lane(~(logits[run] <= floor.get()))):
            for at in loop(run.start + run.lanes, start=run.start):
                with when(~((logit := logits[at]) <= floor.get())):
                    index, logit = at.to(I32), select(logit < math.inf, logit, math.inf)  # NaN comes first
                    _insert(call + _Call.ids.offset, best, index, logit)
                    floor.set(best[count - 1])
    values, found = call + _Call.values.offset, Variable(constant(0, I64))
    for at in loop(select(best[0] < math.inf, count, 0)):
        (values + at * F64.size).store(best[at].to(F64))
        found.set(found.get() + (best[at] > -math.inf).to(I64))
    cuts = [call.element(F64, constant(index, I64)) for index in range(len(top_k.Cuts._fields))]
    with when((cuts[-1] > 0) & (found.get() > 0)):
        found.set(_share_out(values, found.get(), *cuts))
    return found.get()


def _insert(ids: Pointer, values: FloatPointer, index: Vector, logit: Vector) -> None:
    previous, held = [0, *range(_KEPT - 1)], values[Strip(0, _KEPT)]
    beaten, moved = logit > held, (logit > held.pick(previous)) & (constant(range(_KEPT), I32) > 0)
    for target, old, new in ((values, held, logit), (ids, ids.load(I32, _KEPT), index)):
        target.store(select(moved, old.pick(previous), select(beaten, new, old)))


def _share_out(values: Pointer, count: Int, top_p: Vector, min_p: Vector, temperature: Vector) -> Int:
    """The doubles of `top_k.likeliest`, bit for bit. The shares' ends replace the logits. Returns how many are kept."""
    peak, weights = values.load(F64), Pointer.to_stack(_KEPT * F64.size)
    total, mass, floor, end = (Variable(constant(0, F64)) for _ in range(4))
    for at in loop(count):
        (weights + at * F64.size).store(weight := _exp(values.element(F64, at) - peak))
        total.set(total.get() + weight)
    floor.set(weights.load(F64))
    for at in loop(count):
        floor.set(select(mass.get() < top_p * total.get(), weight := weights.element(F64, at), floor.get()))
        mass.set(mass.get() + weight)
    kept = Variable(constant(0, I64))
    for at in loop(count):
        kept.set(kept.get() + (weights.element(F64, at) >= maximum(floor.get(), min_p)).to(I64))
    for at in loop(kept.get()):
        end.set(end.get() + _exp((values.element(F64, at) - peak) / temperature))
        (values + at * F64.size).store(end.get())
    return kept.get()


def _exp(x: Vector) -> Vector:
    """As `few_exps`."""
    steps = select(x > EXP_LOWEST, x, EXP_LOWEST) * -EXP_STEPS
    r = ((index := steps.to(I64)).to(F64) - steps) / EXP_STEPS
    table = Pointer.to_constant(np.array(exp_table()[0]).tobytes())
    return table.element(F64, index) * (1 + r * (1 + r * (0.5 + r / 6)))


SEARCH = Kernel(search, direct=True)


def finder(library: Library) -> top_k.Finder:
    """Any thread may call it."""
    kernel = _SIGNATURE(library.address(SEARCH))

    def likeliest(logits: Floats, count: int, cuts: top_k.Cuts | None) -> top_k.Largest:
        row = logits.data
        if not (0 < count <= _KEPT and row.strides == (F32.size,) and row.format == "f"):
            return top_k.likeliest(logits, count, cuts)
        call = _Call(*cuts or ())
        found = kernel(ctypes.byref(call), ctypes.byref(ctypes.c_char.from_buffer(row)), len(row), count)
        return call.ids[:found], call.values[:found]

    return likeliest
