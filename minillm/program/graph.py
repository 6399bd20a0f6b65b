"""A program is an operation and all that it depends on."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property, reduce
from itertools import accumulate
from math import inf

from minillm.program.operations import (
    Attention,
    DeltaNet,
    Embed,
    ExpertMatmul,
    Input,
    Join,
    KVCache,
    Matmul,
    Op,
    OutputRows,
    Rope,
    ShortConv,
    Slice,
)
from minillm.quant.weights import Weights


class Program:
    """Everything that `output` depends on, in an order that can be run."""

    def __init__(self, output: Op, layers: Sequence[Op] = ()) -> None:
        self.layers = layers  # the residual stream as it enters each
        self.output = output if any(isinstance(op, OutputRows) for op in _inputs_first(output)) else OutputRows(output)
        self.ops = list(_inputs_first(self.output))
        self.output_only: set[Op] = set()  # results that have only the output rows
        for op in self.ops:
            selected = [source in self.output_only for source in op.inputs]
            if any(selected):
                assert all(selected) and not isinstance(
                    op, Rope | KVCache | Attention | ShortConv | DeltaNet | OutputRows
                )
            if any(selected) or isinstance(op, OutputRows):
                self.output_only.add(op)

    @cached_property
    def readers(self) -> dict[Op, list[Op]]:
        readers: dict[Op, list[Op]] = {op: [] for op in self.ops}
        for op in self.ops:
            for source in op.inputs:
                readers[source].append(op)
        return readers

    @cached_property
    def windows(self) -> dict[KVCache, int]:
        """For each cache, how many positions its readers see; 0 for all."""
        caches = (op for op in self.ops if isinstance(op, KVCache))
        seen = {op: [each.window for each in self.readers[op] if isinstance(each, Attention)] for op in caches}
        return {op: max(windows) if all(windows) else 0 for op, windows in seen.items()}

    @property
    def vocabulary(self) -> int:
        """Token ids must be below this."""
        return min((op.table.rows for op in self.ops if isinstance(op, Embed) and op.by == "token"), default=2**31)

    @property
    def positions(self) -> float:
        """Positions must be below this."""
        return min((op.table.rows for op in self.ops if isinstance(op, Embed) and op.by == "position"), default=inf)

    @cached_property
    def pooled(self) -> bool:
        """Then nothing need be kept from one step to the next."""
        return any(isinstance(op, OutputRows) and op.pooling for op in self.ops)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(op, ShortConv | DeltaNet) for op in self.ops)

    @property
    def matrices(self) -> list[Weights]:
        stacks = (op.experts for op in self.ops if isinstance(op, ExpertMatmul))
        return [op.weights for op in self.ops if isinstance(op, Matmul)] + [each for stack in stacks for each in stack]

    @property
    def active(self) -> list[tuple[Op, Weights]]:
        """The products that one token takes. The first experts stand for those that it chooses."""
        dense = [(op, (op.weights,)) for op in self.ops if isinstance(op, Matmul)]
        routed = [(op, op.experts[: op.route.used]) for op in self.ops if isinstance(op, ExpertMatmul)]
        return [(op, weights) for op, stack in (*dense, *routed) for weights in stack]

    def split(self, layer: int) -> tuple["Program", "Program"]:
        """What comes before a layer, and the rest. The second's Input is every row of the first's output."""
        later: dict[Op, None] = {}
        for op in self.ops:
            if op in self.output_only or any(each in later or each is self.layers[layer] for each in op.inputs):
                later[op] = None
        # A cache that later layers borrow is kept on both sides.
        caches = {each: None for op in later for each in op.inputs if isinstance(each, KVCache) and each not in later}
        later = caches | later
        crossing = list(dict.fromkeys(each for op in later for each in op.inputs if each not in later))
        joined = reduce(Join, crossing)
        given, starts = Input(joined.width), accumulate((op.width for op in crossing), initial=0)
        twins: dict[Op, Op] = {op: Slice(given, at, at + op.width) for op, at in zip(crossing, starts, strict=False)}
        for op in later:
            twins[op] = twin = copy(op)
            vars(twin).update({name: twins[each] for name, each in vars(op).items() if isinstance(each, Op)})
        return Program(joined), Program(twins[self.output])


def _inputs_first(output: Op) -> Iterator[Op]:
    """Depth first, with its own stack, since a deep model would exhaust Python's."""
    seen, stack = {output}, [(output, iter(output.inputs))]
    while stack:
        _, sources = stack[-1]
        source = next((source for source in sources if source not in seen), None)
        if source is None:
            yield stack.pop()[0]
        else:
            seen.add(source)
            stack.append((source, iter(source.inputs)))
