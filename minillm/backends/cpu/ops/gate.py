"""Gate. Where both sides are matmuls of one input, each of their tasks gates the rows that it has just computed."""

from dataclasses import replace

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Kernel, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, loop, strips
from minillm.backends.cpu.codegen.vector import F32, I64, Int, constant
from minillm.backends.cpu.matrices.blocking import Product
from minillm.backends.cpu.ops import matmul
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.step import TASK_BYTES, TILE_SCRATCH_BYTES
from minillm.backends.cpu.work import Buffer, tasks
from minillm.backends.harness import Samples
from minillm.quant.random import random_weights


def gate(isa: Isa, activation: str, *, out: FloatPointer, gates: FloatPointer, x: FloatPointer, width: Int) -> None:
    for at in strips(width, isa.lanes):
        out[at] = maths.activate(isa, activation, gates[at]) * x[at]


class Gated(Record):
    gate: Product
    gated: Product  # but for its output, which never leaves the thread


def count_blocks(isa: Isa, *, job: Gated, threads: Int) -> Int:
    return job.gate.tiling().tasks


def multiply(isa: Isa, activation: str, *, job: Gated, task: Int, tasks: Int, thread: Int) -> None:
    (row, first, stop), stride = job.gate.block(isa, task), isa.row_multiple * F32.size
    held = job.gate.scratch + ((thread + 1) * TILE_SCRATCH_BYTES - TASK_BYTES - first * stride - row * F32.size)
    job.gate.run(isa, task, thread)
    job.gated.but(out=held, out_stride=constant(stride, I64)).run(isa, task, thread)
    for token in loop(stop, start=first):
        out = FloatPointer((job.gate.out + token * job.gate.out_stride).value)
        x = FloatPointer((held + token * stride).value)
        for at in (Strip(row + start, 2 * isa.lanes) for start in range(0, isa.row_multiple, 2 * isa.lanes)):
            out[at] = maths.activate(isa, activation, out[at]) * x[at]


def prefetch(isa: Isa, *, job: Gated, task: Int, piece: Int) -> Int:
    matmul.prefetch(isa, job=job.gate, task=task, piece=piece)
    return matmul.prefetch(isa, job=job.gated, task=task, piece=piece)


def lower(plan: Plan, op: ops.Gate, gates: Buffer, x: Buffer) -> Buffer:
    if not (first := plan.shared.pop((op.gate, "work"), None)):
        return plan.by_row(op, gate, op.activation, out=plan.in_place(op), gates=gates, x=x)
    second = plan.shared.pop((op.x, "work"))
    record = Gated(gate=first.arguments, gated=Product(**vars(second.arguments) | {"out": gates}))
    work = replace(first, tasks=tasks(count_blocks, multiply, op.activation), prefetch=Kernel(prefetch, direct=True))
    plan.work.append(replace(work, arguments=record))
    return gates


def probe(op: ops.Gate, samples: Samples) -> ops.Op:
    plain = ops.Gate(ops.Affine(samples.rows(), 4), samples.rows(), op.activation)
    if not isinstance(op.x, ops.Matmul):
        return plain
    x, type_name = ops.Affine(samples.exact_inputs(256), 1 / 8), op.x.weights.type.name
    gates, gated = (ops.Matmul(x, random_weights(type_name, 140, 256, samples.rng)) for _ in range(2))
    return ops.Add(plain, ops.Gate(gates, gated, op.activation))
