"""One module an operation: its kernel and the record that the kernel reads, its tasks, and its probe.

A module has `lower(plan, op, *inputs)`, which adds the work and returns the result's buffer, and `probe(op, samples)`,
which gives a tiny operation that runs the same kernels. A kernel enters the cache only once its probe has passed,
within the module's `TOLERANCE` if it has one.
A kernel that takes one row at a time has its parameters as its record, and its tasks from `Plan.by_row`.
"""

from importlib import import_module

from minillm import program as ops

_MODULES: dict[str, list[type[ops.Op]]] = {
    "attention": [ops.Attention],
    "delta_net": [ops.DeltaNet],
    "embed": [ops.Embed],
    "experts": [ops.ExpertMatmul],
    "kv_cache": [ops.KVCache, ops.SharedCache],
    "latent_attention": [ops.LatentAttention],
    "matmul": [ops.Matmul],
    "norm": [ops.Norm],
    "output_rows": [ops.OutputRows],
    "overlay": [ops.Overlay],
    "pointwise": [ops.Affine, ops.Add, ops.Gate, ops.Clamp, ops.Softcap, ops.Slice, ops.Activate, ops.Input],
    "rope": [ops.Rope],
    "rounded_matmul": [ops.RoundedMatmul],
    "route": [ops.Route, ops.Combine],
    "short_conv": [ops.ShortConv],
    "state_space": [ops.StateSpace],
}
OPERATIONS = {kind: import_module(f"{__name__}.{name}") for name, kinds in _MODULES.items() for kind in kinds}
