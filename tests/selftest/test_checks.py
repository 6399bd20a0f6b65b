"""The checks can fail: each is run on a backend that is right, and on one with a small mistake."""

import json
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

from minillm import program as ops
from minillm.backends.reference import ReferenceEngine
from minillm.errors import BackendError
from minillm.picker.cost import Candidate
from minillm.quant.formats import BLOCK_TYPES
from minillm.selftest import checks, skipped
from minillm.selftest.check import Check, compare
from minillm.selftest.dequant import extreme_weights


class Imitation:
    """The reference backend in a kernel backend's shape. `fault(op, *inputs)` may change what is computed."""

    name = "imitation"
    attention_rounding = 0

    def __init__(self, fault=None):
        self.fault = fault

    def variants(self, type_name):
        return [Candidate(type_name, tile, 8, 4, traits=(tile,)) for tile in "SML"]

    def activation_block(self, type_name):
        return 0

    def bind_trial(self, program, context, force=None):
        engine = ReferenceEngine(program, context)
        apply = engine.apply

        def faulty(op, span, *inputs):
            changed, *inputs = (self.fault and self.fault(op, *inputs)) or (op, *inputs)
            return apply(changed, span, *inputs)

        engine.apply, engine.profile, engine.partials = faulty, lambda _: {}, lambda: np.zeros((0, 1, 1))
        return engine


def setting(kind, **changes):
    def fault(op, *inputs):
        if isinstance(op, kind):
            op = copy(op)
            vars(op).update({name: change(getattr(op, name)) for name, change in changes.items()})
        return op, *inputs

    return fault


def first_input(kind, change):
    return lambda op, *inputs: isinstance(op, kind) and (op, change(inputs[0]), *inputs[1:])


def halves(x):
    return x.astype(np.float16).astype(float)


def without_last_column(x):
    return np.hstack([x[:, :-1], 0 * x[:, -1:]])


def single_precision(rotation):
    return replace(rotation, frequencies=tuple(np.float32(rotation.frequencies).tolist()))


FAULTS = {
    "F16_F32_M m=128 n=110 k=622": first_input(ops.Matmul, without_last_column),
    "F16_F32_S m=8": first_input(ops.Matmul, halves),
    "MATMUL q4_K": first_input(ops.Matmul, without_last_column),
    "EXP": first_input(ops.Gate, lambda x: x + 1e-5),
    "SOFTMAX": setting(ops.Attention, scale=lambda scale: scale * 1.0001),
    "SOFTCAP": setting(ops.Softcap, cap=lambda cap: cap * 1.0001),
    "ADD": first_input(ops.Add, halves),
    "GATE activation=gelu": first_input(ops.Gate, lambda x: x * 1.0001),
    "NORM size=4096": setting(ops.Norm, epsilon=lambda epsilon: epsilon * 1.01),
    "ROPE": setting(ops.Rope, rotation=single_precision),
    "ATTENTION tokens=300": setting(ops.Attention, window=lambda window: window + 1),
    "ATTENTION tokens=140 heads=4": setting(ops.Attention, softcap=lambda cap: cap * 1.02),
    "SHORT_CONV": first_input(ops.ShortConv, halves),
    "DELTA_NET": first_input(ops.DeltaNet, without_last_column),
    "STATE_SPACE": first_input(ops.StateSpace, without_last_column),
    "MERGE pooling=mean": first_input(ops.OutputRows, halves),
    "MERGE pooling=joined": first_input(ops.OutputRows, lambda x: x[::-1]),
    "OVERLAY": setting(ops.Overlay, by=lambda _: "position"),
    "ROUNDED_MATMUL": first_input(ops.RoundedMatmul, without_last_column),
    "MODEL f16": setting(ops.Attention, scale=lambda scale: scale * 1.02),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_small_mistake_fails(name):
    def passes(fault):
        return next(check for check in checks(Imitation(fault)) if check.name.startswith(name)).run().passed

    assert passes(None)
    assert not passes(FAULTS[name])


def test_the_lines_follow_the_log(shared):
    lines = (shared / "llama-vulkan-tests.txt").read_text("utf-8").replace("ALIGNED_", "").splitlines()
    logged = [line[5:].split(" matmul")[0].split(" time")[0] for line in lines if line.startswith(("TEST D", "TEST F"))]
    assert len(logged) == 136
    assert [check.name for check in checks(Imitation(), full=True)][:136] == logged


@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("q4_0", 0.029362),
        ("q2_K", 0.0656603),
        ("q3_K", 0.0533272),
        ("q4_K", 0.0142812),
        ("q5_K", 0.00707707),
        ("q6_K", 0.00638328),
    ],
)
def test_the_dequant_loss_is_near_llama_cpps(name, logged):
    result = next(check for check in checks(Imitation()) if check.name == f"DEQUANT {name}").run()
    assert result.passed and result.avg_err == pytest.approx(logged, rel=0.2)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_extreme_blocks_are_extreme_but_finite(type_name):
    sizes = np.abs(extreme_weights(type_name, np.random.default_rng(0)).to_floats())
    # NVFP4's d is a float of seven bits.
    most, least = (12 * 224, 2**-9) if type_name == "NVFP4" else (65504, 2**-24)
    assert most <= sizes.max() < np.inf and sizes[sizes > 0].min() <= least


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.5])
def test_one_wrong_element_fails_and_is_shown(wrong):
    expected = np.ones((2, 40, 50))
    actual = expected.copy()
    actual[1, 2, 30] = wrong
    result = compare(actual, expected, 0.1)
    assert result.lines("X")[0].endswith("FAIL") and result.lines("X")[1].startswith("m = 30 n = 2 b = 1")
    failure = json.loads(json.dumps(result.as_json("X"), allow_nan=False))["failure"]
    assert (failure["rows"], failure["columns"]) == (list(range(25, 35)), list(range(10)))
    assert str(failure["windows"]["Actual result"][5][2]) == str(wrong)


def test_a_tile_that_the_device_lacks_is_skipped_and_not_passed():
    backend = Imitation()
    backend.variants = lambda type_name: Imitation().variants(type_name)[:2]
    assert skipped(backend) == ["imitation: the device offers no L tile"]
    assert not any(check.name.startswith("F16_F32_L") for check in checks(backend))


def test_a_backends_error_fails_the_check():
    def lose_device(_):
        raise BackendError("the device was lost")

    assert Check("X", lose_device).run().lines("X") == ["TEST X FAIL", "the device was lost"]
