"""RoundedMatmul: 16-bit floats multiplied as 16-bit integers, of which x86 takes twice as many at once as of f32.

Each block of a row, on both sides, is scaled to one length and rounded. By Cauchy-Schwarz the product of two blocks
then fits 31 bits, so it is exact, and errs about as much as rounding the activations to f16 would.
"""

from itertools import product

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Kernel, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop
from minillm.backends.cpu.codegen.vector import F32, I16, I32, Int, Vector, constant, minimum, select
from minillm.backends.cpu.matrices.layout import STREAMS
from minillm.backends.cpu.matrices.packing import pack
from minillm.backends.cpu.matrices.tiles import load_floats, word
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.step import TILE_SCRATCH_BYTES
from minillm.backends.cpu.work import Buffer, Extent, Work, tasks
from minillm.backends.harness import Samples
from minillm.quant.random import random_weights
from minillm.rounding import ceil_div, round_up

TOLERANCE = 1e-3  # of its probe, which is five times the rounding's usual error
_BLOCK, _STRIP = 256, ops.RoundedMatmul.COLUMNS  # columns
_BLOCK_BYTES = _BLOCK * I16.size + LINE  # of activations: the codes, and then their step
_LENGTH = 32_750  # rounding adds up to 8, and a block's one large value must still be an I16
_PANELS, _TOKENS = 2, 5  # of a tile
_TASK_ROWS, _TASK_TOKENS = 64, 260


class Product(Record):
    """Strides count bytes."""

    tokens: Extent
    out: Pointer
    out_stride: Int
    inputs: Pointer
    input_stride: Int
    weights: Pointer
    stream_stride: Int
    panel_stride: Int  # within a stream
    rows: Int
    columns: Int
    scratch: Pointer


def _steps(squares: Vector) -> tuple[Vector, Vector]:
    """A block's step, and its inverse."""
    length = maths.sqrt(squares)
    return length * (1 / _LENGTH), select(length > 1e-15, _LENGTH / length, 0)


def round_row(isa: Isa, *, out: Pointer, x: FloatPointer, width: Int) -> None:
    for first in loop(width, _BLOCK):
        count, source, codes = minimum(width - first, _BLOCK), x.after(first), out + first // _BLOCK * _BLOCK_BYTES
        squares = Variable(constant(0, F32, _STRIP))
        for start in loop(count, _STRIP):
            squares.set(isa.fma(values := source[Strip(start, _STRIP)], values, squares.get()))
        step, per_step = _steps(squares.get().fold())
        (codes + _BLOCK * I16.size).store(step)
        for start in loop(count, _STRIP):
            (codes + start * I16.size).store(_low_bits(isa, source[Strip(start, _STRIP)], per_step).to(I16))


def _low_bits(isa: Isa, x: Vector, per_step: Vector) -> Vector:
    return isa.fma(x, per_step, maths.ROUNDER).view(I32)


def _stage(isa: Isa, type_name: str, panels: list[Pointer], count: Int, stage: Pointer) -> list[Vector]:
    """Round a block of each panel into the L1 cache, a pair of columns in each lane. Gives the rows' steps."""

    def read(p: int, column: Int) -> Vector:
        return load_floats(isa, type_name, panels[p] + column * (isa.lanes * I16.size), isa.lanes)

    squares = {cell: Variable(constant(0, F32, isa.lanes)) for cell in product(range(_PANELS), range(4))}
    for column in loop(count, 4):
        for (p, offset), total in squares.items():
            total.set(isa.fma(values := read(p, column + offset), values, total.get()))
    totals = ([squares[p, offset].get() for offset in range(4)] for p in range(_PANELS))
    steps, inverses = zip(*(_steps((a + b) + (c + d)) for a, b, c, d in totals), strict=True)
    for pair in loop(count // 2):
        for p in range(_PANELS):
            low, high = (_low_bits(isa, read(p, 2 * pair + side), inverses[p]) for side in (0, 1))
            (stage + (pair * _PANELS + p) * isa.vector_bytes).store(low & 0xFFFF | high << 16)
    return list(steps)


def _dots(isa: Isa, stage: Pointer, x: list[Pointer], count: Int) -> dict[tuple[int, int], Vector]:
    """The innermost loop: two codes of every row, times two of each token."""
    sums = {cell: Variable(isa.start_halves()) for cell in product(range(_PANELS), range(len(x)))}
    for first in loop(count // 2, _STRIP // 2):
        for pair in range(_STRIP // 2):
            at = stage + first * (_PANELS * isa.vector_bytes) + pair * _PANELS * isa.vector_bytes
            codes = [(at + p * isa.vector_bytes).load(I16, 2 * isa.lanes) for p in range(_PANELS)]
            for t, inputs in enumerate(x):
                two = word(isa, inputs + first * I32.size + pair * I32.size).view(I16)
                for p, total in enumerate(isa.add_halves([sums[p, t].get() for p in range(_PANELS)], codes, two)):
                    sums[p, t].set(total)
    return {cell: isa.finish_halves(total.get()) for cell, total in sums.items()}


def count_blocks(isa: Isa, *, job: Product, threads: Int) -> Int:
    return ceil_div(job.rows, _TASK_ROWS) * ceil_div(job.tokens.stop - job.tokens.first, _TASK_TOKENS)


def multiply(isa: Isa, type_name: str, *, job: Product, task: Int, tasks: Int, thread: Int) -> None:
    """A tile may run past the last row, into padding. Past the last token, it repeats that token."""
    row_blocks, mr = ceil_div(job.rows, _TASK_ROWS), _PANELS * isa.lanes
    first_row, first = task % row_blocks * _TASK_ROWS, job.tokens.first + task // row_blocks * _TASK_TOKENS
    rows, tokens = minimum(job.rows - first_row, _TASK_ROWS), minimum(job.tokens.stop - first, _TASK_TOKENS)
    stage, stage_bytes = job.scratch + thread * TILE_SCRATCH_BYTES, _BLOCK * mr * I16.size
    totals = FloatPointer((stage + stage_bytes).value)
    assert stage_bytes + _TASK_ROWS * _TASK_TOKENS * F32.size <= TILE_SCRATCH_BYTES

    def total_at(row: Int, token: Int, p: int) -> Strip:
        return Strip(row * _TASK_TOKENS + token * mr + p * isa.lanes, isa.lanes)

    for start in loop(_TASK_ROWS * _TASK_TOKENS, mr):
        totals[Strip(start, mr)] = constant(0, F32)
    for column in loop(job.columns, _BLOCK):
        count, inputs = minimum(job.columns - column, _BLOCK), job.inputs + column // _BLOCK * _BLOCK_BYTES
        for row in loop(rows, mr):
            panel = (first_row + row) // isa.lanes
            start_of_row = job.weights + panel % STREAMS * job.stream_stride + panel // STREAMS * job.panel_stride
            panels = [start_of_row + p * job.stream_stride + column * (isa.lanes * I16.size) for p in range(_PANELS)]
            steps = _stage(isa, type_name, panels, count, stage)
            for token in loop(tokens, _TOKENS):
                for each, line in product(panels, range(0, isa.lanes * I16.size * _TOKENS, LINE)):  # the next block
                    (each + (_BLOCK + token) * (isa.lanes * I16.size) + line).prefetch(level=2)
                x = [inputs + (first + minimum(token + t, tokens - 1)) * job.input_stride for t in range(_TOKENS)]
                for (p, t), dot in _dots(isa, stage, x, count).items():
                    step, at = steps[p] * (x[t] + _BLOCK * I16.size).load(F32), total_at(row, token + t, p)
                    totals[at] = isa.fma(dot.to(F32), step, totals[at])
    for token in loop(tokens):
        out = FloatPointer((job.out + (first + token) * job.out_stride).value).after(first_row)
        for row in loop(rows, mr):
            for p in range(_PANELS):
                out[Strip(row + p * isa.lanes, isa.lanes)] = totals[total_at(row, token, p)]


def lower(plan: Plan, op: ops.RoundedMatmul, x: Buffer) -> Buffer:
    matrix, out = plan.weights.packed[op.weights], plan.buffer(op)
    if (key := (op.x, "rounded")) not in plan.shared:
        codes = Buffer(round_up(ceil_div(matrix.k, _BLOCK) * _BLOCK_BYTES, 2 * LINE) + LINE)
        plan.shared[key] = plan.by_row(op.x, round_row, out=codes, x=x)
    record = Product(
        tokens=plan.rows(op),
        out=out,
        out_stride=out.stride,
        inputs=plan.shared[key],
        input_stride=plan.shared[key].stride,
        weights=matrix.data,
        stream_stride=len(matrix.data) // STREAMS,
        panel_stride=matrix.panel_bytes,
        rows=matrix.m,
        columns=matrix.k,
        scratch=plan.step.tile_scratch,
    )
    kernels, packer = tasks(count_blocks, multiply, matrix.type), Kernel(pack, (matrix.type,))
    plan.work.append(Work(f"matmul {matrix.type} rounded", out, kernels, record, also=(packer,)))
    return out


def probe(op: ops.RoundedMatmul, samples: Samples) -> ops.Op:
    k = 2 * _BLOCK + 3 * _STRIP
    return ops.RoundedMatmul(samples.rows(k), random_weights(op.weights.type.name, 150, k, samples.rng))
