"""A tiny model from end to end, with the kernels that the picker chooses and whatever the backend fuses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from minillm.arch.parameters import Outlines, Parameters, TensorShape
from minillm.arch.spec import AttentionSpec, ExpertsSpec, LayerSpec, ModelSpec, RopeSpec
from minillm.arch.transformer import transformer
from minillm.backends.base import KernelBackend
from minillm.backends.harness import evaluate, run_program
from minillm.backends.reference import Array, ReferenceEngine
from minillm.backends.spans import Span
from minillm.program import ExpertMatmul, Matmul, Op, Program
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from minillm.selftest.check import Check, Result, compare
from minillm.selftest.dequant import label

_STEPS = (41, 1, 1, 4, 1)
_TOKENS = sum(_STEPS)
_ATTENTION = AttentionSpec(heads=4, kv_heads=2, head_size=64, scale=1 / 8, rope=RopeSpec(64, 1e4, neox=False))
_SPEC = ModelSpec("llama", _TOKENS, vocabulary=301, width=256, layers=(), epsilon=1e-5, forward=transformer)
_MARGIN = 3  # between two draws of the worst of many errors of the same size


def checks(backend: KernelBackend) -> Iterator[Check]:
    for type_name in ("F16", "Q4_0", "Q4_K"):
        yield Check(f"MODEL {label(type_name)}", partial(_logits, backend, type_name, None))
    # Every expert is used, since rounding may rightly tip a near tie, and no tolerance covers that.
    yield Check("MODEL q4_0 experts=3", partial(_logits, backend, "Q4_0", ExpertsSpec(3, 3, 256)))
    if backend.name == "cpu":
        yield Check("SAME_BITS q4_0", partial(_same_bits, backend, None))
        yield Check("SAME_BITS q4_0 experts=8", partial(_same_bits, backend, ExpertsSpec(8, 2, 256)))


def _program(type_name: str, experts: ExpertsSpec | None, rng: np.random.Generator) -> Program:
    class Random(Outlines):
        def take(self, name: str, shape: TensorShape) -> Weights:
            if shape[1:]:
                return random_weights(type_name, prod(shape[1:]), shape[0], rng)
            return Weights.from_floats(rng.uniform(0.5, 1.5, shape))

    spec = replace(_SPEC, layers=(LayerSpec(_ATTENTION, 512, experts),) * 2)
    return Parameters(Random({"output.weight"}), spec).program()


class Disturbed(ReferenceEngine):
    """The reference, with noise in each matmul's input as large as the rounding that a kernel may do there."""

    def __init__(self, program: Program, block: int, rng: np.random.Generator) -> None:
        super().__init__(program, _TOKENS)
        self._block, self._rng = block, rng

    def apply(self, op: Op, span: Span, *inputs: Array) -> Array:
        if isinstance(op, Matmul | ExpertMatmul):
            x = inputs[0].reshape(-1, np.gcd(self._block or 1, op.x.width))
            half_step = np.abs(x).max(axis=1, keepdims=True) * (1 / 254 if self._block else 2.0**-10)
            inputs = ((x + half_step * self._rng.uniform(-1, 1, x.shape)).reshape(inputs[0].shape), *inputs[1:])
        return super().apply(op, span, *inputs)


def _logits(backend: KernelBackend, type_name: str, experts: ExpertsSpec | None, rng: np.random.Generator) -> Result:
    """A worst-case bound through two layers would pass anything, so the tolerance is measured on the reference."""
    program = _program(type_name, experts, rng)
    expected = evaluate(ReferenceEngine(program, _TOKENS), _TOKENS)
    disturbed = evaluate(Disturbed(program, backend.activation_block(type_name), rng), _TOKENS)
    return compare(run_program(backend, program, _STEPS), expected, _MARGIN * np.abs(disturbed - expected).max())


def _same_bits(backend: KernelBackend, experts: ExpertsSpec | None, rng: np.random.Generator) -> Result:
    """Token by token against one batch. NaN in both would prove nothing."""
    program = _program("Q4_0", experts, rng)
    together = np.nan_to_num(run_program(backend, program, [_TOKENS]))
    return compare(run_program(backend, program, [1] * _TOKENS), together, 0)
