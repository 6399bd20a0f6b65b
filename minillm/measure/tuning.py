"""Tuning a backend: time its kernels, fit the cost model, and score it on shapes that the fit never saw."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minillm.backends.base import KernelBackend
from minillm.errors import BackendError
from minillm.picker.cost import CostModel
from minillm.picker.fit import fit, regret, single_kernel_regret
from minillm.picker.measure import Measurement, measure, sample_shapes
from minillm.picker.profile import shipped_cost_model
from minillm.progress import track
from minillm.rounding import ceil_div

_TRAINING_SHAPES, _HELD_OUT_SHAPES = 100, 100  # in all, shared between the types
_LEAST_TRAINING_SHAPES = 36  # for each type
_SECONDS_A_SHAPE = 2e-3  # at the machine's peak


def tune_backend(backend: KernelBackend, types: Sequence[str], rounds: int) -> tuple[CostModel, dict[str, Any]]:
    """The fitted model, and a report on it."""
    candidates = {name: backend.candidates(name) for name in types}
    if lacking := [name for name in types if not candidates[name]]:
        raise BackendError(f"no {lacking[0]} kernel computes correctly here; run `minillm selftest`")
    most_work = backend.measure_limits().multiply_adds_per_second * _SECONDS_A_SHAPE
    rng = np.random.default_rng(0)
    training: list[Measurement] = []
    held_out: list[Measurement] = []
    counts = max(_LEAST_TRAINING_SHAPES, _TRAINING_SHAPES // len(types)), ceil_div(_HELD_OUT_SHAPES, len(types))
    jobs = [
        (shape, results)
        for name in types
        for count, results in zip(counts, (training, held_out), strict=True)
        for shape in sample_shapes(name, count, most_work, rng)
    ]
    for shape, results in track(jobs, "Timing kernels"):
        results.append(measure(backend.time_matmul, shape, candidates[shape.type], rounds))

    model = fit(training, backend.workers)
    return model, {
        "hardware": backend.description,
        "types": list(types),
        "training_shapes": len(training),
        "held_out_shapes": len(held_out),
        "held_out": regret(model, held_out, backend.workers)._asdict(),
        "shipped": regret(shipped_cost_model(backend.family), held_out, backend.workers)._asdict(),
        "best_single_kernel": single_kernel_regret(held_out)._asdict(),
    }
