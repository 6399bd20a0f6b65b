"""One module an operation: its kernel and the record that the kernel reads, its tasks, and its probe.

A module has `lower(plan, op, *inputs)`, which adds the work and returns the result's buffer, and `probe(op, samples)`,
which gives a tiny operation that runs the same kernels. A kernel enters the cache only once its probe has passed,
within the module's `TOLERANCE` if it has one.
A kernel that takes one row at a time has its parameters as its record, and its tasks from `Plan.by_row`.
"""

from types import ModuleType

from minillm import program as ops
from minillm.backends.cpu.ops import (
    attention,
    delta_net,
    embed,
    experts,
    input_rows,
    kv_cache,
    matmul,
    norm,
    output_rows,
    pointwise,
    rope,
    route,
    short_conv,
)

OPERATIONS: dict[type[ops.Op], ModuleType] = {
    **dict.fromkeys((ops.Affine, ops.Add, ops.Gate, ops.Clamp, ops.Softcap, ops.Slice, ops.Activate), pointwise),
    **dict.fromkeys((ops.Route, ops.Combine), route),
    ops.Attention: attention,
    ops.DeltaNet: delta_net,
    ops.Embed: embed,
    ops.ExpertMatmul: experts,
    ops.Input: input_rows,
    ops.KVCache: kv_cache,
    ops.Matmul: matmul,
    ops.Norm: norm,
    ops.OutputRows: output_rows,
    ops.Rope: rope,
    ops.ShortConv: short_conv,
}
