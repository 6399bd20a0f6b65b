"""Matmul: activations are rounded to int8 once, and each task runs tiles over a block of rows and tokens."""

from functools import reduce
from itertools import pairwise

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Kernel, Operand, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, call_words, loop
from minillm.backends.cpu.codegen.vector import F32, I8, I16, I32, Int, constant, maximum, select
from minillm.backends.cpu.matrices.choice import Choice, k_slices
from minillm.backends.cpu.matrices.layout import STREAMS, Layout, layout_of
from minillm.backends.cpu.matrices.store import Matrix, pack
from minillm.backends.cpu.matrices.tiles import Product
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.ops.pointwise import add
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer, Work, tasks
from minillm.backends.harness import Samples, given
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.random import random_weights
from minillm.rounding import round_up


def count_blocks(isa: Isa, *, job: Product, threads: Int) -> Int:
    return job.choices.word(2 * (job.tokens.stop - job.tokens.first) + 1)


def multiply(isa: Isa, *, job: Product, task: Int, tasks: Int, thread: Int) -> None:
    chosen = job.choices.word(2 * (job.tokens.stop - job.tokens.first))
    call_words(Pointer.at(job.tiles.word(chosen)), job.address, task)


def quantise(isa: Isa, type_name: str, *, out: Pointer, x: FloatPointer, width: Int) -> None:
    """Round a row of activations to int8 blocks, laid out for one type's tiles."""
    layout = layout_of(isa, type_name)
    size = layout.form.group_size
    for index in loop(width // layout.block_size):
        block = out + index * layout.input_block_bytes
        groups = [Strip(index * layout.block_size + group * size, size) for group in range(layout.groups)]
        # Compared as integers, NaN is the largest, so it reaches the scale and the result.
        largest = reduce(maximum, (abs(x[at]).view(I32).fold(maximum, isa.lanes) for at in groups))
        largest = largest.fold(maximum).view(F32)
        scale, inverse = largest / 127, select(largest > 1e-36, 127 / largest, 0)
        (block + layout.input_scale_at).store(scale)
        for group in loop(layout.groups):
            rounded = x[groups[0].after(group * size)] * inverse + maths.ROUNDER
            codes = rounded.view(I32) - constant(maths.ROUNDER, F32).view(I32)
            (block + group * size).store(codes.to(I8))
            sums = block + layout.input_sums_at
            if layout.zero:
                (sums + group * 4).store(isa.start_sums(codes, layout.zero))
            elif layout.form.mins:
                (sums + group * I16.size).store(codes.fold().to(I16))
            elif layout.form.dmin_at:
                sums.store(codes.fold().to(F32) * scale)


def product_work(
    matrix: Matrix, layout: Layout, out: Buffer, x: Buffer, blocks: range, tokens: np.ndarray, choice: Choice
) -> Work:
    record = Product(
        tokens=tokens,
        out=out,
        weights=Operand(matrix.data, offset=blocks.start * layout.panel_block_bytes),
        inputs=Operand(x, offset=blocks.start * layout.input_block_bytes),
        out_stride=out.stride,
        stream_stride=len(matrix.data) // STREAMS,
        panel_stride=matrix.blocks * layout.panel_block_bytes,
        input_stride=x.stride,
        rows=matrix.m,
        blocks=len(blocks),
        tiles=choice.tiles,
        choices=choice.by_tokens,
    )
    return Work(f"matmul {matrix.type}", out, _TASKS, record, also=(Kernel(pack, (matrix.type,)), *choice.tiles))


def lower(plan: Plan, op: ops.Matmul, x: Buffer) -> Buffer:
    matrix = plan.weights.packed[op.weights]
    layout, choice = layout_of(plan.isa, matrix.type), plan.choose(matrix.type, matrix.m, matrix.k, plan.step.batch)
    if matrix.type not in FLOAT_TYPES:
        if (op.x, matrix.type) not in plan.shared:
            out = Buffer(round_up(matrix.blocks * layout.input_block_bytes, LINE))
            plan.shared[op.x, matrix.type] = plan.by_row(op.x, quantise, matrix.type, out=out, x=x)
        x = plan.shared[op.x, matrix.type]
    count = min(matrix.blocks, choice.k_slices)
    edges = pairwise(matrix.blocks * index // count for index in range(count + 1))
    slices = {plan.buffer(op): range(*blocks) for blocks in edges}
    plan.work += [product_work(matrix, layout, out, x, blocks, plan.rows(op), choice) for out, blocks in slices.items()]
    return reduce(lambda total, part: plan.by_row(op, add, x=total, y=part, factor=1), slices)


def probe(op: ops.Matmul, samples: Samples) -> ops.Op:
    split = k_slices(op.weights.rows, op.weights.columns) > 1
    return probe_of_type(op.weights.fast_type.name, samples, rows=50 if split else 150)


def probe_of_type(type_name: str, samples: Samples, rows: int = 150) -> ops.Op:
    """Several tiles and blocks in every direction, and a part of one more. int8 holds the activations exactly."""
    codes = samples.rng.integers(-127, 128, (samples.TOKENS, 9, 256))
    codes[..., ::32] = 127
    x = (codes * samples.rng.uniform(0.5, 2, (samples.TOKENS, 9, 1))).reshape(samples.TOKENS, -1)
    k = 2303 if type_name in FLOAT_TYPES else 2304  # floats that fill no cache line take a loop of their own
    return ops.Matmul(given(x[:, :k]), random_weights(type_name, rows, k, samples.rng))


_TASKS = tasks(count_blocks, multiply)
