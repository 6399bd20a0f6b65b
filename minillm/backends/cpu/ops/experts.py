"""ExpertMatmul: a step's tokens are sorted by expert, so that each expert is one product and is read once.

The tiles are Matmul's. They reach a token through its Place, so nothing is copied into the sorted order.
"""

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Variable, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, I64, Int, constant
from minillm.backends.cpu.matrices.blocking import Product
from minillm.backends.cpu.memory import LINE, address
from minillm.backends.cpu.ops import matmul
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer, Extent, Place, Work, tasks
from minillm.backends.harness import Samples
from minillm.quant.random import random_weights
from minillm.rounding import ceil_div, round_up

# The sorted tokens: the number of experts in use and their numbers, an Extent of places for every expert, the places.
_EXTENT_BYTES, _PLACE_BYTES = Extent.dtype().itemsize, Place.dtype().itemsize


class Sorting(Record):
    rows: Extent
    routes: FloatPointer
    route_stride: Int  # floats
    used: Int
    count: Int
    in_use: Pointer
    extents: Pointer
    places: Pointer


class Experts(Record):
    product: Product  # but for its weights and tokens
    weights: Pointer  # each expert's address
    in_use: Pointer
    extents: Pointer
    row_blocks: Int


def _expert(route: FloatPointer, slot: Int) -> Int:
    return maths.nearest(route[slot]).to(I64)


def count_one(isa: Isa, *, job: Sorting, threads: Int) -> Int:
    return constant(1, I64)


def sort(isa: Isa, *, job: Sorting, task: Int, tasks: Int, thread: Int) -> None:
    """A counting sort. An expert's `stop` counts its tokens, and then is its cursor."""

    def extend(expert: Int) -> Int:
        extent = Extent.read(job.extents, expert)
        Extent.write_at(job.extents, expert, stop=extent.stop + 1)
        return extent.stop

    zero = constant(0, I64)
    for expert in loop(job.count):
        Extent.write_at(job.extents, expert, first=zero, stop=zero)
    for row in loop(job.rows.stop, start=job.rows.first):
        for slot in loop(job.used):
            extend(_expert(job.routes.after(row * job.route_stride), slot))
    first, in_use = Variable(zero), Variable(zero)
    for expert in loop(job.count):
        tokens = Extent.read(job.extents, expert).stop
        with when(tokens > 0):
            Extent.write_at(job.extents, expert, first=first.get(), stop=first.get())
            first.set(first.get() + tokens)
            in_use.set(in_use.get() + 1)
            (job.in_use + in_use.get() * I64.size).store(expert)
    job.in_use.store(in_use.get())
    for row in loop(job.rows.stop, start=job.rows.first):
        for slot in loop(job.used):
            place = extend(_expert(job.routes.after(row * job.route_stride), slot))
            Place.write_at(job.places, place, row=row, slot=slot)


def count_blocks(isa: Isa, *, job: Experts, threads: Int) -> Int:
    return job.in_use.word(0) * job.row_blocks


def multiply(isa: Isa, *, job: Experts, task: Int, tasks: Int, thread: Int) -> None:
    """A block of one expert's rows, by all its tokens."""
    expert = job.in_use.word(1 + task // job.row_blocks)
    product = job.product.but(tokens=Extent.read(job.extents, expert), weights=job.weights.word(expert))
    for block in loop(product.tiling().tasks, job.row_blocks, task % job.row_blocks):
        product.run(isa, block, thread)


def finish(
    isa: Isa,
    *,
    out: FloatPointer,
    x: FloatPointer,
    route: FloatPointer,
    scales: FloatPointer,
    biases: FloatPointer,
    used: Int,
    m: Int,
    x_stride: Int,
    bias_stride: Int,
) -> None:
    """Each expert's scale and bias. It also closes the gaps that padding leaves between slots."""
    for slot in loop(used):
        expert = _expert(route, slot)
        for at in strips(m, isa.lanes):
            bias = biases[at.after(expert * bias_stride)]
            out[at.after(slot * m)] = isa.fma(x[at.after(slot * x_stride)], scales[expert], bias)


def _sorted(plan: Plan, op: ops.ExpertMatmul, routes: Buffer) -> dict[str, Operand]:
    rows, count = plan.rows(op), op.route.experts
    if (key := (op.route, id(rows))) not in plan.shared:
        extents_at = (1 + count) * I64.size
        places_at = extents_at + count * _EXTENT_BYTES
        out = Buffer(op.route.used * _PLACE_BYTES + ceil_div(places_at, plan.step.batch))
        offsets = {"in_use": 0, "extents": extents_at, "places": places_at}
        plan.shared[key] = parts = {name: Operand(out, offset=offset) for name, offset in offsets.items()}
        stride = routes.stride // F32.size
        sorting = Sorting(rows=rows, routes=routes, route_stride=stride, used=op.route.used, count=count, **parts)
        plan.work.append(Work("sort", out, tasks(count_one, sort), sorting))
    return plan.shared[key]


def lower(plan: Plan, op: ops.ExpertMatmul, x: Buffer, routes: Buffer) -> Buffer:
    matrices, used = [plan.weights.packed[each] for each in op.experts], op.route.used
    first, order = matrices[0], _sorted(plan, op, routes)
    padded = round_up(first.m, plan.isa.row_multiple)
    choice = plan.choose(first.type, first.m, first.k, plan.step.batch)
    x, slot_bytes = matmul.inputs(plan, op.x, x, first)
    out = Buffer(used * padded * F32.size + LINE)
    work = matmul.product_work(plan.step, first, out, x, range(first.blocks), plan.rows(op), choice)
    slots = {"places": order["places"], "input_slot_stride": slot_bytes, "out_slot_stride": padded * F32.size}
    experts = Experts(
        product=Product(**(vars(work.arguments) | slots)),
        weights=np.array([address(each.data) for each in matrices], np.int64),
        in_use=order["in_use"],
        extents=order["extents"],
        row_blocks=padded // plan.isa.row_multiple,
    )
    label = f"matmul {first.type} experts"
    plan.work.append(Work(label, out, tasks(count_blocks, multiply), experts, also=work.also))
    if padded == first.m and op.scales is None and op.biases is None:
        return out
    scales = as_floats(np.ones(len(matrices)) if op.scales is None else op.scales)
    biases, bias_stride = (np.zeros(first.m), 0) if op.biases is None else (op.biases, first.m)
    sizes = {"used": used, "m": first.m, "x_stride": padded, "bias_stride": bias_stride}
    return plan.by_row(op, finish, x=out, route=routes, scales=scales, biases=as_floats(biases), **sizes)


def probe(op: ops.ExpertMatmul, samples: Samples) -> ops.Op:
    """Small, since the tiles have probes of their own."""
    experts = tuple(random_weights(op.experts[0].type.name, 70, 256, samples.rng) for _ in range(5))
    route = ops.Route(samples.rows(5), 2)
    return ops.ExpertMatmul(samples.exact_inputs(2 * 256), route, experts, samples.floats(5), samples.floats(5, 70))
