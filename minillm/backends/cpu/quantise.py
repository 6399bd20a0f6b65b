"""Rounds floats to any block format with evenly spaced codes, by one search that follows the format's description.

Each group of weights that shares a scale owns a vector lane. No sum crosses lanes and nothing is fused, so every
instruction set writes the same bytes.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import or_

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel, open_library
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop
from minillm.backends.cpu.codegen.isa import choose_isa
from minillm.backends.cpu.codegen.maths import ROUNDER, nearest, sqrt
from minillm.backends.cpu.codegen.vector import F32, U8, Int, Vector, constant, maximum, minimum, select
from minillm.backends.cpu.memory import address
from minillm.errors import BackendError
from minillm.quant.fields import Field
from minillm.quant.formats import BLOCK_FORMATS
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats, Weights

_SPAN = 256  # weights rounded together: one block, or eight short ones
_TRIALS, _TRIALS_IF_SHORT = 16, 4  # scales tried for each group; short blocks have bits to spare, and gain less
_LARGEST_HALF = 65504.0


class _Groups:
    """A span's weights, one group a lane. A weight is to become `scale * code + offset`."""

    def __init__(self, x: FloatPointer, size: int, codes: range, has_offset: bool) -> None:
        self.lanes, self.codes, self.has_offset = _SPAN // size, codes, has_offset
        self.zero = constant(0, F32, self.lanes)
        self._x, self._importance = (FloatPointer(Pointer.to_stack(_SPAN * F32.size).value) for _ in range(2))
        for index in loop(size):
            for lane in range(self.lanes):
                self._x[index * self.lanes + lane] = x[index + lane * size]
        # An error in a large weight costs the model more than one in a small weight.
        typical = sqrt(self.sums(lambda x, _: [x * x], 1)[0] / size)
        lowest, highest = Variable(self.zero), Variable(self.zero)
        for start in loop(_SPAN, self.lanes):
            value = self._x[Strip(start, self.lanes)]
            self._importance[Strip(start, self.lanes)] = typical + abs(value)
            lowest.set(minimum(lowest.get(), value))
            highest.set(maximum(highest.get(), value))
        self.lowest, self.highest = lowest.get(), highest.get()

    def sums(self, terms: Callable[[Vector, Vector], list[Vector]], count: int) -> list[Vector]:
        """Over each group, of `terms(weight, importance)`."""
        totals = [Variable(self.zero) for _ in range(count)]
        for start in loop(_SPAN, self.lanes):
            at = Strip(start, self.lanes)
            for total, term in zip(totals, terms(self._x[at], self._importance[at]), strict=True):
                total.set(total.get() + term)
        return [total.get() for total in totals]

    def code(self, x: Vector, inverse_scale: Vector, offset: Vector) -> Vector:
        return _rounded((x - offset if self.has_offset else x) * inverse_scale, self.codes)

    def error(self, scale: Vector, offset: Vector) -> Vector:
        inverse_scale = _inverse(scale)

        def squared(x: Vector, importance: Vector) -> list[Vector]:
            miss = self.code(x, inverse_scale, offset) * scale + offset - x
            return [importance * miss * miss]

        return self.sums(squared, 1)[0]

    def fit(self, trials: int) -> list[Vector]:
        """Spread each group over a few more or fewer codes than there are, and fit a line to each set of codes."""
        if self.has_offset:
            start, reach, steps = self.lowest, self.highest - self.lowest, self.codes[-1]
        else:  # the weight furthest from zero takes the code furthest from zero, which is negative
            start, reach, steps = self.zero, -_further(self.lowest, self.highest), -self.codes[0]
        total, sum_x = self.sums(lambda x, importance: [importance, importance * x], 2)
        best = _Best(self.zero, reach / steps, start)
        for trial in loop(trials):
            inverse_scale = (trial.to(F32) * (2 / trials) + (steps - 1)) * _inverse(reach)

            def moments(x: Vector, importance: Vector, inverse_scale: Vector = inverse_scale) -> list[Vector]:
                weighted = importance * (code := self.code(x, inverse_scale, start))
                return [weighted, weighted * code, weighted * x]

            sum_c, sum_cc, sum_cx = self.sums(moments, 3)
            offset = self.zero
            if self.has_offset:  # which a format may be unable to make positive
                offset = minimum((sum_cc * sum_x - sum_c * sum_cx) * _inverse(total * sum_cc - sum_c * sum_c), 0)
            scale = (sum_cx - offset * sum_c) * _inverse(sum_cc)
            best.offer(-(scale * sum_cx + offset * sum_x), scale, offset)  # the squared error, less a constant
        return best.values()


class _Best:
    """In each lane, the values that were offered with the least error."""

    def __init__(self, error: Vector, *values: Vector) -> None:
        self._kept = [Variable(value) for value in (error, *values)]

    def offer(self, error: Vector, *values: Vector) -> None:
        better = error < self._kept[0].get()
        for kept, value in zip(self._kept, (error, *values), strict=True):
            kept.set(select(better, value, kept.get()))

    def values(self) -> list[Vector]:
        return [kept.get() for kept in self._kept[1:]]


def _inverse(x: Vector) -> Vector:
    return select(abs(x) > 1e-30, 1 / x, 0)


def _further(x: Vector, y: Vector) -> Vector:
    return select(abs(x) < abs(y), y, x)


def _rounded(x: Vector, values: range) -> Vector:
    return minimum(maximum(x, values[0]), values[-1]) + ROUNDER - ROUNDER


def _factored(isa: Isa, wanted: Vector, field: Field | None) -> tuple[Vector, Callable[[int], Vector]]:
    """Each block's f16 factor, and each group's integer: the nearest, or so many from it."""
    unit = wanted.fold(_further) / max(field.values, key=abs) if field else wanted
    half = isa.to_half(minimum(maximum(unit, -_LARGEST_HALF), _LARGEST_HALF))
    if not field:
        return half, lambda _: constant(1, F32, wanted.lanes)
    exact = wanted * _inverse(isa.from_half(half))
    return half, lambda away: _rounded(exact + away, field.values)


def _scattered(integers: Vector, field: Field, block_bytes: int) -> Vector:
    """The bytes of a span's blocks, with this field's bits set."""
    blocks, stored = integers.lanes // len(field), (nearest(integers) + field.zero).to(U8)
    moves: dict[tuple[int, ...], list[int]] = defaultdict(lambda: [-1] * blocks * block_bytes)
    for block, plane in product(range(blocks), field.planes):
        for index, (byte, *move) in enumerate(plane):
            moves[tuple(move)][block * block_bytes + byte] = block * len(field) + index
    parts = (((stored >> bit & (1 << width) - 1) << shift).pick(at) for (shift, width, bit), at in moves.items())
    return reduce(or_, parts)


def round_spans(isa: Isa, type_name: str, *, out: Pointer, x: FloatPointer, count: Int) -> None:
    form, kind = BLOCK_FORMATS[type_name], TYPES[type_name]
    assert form.table is None and isinstance(form.codes, Field)
    for span in loop(count):
        weights, blocks = x.after(span * _SPAN), out + span * kind.row_bytes(_SPAN)
        groups = _Groups(weights, form.group_size, form.codes.values, form.dmin_at is not None)
        scale, offset = groups.fit(_TRIALS if form.scales else _TRIALS_IF_SHORT)

        # Scales and mins are rounded too, and the nearest pair is often not the best.
        d, scales = _factored(isa, scale, form.scales)
        dmin, mins = _factored(isa, offset * form.min_sign, form.mins)
        scale_unit, offset_unit = isa.from_half(d), isa.from_half(dmin) * form.min_sign
        best = _Best(groups.zero + np.inf, scales(0), mins(0))
        for up, over in product((0, -1, 1) if form.scales else (), (0, -1, 1) if form.mins else (0,)):
            best.offer(groups.error(scale_unit * scales(up), offset_unit * mins(over)), scales(up), mins(over))
        own_scale, own_min = best.values()

        lane_of = [index // form.group_size for index in range(_SPAN)]
        inverse_scale, offset = _inverse(scale_unit * own_scale).pick(lane_of), (offset_unit * own_min).pick(lane_of)
        codes = groups.code(weights[Strip(0, _SPAN)], inverse_scale, offset)
        fields = [(codes, form.codes), (own_scale, form.scales), (own_min, form.mins)]
        blocks.store(reduce(or_, (_scattered(values, field, kind.block_bytes) for values, field in fields if field)))
        for block, (half, at) in product(range(d.lanes), [(d, form.d_at), (dmin, form.dmin_at)]):
            if at is not None:
                (blocks + block * kind.block_bytes + at).store(half.pick([block]))


def quantiser(type_name: str, isa: Isa | None = None) -> Callable[[Floats], Weights]:
    """A function of a matrix whose values fit f16. It releases the GIL, so threads can share a tensor."""
    kind, kernel = TYPES[type_name], Kernel(round_spans, (type_name,), direct=True)
    library = open_library(isa or choose_isa())
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address(kernel))

    def quantise(values: Floats) -> Weights:
        spare = -values.size % _SPAN
        flat = np.ascontiguousarray(np.pad(values.ravel(), (0, spare)) if spare else values, np.float32)
        data = np.empty(kind.row_bytes(flat.size), np.uint8)
        call(address(data), address(flat), flat.size // _SPAN)
        return Weights("", kind, values.shape[1], data[: kind.row_bytes(values.size)].reshape(len(values), -1))

    if not library.is_proven(kernel):
        sample = np.random.default_rng(0).uniform(-1, 1, (4, _SPAN)).astype(np.float32)
        step = 2 / 2 ** BLOCK_FORMATS[type_name].codes.bits
        if not np.sqrt(np.mean((quantise(sample).to_floats() - sample) ** 2)) < 0.35 * step:  # rounding leaves 0.29
            raise BackendError(f"the {type_name} quantiser gives wrong results on this CPU; try MINILLM_ISA=portable")
        library.keep([kernel])
    return quantise
