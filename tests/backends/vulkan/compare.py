import numpy as np

from minillm import program as ops
from minillm.backends.reference import ReferenceBackend
from minillm.backends.spans import Span
from minillm.quant.weights import Weights


def source(rng, width, rows=64, scale=1.0):
    """An operation that gives each token a row of normal values."""
    return ops.Embed(Weights.from_floats(scale * rng.standard_normal((rows, width))))


def named(vulkan, type_name, name):
    return next(candidate for candidate in vulkan.variants(type_name) if candidate.name.startswith(name))


def run(engine, steps):
    """Every token's output. Token ids cycle through the vocabulary."""
    state, start, rows = engine.new_state(), 0, []
    for count in steps:
        tokens = [7 * i % engine.program.vocabulary for i in range(start, start + count)]
        rows.append(engine.step([Span(state, start, tokens, count)]))
        start += count
    return np.concatenate(rows)


def error(actual, expected):
    """The worst element's, in units of the root mean square. NaN stays NaN, which fails any comparison."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.sqrt(np.mean(expected.astype(np.float64) ** 2))


def error_against_reference(backend, output, steps, force=None, trial=True):
    program = output if isinstance(output, ops.Program) else ops.Program(output)
    expected = run(ReferenceBackend().bind(program, sum(steps)), steps)
    engine = backend.bind_trial(program, sum(steps), force) if trial else backend.bind(program, sum(steps))
    return error(run(engine, steps), expected)
