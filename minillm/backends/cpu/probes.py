"""The quick check that a kernel passes before it enters the cache: a tiny program, beside the reference backend."""

from typing import Any

import numpy as np

from minillm import program as ops
from minillm.backends.base import Engine
from minillm.backends.cpu.kernels import Kernel
from minillm.backends.cpu.records import PAGE
from minillm.backends.harness import beside_reference, given
from minillm.program import Op, Program, Rotation
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.random import random_weights

TOKENS = 19  # with 150 rows and a k of 2304, several tiles and blocks in every direction, and a part of one more
_TOLERANCE = 1e-4  # of the largest result. f32 rounding over these sizes stays a hundred times below it.


def probe(kernel: Kernel) -> Program:
    """A program that runs the kernel."""
    rng = np.random.default_rng(0)
    setting: Any = kernel.settings[0] if kernel.settings else None

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def source(width: int = 140) -> Op:
        return given(floats(TOKENS, width))

    match kernel.function.__name__:
        case "tile" | "pack" | "quantise":
            # Activations that int8 holds exactly, so that no rounding hides a fault.
            codes = rng.integers(-127, 128, (TOKENS, 9, 256))
            codes[..., ::32] = 127
            x = (codes * rng.uniform(0.5, 2, (TOKENS, 9, 1))).reshape(TOKENS, -1)
            k = 2303 if setting in FLOAT_TYPES else 2304  # floats that fill no cache line take a loop of their own
            op: Op = ops.Matmul(given(x[:, :k]), random_weights(setting, 150, k, rng))
        case "dequantise":
            op = ops.Embed(random_weights(setting, TOKENS, 512, rng))
        case "scale":
            op = ops.Affine(source(), 0.3)
        case "add":
            op = ops.Affine(source(), 0.3, floats(140))
        case "gate":
            op = ops.Gate(ops.Affine(source(), 4), source(), setting)
        case "softcap":
            op = ops.Softcap(source(), 0.7)
        case "norm":
            op = ops.Norm(source(), floats(70), 0.1)
        case "rope":
            op = ops.Rope(source(), 70, Rotation(tuple(rng.random(19)), setting))
        case "remember" | "softmax" | "merge":
            cache = ops.Remember(source(), source(), 70)
            op = ops.Attention(source(420), cache, 0.1, window=PAGE - 3, softcap=2 if setting else 0)
        case "short_conv":
            op = ops.ShortConv(source(), floats(4, 140), setting)
        case "delta_net":
            queries, keys = (ops.Affine(source(24), 0.2) for _ in range(2))
            op = ops.DeltaNet(queries, keys, source(280), source(4), source(4), -abs(floats(4)), key_heads=2)
        case name:
            raise NotImplementedError(f"{name} has no probe")
    return Program(op)


def agrees_with_reference(engine: Engine) -> bool:
    # Attention must cross a page.
    length = PAGE + TOKENS if any(isinstance(op, ops.Attention) for op in engine.program.ops) else TOKENS
    actual, expected = beside_reference(engine, [length])
    return bool(np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max())
