"""Matmul: activations are rounded to int8 once, and each task runs tiles over a block of rows and tokens."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise, product

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Kernel, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop
from minillm.backends.cpu.codegen.vector import F32, I8, I32, Int, Vector, constant, fold_each, maximum, minimum, select
from minillm.backends.cpu.matrices.blocking import Product
from minillm.backends.cpu.matrices.choice import Choice, k_slices
from minillm.backends.cpu.matrices.layout import MOST_MULTIPLIER, SLICE, STREAMS, Layout, layout_of
from minillm.backends.cpu.matrices.packing import pack
from minillm.backends.cpu.matrices.store import Matrix
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.ops.pointwise import add
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.step import Step
from minillm.backends.cpu.work import Buffer, Work, tasks
from minillm.backends.harness import Samples
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.random import random_weights
from minillm.rounding import ceil_div, round_up


def count_blocks(isa: Isa, *, job: Product, threads: Int) -> Int:
    return job.tiling().tasks


def multiply(isa: Isa, *, job: Product, task: Int, tasks: Int, thread: Int) -> None:
    job.run(isa, task, thread)


def prefetch(isa: Isa, *, job: Product, task: Int, piece: Int) -> Int:
    """Four lines of each stream of a task's weights."""
    row = task % ceil_div(job.rows, isa.row_multiple) * isa.row_multiple
    for line, panel in product(range(4), job.panels(isa, row, STREAMS)):
        (panel + (4 * piece + line) * LINE).prefetch(level=2)
    return maximum(job.panel_stride * (isa.row_multiple // isa.lanes // STREAMS) - 4 * (piece + 1) * LINE, 0)


def quantise(isa: Isa, type_name: str, *, out: Pointer, x: FloatPointer, width: Int, k: Int, slot_bytes: Int) -> None:
    for slot in loop(width // k):
        _quantise(isa, layout_of(isa, type_name), out + slot * slot_bytes, x.after(slot * k), k)


def _quantise(isa: Isa, layout: Layout, out: Pointer, x: FloatPointer, width: Int) -> None:
    """Round a row of activations to int8 slices, laid out for one type's tiles."""
    peaks = Variable(constant(0, I32, SLICE))
    for start in loop(width, SLICE):
        peaks.set(maximum(peaks.get(), layout.sizes(x[Strip(start, SLICE)])))
    peak = peaks.get().fold(maximum).view(F32)
    out.store(peak / (127 * MOST_MULTIPLIER))
    per_step = select(peak > 1e-30, 127 * MOST_MULTIPLIER / peak, 0)
    # One slice's arithmetic is a long chain, so `lanes` of them go through each part of it together.
    multipliers, inverses, last = Pointer.to_stack(isa.vector_bytes), Pointer.to_stack(isa.vector_bytes), width - SLICE
    for first in loop(width, isa.lanes * SLICE):
        run = (x[Strip(minimum(first + lane * SLICE, last), SLICE)] * per_step for lane in range(isa.lanes))
        needed = maths.multiplier_for(fold_each([layout.sizes(values) for values in run], maximum).view(F32))
        multipliers.store(needed)
        inverses.store(1 / needed.to(F32))
        for lane in loop(minimum((width - first) // SLICE, isa.lanes)):
            codes = maths.nearest(x[Strip(first + lane * SLICE, SLICE)] * per_step * inverses.element(F32, lane))
            _write_slice(layout, out + layout.input_at(first // SLICE + lane), codes, multipliers.element(I32, lane))


def _write_slice(layout: Layout, target: Pointer, codes: Vector, multiplier: Vector) -> None:
    size = layout.form.group_size
    target.store(codes.to(I8))
    (target + layout.multiplier_at).store(multiplier * 0x10001 if layout.multiplies_early else multiplier.to(F32))
    for group in range(layout.slice_groups):
        own, sums = codes.pick(range(group * size, (group + 1) * size)), target + (layout.sums_at + 4 * group)
        if layout.zero:
            sums.store(layout.isa.start_sums(own, layout.zero))
        elif layout.has_mins:
            sums.store((own.fold() * multiplier).to(F32))


def product_work(
    step: Step, matrix: Matrix, out: Buffer, x: Buffer, blocks: range, tokens: np.ndarray, choice: Choice
) -> Work:
    record = Product(
        tokens=tokens,
        places=step.places,
        out=out,
        weights=matrix.data,
        inputs=x,
        out_stride=out.stride,
        out_slot_stride=0,
        input_slot_stride=0,
        stream_stride=len(matrix.data) // STREAMS,
        panel_stride=matrix.panel_bytes,
        input_stride=x.stride,
        rows=matrix.m,
        first_block=blocks.start,
        stop_block=blocks.stop,
        scratch=step.tile_scratch,
        tiles=choice.tiles,
        tilings=choice.by_tokens,
    )
    return Work(f"matmul {matrix.type}", out, _TASKS, record, also=(Kernel(pack, (matrix.type,)), *choice.tiles))


def inputs(plan: Plan, op: ops.Op, x: Buffer, matrix: Matrix) -> tuple[Buffer, int]:
    """An operation's result as a matrix's tiles read it, and the bytes from one slot to the next; 0 if it has one."""
    slots, size = op.width // matrix.k, layout_of(plan.isa, matrix.type).input_bytes(matrix.k)
    if matrix.type not in FLOAT_TYPES:
        if (key := (op, matrix.type, matrix.k)) not in plan.shared:
            out = Buffer(round_up(slots * size, 2 * LINE) + LINE)
            plan.shared[key] = plan.by_row(op, quantise, matrix.type, out=out, x=x, k=matrix.k, slot_bytes=size)
        x = plan.shared[key]
    return x, size * (slots > 1)


def lower(plan: Plan, op: ops.Matmul, x: Buffer) -> Buffer:
    matrix = plan.weights.packed[op.weights]
    choice, (x, _) = plan.choose(matrix.type, matrix.m, matrix.k, plan.step.batch), inputs(plan, op.x, x, matrix)
    count = min(matrix.blocks, choice.k_slices)
    edges = pairwise(matrix.blocks * index // count for index in range(count + 1))
    slices = {plan.buffer(op): range(*blocks) for blocks in edges}
    for out, blocks in slices.items():
        work = product_work(plan.step, matrix, out, x, blocks, plan.rows(op), choice)
        plan.work.append(replace(work, prefetch=_PREFETCH))
    return reduce(lambda total, part: plan.by_row(op, add, x=total, y=part, factor=1), slices)


def probe(op: ops.Matmul, samples: Samples) -> ops.Op:
    split = k_slices(op.weights.rows, op.weights.columns) > 1
    return probe_of_type(op.weights.type.name, samples, rows=50 if split else 150)


def probe_of_type(type_name: str, samples: Samples, rows: int = 150) -> ops.Op:
    """Several tiles and blocks in every direction, and a part of one more."""
    k = 2303 if type_name in FLOAT_TYPES else 2304  # floats that fill no cache line take a loop of their own
    return ops.Matmul(samples.exact_inputs(k), random_weights(type_name, rows, k, samples.rng))


_TASKS, _PREFETCH = tasks(count_blocks, multiply), Kernel(prefetch, direct=True)
