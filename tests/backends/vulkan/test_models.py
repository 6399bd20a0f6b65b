"""Whole models, and what a session does to their states."""

import numpy as np
import pytest

from minillm.arch import build_program, read_spec
from minillm.backends.reference import ReferenceBackend
from minillm.backends.spans import Span
from minillm.files.gguf import read_gguf
from tests.backends.vulkan.compare import error, error_against_reference, named, run
from tests.models import tiny_model

# The worst logit, in units of their root mean square: a few layers' worth of the f16 rounding in test_products.py.
ERROR = 0.02


def tiny_program(folder, architecture, type_name="F32", **options):
    file = read_gguf(tiny_model(folder, architecture, type_name, **options))
    return build_program(read_spec(file), file)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "phi3", "lfm2"])
def test_quantised_models_on_tiles(vulkan, tmp_path, architecture):
    """tests/arch runs every family, in F32, which never takes a tile."""
    program = tiny_program(tmp_path, architecture, "Q4_0")
    assert error_against_reference(vulkan, program, [30, 1, 1], force=named(vulkan, "Q4_0", "S")) <= ERROR


@pytest.mark.parametrize("architecture", ["gemma4", "qwen35"])
def test_spans_rewinds_snapshots_and_copies(vulkan, tmp_path, architecture):
    program = tiny_program(tmp_path, architecture)

    def story(engine):
        a, b, c = (engine.new_state() for _ in range(3))
        yield engine.step([Span(a, 0, range(12), 0)])
        snapshot = a.snapshot()
        yield engine.step([Span(b, 0, range(50, 59), 2), Span(a, 12, [7, 8, 9], 1), Span(c, 0, [3], 0)])
        yield engine.step([Span(a, 15, [1], 1), Span(b, 9, [2], 1)])
        c.copy_cache(a, 12)
        c.restore(snapshot)
        a.restore(snapshot)
        yield engine.step([Span(c, 12, [4, 5, 6], 1)])
        yield engine.step([Span(a, 12, [9], 1)])
        yield engine.step([Span(b, 0, [11], 1)])

    actual, expected = (np.concatenate(list(story(b.bind(program, 32)))) for b in (vulkan, ReferenceBackend()))
    assert error(actual, expected) <= ERROR


def test_a_token_replays_one_recording(package, vulkan, tmp_path, monkeypatch):
    engine = vulkan.bind(tiny_program(tmp_path, "llama"), 32)
    first = run(engine, [1, 1, 1])
    monkeypatch.setattr(package.pacing, "Recording", None)
    np.testing.assert_array_equal(run(engine, [1] * 9)[:3], first)


def test_a_long_step_is_submitted_in_pieces(package, vulkan, tmp_path, monkeypatch):
    program = tiny_program(tmp_path, "llama")
    whole = run(vulkan.bind(program, 8), [8])
    monkeypatch.setattr(package.pacing, "SECONDS", 1e-9)
    engine = vulkan.bind(program, 8)
    np.testing.assert_array_equal(run(engine, [8]), whole)
    assert all(len(step.submissions.recordings) > 4 for step in engine.steps.values())


def test_a_llama_layer_takes_six_barriers(package, tmp_path):
    two, three = (len(package.fusion.fuse(tiny_program(tmp_path, "llama", layers=layers))) for layers in (2, 3))
    assert three - two == 6


def test_a_lesser_device(package, tmp_path, monkeypatch):
    """Tensors exceed a buffer and grids the workgroup limit, so both are split."""
    limits = {"buffer_bytes": 48 << 10, "most_groups": 3, "most_threads": 128, "shared_bytes": 16 << 10}
    vulkan = package.VulkanBackend(**limits)
    grids = []
    real = package.dispatch.vk.lib

    class Watched:
        def __getattr__(self, name):
            return getattr(real, name)

        def vkCmdDispatch(self, commands, *grid):
            grids.append(grid)
            real.vkCmdDispatch(commands, *grid)

    monkeypatch.setattr(package.dispatch.vk, "lib", Watched())
    program = tiny_program(tmp_path, "llama", hidden=200)
    assert max(weights.data.nbytes for weights in program.matrices) > limits["buffer_bytes"]
    assert error_against_reference(vulkan, program, [20, 1], trial=False) <= ERROR
    assert np.max(grids) == limits["most_groups"]
    for kernel in vulkan.device.pipelines:
        assert kernel.constants[0] <= limits["most_threads"]
    assert not any("L" in candidate.traits for candidate in vulkan.variants("F32"))


def test_profile_accounts_for_each_kind_of_work(vulkan, tmp_path):
    engine = vulkan.bind(tiny_program(tmp_path, "llama"), 8)
    seconds = engine.profile([Span(engine.new_state(), 0, [1], 1)])
    assert {"matmul", "attention", "embed"} <= seconds.keys()
    assert seconds["matmul"] > 0
