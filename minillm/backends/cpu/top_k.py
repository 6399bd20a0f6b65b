"""The largest logits, by a kernel. A step leaves the caches cold, and then NumPy takes longer over each call."""

import ctypes
import math

from minillm.backends import top_k
from minillm.backends.cpu.codegen import Isa, Kernel, Library
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, I32, Int, Vector, any_lane, constant, select
from minillm.quant.weights import Floats

_KEPT, _RUN = 64, 32  # the most that it finds, and logits that it looks at together
_Ids, _Values = ctypes.c_int32 * _KEPT, ctypes.c_float * _KEPT
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


def search(isa: Isa, *, ids: Pointer, values: FloatPointer, logits: FloatPointer, width: Int, count: Int) -> None:
    """Insertion into a sorted vector. Few logits beat the count-th so far, so nearly every run is passed over."""
    values[Strip(0, _KEPT)] = constant(-math.inf, F32)
    floor = Variable(constant(-math.inf, F32))
    for run in strips(width, _RUN):
        with when(any_lane(~(logits[run] <= floor.get()))):
            for at in loop(run.start + run.lanes, start=run.start):
                with when(~((logit := logits[at]) <= floor.get())):
                    _insert(ids, values, at.to(I32), select(logit < math.inf, logit, math.inf))  # NaN comes first
                    floor.set(values[count - 1])


def _insert(ids: Pointer, values: FloatPointer, index: Vector, logit: Vector) -> None:
    previous, held = [0, *range(_KEPT - 1)], values[Strip(0, _KEPT)]
    beaten, moved = logit > held, (logit > held.pick(previous)) & (constant(range(_KEPT), I32) > 0)
    for target, old, new in ((values, held, logit), (ids, ids.load(I32, _KEPT), index)):
        target.store(select(moved, old.pick(previous), select(beaten, new, old)))


SEARCH = Kernel(search, direct=True)


def finder(library: Library) -> top_k.Finder:
    """Any thread may call it."""
    kernel = _SIGNATURE(library.address(SEARCH))

    def largest(logits: Floats, count: int) -> top_k.Largest:
        if not (0 < count <= _KEPT and logits.strides == (F32.size,) and logits.dtype.char == "f"):
            return top_k.largest(logits, count)
        ids, values = _Ids(), _Values()
        kernel(ids, values, ctypes.byref(ctypes.c_char.from_buffer(logits.data)), len(logits), count)
        best = values[:count]
        found = 0 if best[0] == math.inf else count - best.count(-math.inf)
        return ids[:found], best[:found]

    return largest
