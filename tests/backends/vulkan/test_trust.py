"""A kernel that the driver gets wrong is never used."""

import numpy as np
import pytest

from minillm import program as ops
from minillm.backends import open_backend
from minillm.errors import BackendError
from minillm.picker.cost import CostModel
from minillm.quant.random import random_weights
from tests.backends.vulkan.compare import error_against_reference, named, source
from tests.backends.vulkan.faults import plant_nan_dequantiser, plant_unwritten_rows, plant_wrong_number


def product(type_name):
    rng = np.random.default_rng(0)
    return ops.Matmul(source(rng, 64), random_weights(type_name, 70, 64, rng))


def experts():
    rng = np.random.default_rng(0)
    stack = tuple(random_weights("Q4_0", 70, 64, rng) for _ in range(3))
    return ops.ExpertMatmul(source(rng, 128), ops.Route(source(rng, 3), 2), stack)


@pytest.fixture
def few_variants(package, monkeypatch):
    """One mat-vec and the small tiles, since each variant takes a second to compile."""
    every = package.backend.variants_for

    def few(info, type_name):
        variants = every(info, type_name)
        return {c: variants[c] for i, c in enumerate(variants) if i == 0 or c.name in ("S", "S_split4")}

    monkeypatch.setattr(package.backend, "variants_for", few)


@pytest.fixture
def tiles_look_cheapest(package, monkeypatch):
    costs = CostModel({"Q4_0/S": (0, 0, 1e-12, 0, 0)})
    monkeypatch.setattr(package.backend, "load_cost_model", lambda *_: costs)


def test_sound_variants_pass(few_variants):
    backend = open_backend("vulkan")
    assert backend.candidates("Q4_0") == backend.variants("Q4_0")


def test_a_tile_that_leaves_rows_unwritten_is_not_picked(few_variants, tiles_look_cheapest, monkeypatch, tmp_path):
    assert error_against_reference(open_backend("vulkan"), product("Q4_0"), [40]) > 1e-4  # a tile's f16 rounding
    plant_unwritten_rows(monkeypatch, tmp_path, "S")
    backend = open_backend("vulkan")
    assert np.isnan(error_against_reference(backend, product("Q4_0"), [40], force=named(backend, "Q4_0", "S")))
    assert error_against_reference(backend, product("Q4_0"), [40]) < 1e-5
    assert [candidate.traits for candidate in backend.candidates("Q4_0")] == [("vector",)]


def test_a_dequantiser_that_gives_nan_is_refused(few_variants, monkeypatch, tmp_path):
    plant_nan_dequantiser(monkeypatch, tmp_path, "Q4_0")
    backend = open_backend("vulkan")
    assert backend.candidates("Q4_0") == []
    with pytest.raises(BackendError, match="gets no Q4_0 matrix product right"):
        backend.bind(ops.Program(product("Q4_0")), 4)
    with pytest.raises(BackendError, match="computes Q4_0 dequantisation wrongly"):
        backend.bind(ops.Program(ops.Embed(product("Q4_0").weights)), 4)


@pytest.mark.parametrize(
    ("shader", "index", "wrong"),
    [
        ("sort", 2, lambda experts: experts - 1),
        ("halve", 0, lambda width: width - 1),
        ("matmul_routed", -5, lambda slot_stride: 0),
    ],
)
def test_experts_avoid_a_faulty_tile(few_variants, tiles_look_cheapest, monkeypatch, tmp_path, shader, index, wrong):
    assert 1e-4 < error_against_reference(open_backend("vulkan"), experts(), [40], trial=False) < 0.01
    plant_wrong_number(monkeypatch, tmp_path, shader, index, wrong)
    backend = open_backend("vulkan")
    assert not error_against_reference(backend, experts(), [40], force=named(backend, "Q4_0", "S")) < 0.01
    assert error_against_reference(backend, experts(), [40], trial=False) < 1e-5


def test_experts_avoid_a_faulty_mat_vec(few_variants, monkeypatch, tmp_path):
    assert error_against_reference(open_backend("vulkan"), experts(), [1], trial=False) < 1e-5
    plant_wrong_number(monkeypatch, tmp_path, "matvec_routed", -5, lambda slot_stride: 0)
    backend = open_backend("vulkan")
    assert error_against_reference(backend, experts(), [1], force=named(backend, "Q4_0", "vector")) > 0.1
    assert 1e-5 < error_against_reference(backend, experts(), [1], trial=False) < 0.01  # a tile's f16 rounding


@pytest.mark.parametrize(
    ("shader", "index", "wrong"),
    [
        ("route", 0, lambda experts: min(experts, 256)),
        ("route", 4, lambda normalised: 1),
        ("pointwise", -1, lambda high: np.inf),
    ],
)
def test_a_faulty_shader_refuses_only_the_models_that_need_it(
    vulkan, few_variants, monkeypatch, tmp_path, shader, index, wrong
):
    plant_wrong_number(monkeypatch, tmp_path, shader, index, wrong)
    backend, routed = open_backend("vulkan"), experts()
    backend.bind(ops.Program(product("Q4_0")), 4)
    with pytest.raises(BackendError, match=f"computes the {shader} shader wrongly"):
        backend.bind(ops.Program(ops.Combine(routed, routed.route)), 4)


def test_verdicts_are_cached_and_a_damaged_cache_costs_only_the_checks(package, few_variants, monkeypatch, tmp_path):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    checks = []
    monkeypatch.setattr(package.trust, "_agrees", lambda *arguments: checks.append(arguments) or True)

    def checks_on_start():
        checks.clear()
        assert len(open_backend("vulkan").candidates("Q4_0")) == 3
        return len(checks)

    assert [checks_on_start(), checks_on_start()] == [3, 0]
    (path,) = tmp_path.glob("vulkan/*.json")
    for damage in (b"", b"[1]", b"\xff{"):
        path.write_bytes(damage)
        assert checks_on_start() == 3
    monkeypatch.setenv("MINILLM_CACHE", str(path))  # a file, so nothing can be written below it
    assert [checks_on_start(), checks_on_start()] == [3, 3]
