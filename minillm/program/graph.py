"""A program is its outputs and all that they depend on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, cached_property
from math import inf

from minillm.program import operations as ops
from minillm.program.operations import Op, Pooling
from minillm.program.rotation import Rotation
from minillm.quant.weights import Weights


class Program:
    """Everything that the outputs depend on, in an order that can be run."""

    feeds_head = False  # then an engine that can speculate runs it `with_hidden`

    def __init__(self, outputs: Op | Mapping[str, Op], layers: Sequence[Op] = (), hidden: Op | None = None) -> None:
        """`layers` has the residual stream as it enters each. `hidden` is what a prediction head would read."""
        self.hidden = hidden
        named = {"output": outputs} if isinstance(outputs, Op) else outputs
        self.layers, self.output_only, read = layers, set[Op](), set[Op]()  # results that have only the output rows
        for op in _inputs_first(*named.values()):
            selected = [source in self.output_only for source in op.inputs]
            assert not any(selected) or (all(selected) and op.row_wise)
            read.update(op.inputs)
            if any(selected) or isinstance(op, ops.OutputRows):
                self.output_only.add(op)
        # Nothing may read an output, since a backend reuses the buffer of a result that has been read.
        self.outputs = {
            name: ops.OutputRows(op) if op not in self.output_only else ops.Affine(op) if op in read else op
            for name, op in named.items()
        }
        self.output = next(iter(self.outputs.values()))
        self.output_only.update(self.outputs.values())
        self.ops = list(_inputs_first(*self.outputs.values()))

    def with_hidden(self) -> "Program":
        """The same, with the hidden rows as one more output."""
        return Program({**self.outputs, "hidden": self.hidden}, self.layers) if self.hidden else self

    @cached_property
    def readers(self) -> dict[Op, list[Op]]:
        readers: dict[Op, list[Op]] = {op: [] for op in self.ops}
        for op in self.ops:
            for source in op.inputs:
                readers[source].append(op)
        return readers

    @cached_property
    def windows(self) -> dict[ops.KVCache, int]:
        """For each cache, how many positions its readers see; 0 for all."""
        caches = (op for op in self.ops if isinstance(op, ops.KVCache))
        seen = {op: [each.window for each in self.readers[op] if isinstance(each, ops.Attention)] for op in caches}
        return {op: max(windows) if all(windows) else 0 for op, windows in seen.items()}

    @cached_property
    def indices(self) -> dict[str, int]:
        """The inputs that are a whole number for each token, and what each must stay below."""
        tables = sorted((op for op in self.ops if isinstance(op, ops.Embed)), key=lambda op: -op.table.rows)
        return dict.fromkeys(self.overlaid.values(), 2**31) | {op.by: op.table.rows for op in tables}

    @cached_property
    def rows(self) -> dict[str, int]:
        """The inputs that are a row of floats for each token, and their widths."""
        return {op.name: op.width for op in self.ops if isinstance(op, ops.Input | ops.Overlay)}

    @cached_property
    def overlaid(self) -> dict[str, str]:
        """The rows that are read only for chosen tokens, and the inputs that choose."""
        return {op.name: op.by for op in self.ops if isinstance(op, ops.Overlay)}

    @cached_property
    def rotations(self) -> list[Rotation]:
        return list(dict.fromkeys(op.rotation for op in self.ops if isinstance(op, ops.Rope)))

    @property
    def vocabulary(self) -> int:
        return self.indices.get("token", 2**31)

    @property
    def short_length(self) -> float:
        """A sequence that grows past this has another RoPE, so all that was computed of it is void."""
        return min((each.short_length for each in self.rotations if each.long), default=inf)

    @cached_property
    def pooled(self) -> bool:
        """Then nothing need be kept from one step to the next."""
        return any(isinstance(op, ops.OutputRows) and op.pooling for op in self.ops)

    @cached_property
    def run(self) -> int:
        """How many tokens are pooled into each row of every output; 0 for a whole span."""
        (run,) = {op.run for op in self.ops if isinstance(op, ops.OutputRows)}
        return run

    @property
    def memory_floats(self) -> int:
        """The size of a sequence's recurrent state."""
        return sum(op.memory_floats for op in self.ops)

    @property
    def matrices(self) -> list[Weights]:
        stacks = (op.experts for op in self.ops if isinstance(op, ops.ExpertMatmul))
        return [op.weights for op in self.ops if isinstance(op, ops.Matmul)] + [
            each for stack in stacks for each in stack
        ]

    @property
    def active(self) -> list[tuple[Op, Weights]]:
        """The products that one token takes. The first experts stand for those that it chooses."""
        dense = [(op, (op.weights,)) for op in self.ops if isinstance(op, ops.Matmul)]
        routed = [(op, op.experts[: op.route.used]) for op in self.ops if isinstance(op, ops.ExpertMatmul)]
        return [(op, weights) for op, stack in (*dense, *routed) for weights in stack]

    def split(self, layer: int) -> tuple["Program", "Program"]:
        """What comes before a layer, and the rest. The first's outputs are the second's inputs, by name."""
        later: dict[Op, None] = {}
        for op in self.ops:
            if op in self.output_only or any(each in later or each is self.layers[layer] for each in op.inputs):
                later[op] = None
        # A cache that later layers share is kept on both sides.
        caches = {
            each: None for op in later for each in op.inputs if isinstance(each, ops.KVCache) and each not in later
        }
        later = caches | later
        crossing = dict.fromkeys(each for op in later for each in op.inputs if each not in later)
        named = {f"crossing {index}": op for index, op in enumerate(crossing)}
        twins: dict[Op, Op] = {op: ops.Input(name, op.width) for name, op in named.items()}
        for op in later:
            twins[op] = _rewired(copy(op), twins.__getitem__)
        return Program(named), Program({name: twins[op] for name, op in self.outputs.items()})


def output_rows(x: Op, pooling: Pooling | None = None) -> Op:
    """OutputRows of x, with the rows picked out where they last meet, which spares the others most of a layer.

    This changes the operations that lead to x, so it is for a graph that is still being built.
    """
    order, every_row = list(_inputs_first(x)), set[Op]()
    for op in reversed(order):
        if op in every_row or not op.row_wise or isinstance(op, ops.Slice):  # a slice has less to copy than its source
            every_row.update([op, *op.inputs])
    if pooling == "mean" or x in every_row:
        return ops.OutputRows(x, pooling)
    picked = cache(lambda source: ops.OutputRows(source, pooling) if source in every_row else source)
    for op in (op for op in order if op not in every_row):
        _rewired(op, picked)
    return x


def _rewired(op: Op, source_for: Callable[[Op], Op]) -> Op:
    vars(op).update({name: source_for(each) for name, each in vars(op).items() if isinstance(each, Op)})
    return op


def _inputs_first(*outputs: Op) -> Iterator[Op]:
    """Depth first, with its own stack, since a deep model would exhaust Python's."""
    seen, path, sources = set[Op](), list[Op](), [iter(outputs)]
    while sources:
        if source := next((source for source in sources[-1] if source not in seen), None):
            seen.add(source)
            path.append(source)
            sources.append(iter(source.inputs))
        else:
            sources.pop()
            if path:
                yield path.pop()
