"""The parts of attention that are not matmuls.

The KV cache lies in pages of PAGE positions, already packed as F16 weights, so the matmul tiles do both products:
a head's keys are a (PAGE, head size) matrix, and its values a (head size, PAGE) one. Each page gives a query a partial
result. Pages start at fixed positions and are merged in order, so batching and threads cannot change a bit.
"""

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import maths
from minillm.backends.cpu.records import PAGE
from minillm.backends.cpu.vector import (
    F16,
    F32,
    I32,
    Float,
    Floats,
    Int,
    Pointer,
    Strip,
    Variable,
    Vector,
    constant,
    loop,
    maximum,
    minimum,
    select,
    strips,
)

_F16_MAX = 65504
_NEGLIGIBLE = -50  # a score this far below the peak counts as zero, since subnormals are slow on some CPUs


def remember(
    isa: Isa,
    *,
    key_page: Pointer,
    value_page: Pointer,
    keys: Floats,
    values: Floats,
    slot: Int,
    heads: Int,
    head_size: Int,
    head_stride: Int,
) -> None:
    def half(x: Vector) -> Vector:
        return isa.to_half(minimum(maximum(x, -_F16_MAX), _F16_MAX))

    def place(matrix: Pointer, row: Int, column: Int, columns: Int | int) -> Pointer:
        return matrix + ((row & -isa.lanes) * columns + column * isa.lanes + (row & isa.lanes - 1)) * F16.size

    for head in loop(heads):
        for at in strips(head_size, isa.lanes):
            assert isinstance(at.start, Vector)
            source = at.after(head * head_size)
            place(value_page + head * head_stride, at.start, slot, PAGE).store(half(values[source]))
            key, first = half(keys[source]), place(key_page + head * head_stride, slot, at.start, head_size)
            for lane in range(at.lanes):
                (first + lane * isa.lanes * F16.size).store(key.pick([lane]))


def softmax(
    isa: Isa,
    capped: bool,
    *,
    scores: Floats,
    summary: Floats,
    first: Int,
    stop: Int,
    count: Int,
    scale: Float,
    cap: Float,
) -> None:
    """Turn one query's `count` scores in a page into exp(score - peak), zero outside [first, stop).

    The summary is the peak and the sum.
    """
    lanes = 2 * isa.lanes  # two independent chains
    peaks = Variable(constant(-float("inf"), F32, lanes))
    for start in loop(count, lanes):
        at, positions = Strip(start, lanes), constant(range(lanes), I32) + start.to(I32)
        score = maths.tanh(isa, scores[at] * (scale / cap)) * cap if capped else scores[at] * scale
        score = select((positions >= first.to(I32)) & (positions < stop.to(I32)), score, -float("inf"))
        scores[at] = score
        peaks.set(maximum(peaks.get(), score))
    peak, sums = peaks.get().fold(maximum), Variable(constant(0, F32, lanes))
    for start in loop(count, lanes):
        at = Strip(start, lanes)
        share = _share(isa, scores[at], peak)
        scores[at] = share
        sums.set(sums.get() + share)
    summary[0], summary[1] = peak, sums.get().fold()


def _share(isa: Isa, score: Vector, peak: Vector) -> Vector:
    below = score - maximum(peak, -1e38)  # a page that is all masked has a peak of -inf
    share = maths.exp_of_moderate(isa, maximum(below, _NEGLIGIBLE))
    return select(below < _NEGLIGIBLE, constant(0, F32), share)


def merge(
    isa: Isa, *, out: Floats, partials: Floats, pages: Int, page_stride: Int, head_size: Int, summary_at: Int
) -> None:
    """Combine one query's partial results, in page order. Strides and offsets count floats."""
    peak, total = Variable(constant(-float("inf"), F32)), Variable(constant(0, F32))
    for page in loop(pages * page_stride, page_stride):
        peak.set(maximum(peak.get(), partials[page + summary_at]))
    for page in loop(pages * page_stride, page_stride):
        weight = _share(isa, partials[page + summary_at], peak.get())
        partials[page + summary_at] = weight
        total.set(isa.fma(weight, partials[page + summary_at + 1], total.get()))
    inverse = 1 / total.get()
    for at in strips(head_size, isa.lanes):
        mixed = Variable(constant(0, F32, at.lanes))
        for page in loop(pages * page_stride, page_stride):
            mixed.set(isa.fma(partials[at.after(page)], partials[page + summary_at], mixed.get()))
        out[at] = mixed.get() * inverse
