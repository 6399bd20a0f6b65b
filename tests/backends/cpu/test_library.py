"""The kernel cache, through fresh processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.codegen.isa import choose_isa
from minillm.backends.cpu.codegen.library import Library, open_library
from minillm.backends.cpu.ops.matmul import probe_of_type
from minillm.backends.harness import Samples, beside_reference
from minillm.backends.top_k import likeliest
from minillm.errors import BackendError
from minillm.picker.profile import save_profile, user_profile
from minillm.program import Program
from minillm.selftest import checks
from tests.models import tiny_model
from tests.selftest.cpu_faults import plant_idle_width, plant_nan_dequantiser, plant_short_search, plant_unwritten_rows

SCRIPT = """
import hashlib, sys, minillm
logits = minillm.load(sys.argv[1], backend="cpu", threads=2).session().eval([1, 2, 3])
print(hashlib.sha256(logits.tobytes()).hexdigest(), "numba" in sys.modules)
"""


def start(model, cache):
    environment = os.environ | {"MINILLM_CACHE": str(cache)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT, model], env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    digest, compiled = process.communicate()[0].split()
    assert process.returncode == 0
    return digest, compiled == "True"


def test_first_runs_warm_runs_and_spoilt_caches_agree(tmp_path):
    model, cache = tiny_model(tmp_path, type_name="Q4_0"), tmp_path / "cache"
    first, second = map(finish, [start(model, cache), start(model, cache)])
    assert first[0] == second[0] and (first[1] or second[1])
    assert finish(start(model, cache)) == (first[0], False), "a warm start needs no Numba"

    files = sorted(path for path in cache.rglob("*") if path.is_file())
    originals = [path.read_bytes() for path in files]
    for index, (path, code) in enumerate(zip(files, originals, strict=True)):
        path.write_bytes([b"", code[:-9], code[:-1] + bytes([code[-1] ^ 1]), originals[index - 1]][index % 4])
    (tmp_path / "file").touch()
    damaged, unwritable = map(finish, [start(model, cache), start(model, tmp_path / "file" / "cache")])
    assert damaged == unwritable == (first[0], True)
    assert finish(start(model, cache)) == (first[0], False), "the damage was repaired"


def test_threads_that_open_a_cache_together_share_one_library(tmp_path, monkeypatch):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(open_library, [choose_isa()] * 8))) == 1


@pytest.fixture
def kept(monkeypatch):
    """Makes every kernel look new, and lists those that would enter the cache."""
    kernels = set()
    monkeypatch.setattr(Library, "is_proven", lambda _, kernel: kernel in kernels)
    monkeypatch.setattr(Library, "keep", lambda _, proven: kernels.update(proven))
    return kernels


def test_a_tile_that_leaves_rows_unwritten_is_never_picked_or_kept(monkeypatch, kept):
    plant_unwritten_rows(monkeypatch, "S")
    backend = CpuBackend(2)
    variants = backend.variants("F16")
    wrong = next(variant.kernel for variant in variants if "S" in variant.traits)
    prefers_wrong = {variant.key: [0, 0, 1 if variant.kernel == wrong else 9, 0, 0] for variant in variants}
    save_profile(user_profile(backend.hardware), prefers_wrong, {})
    with pytest.warns(UserWarning, match=f"{wrong.name} failed its check"):
        engine = backend.bind(Program(probe_of_type("F16", Samples())), 512)
    np.testing.assert_allclose(*beside_reference(engine, [1, 18]), atol=0.01)
    assert kept and wrong not in kept | engine.kernels.keys()


@pytest.mark.skipif(not choose_isa().chunked_tiles, reason="this CPU has no chunked tile")
def test_a_chunked_kernel_is_checked_at_a_width_that_long_steps_never_take(monkeypatch, kept):
    plant_idle_width(monkeypatch, 2)
    with pytest.warns(UserWarning, match="chunking_chunked_Q4_0 failed its check"):
        assert not any(variant.overlaps for variant in CpuBackend(2).candidates("Q4_0"))


def test_a_search_that_misses_logits_gives_way_to_numpy_and_fails_the_selftest(monkeypatch, kept):
    plant_short_search(monkeypatch)
    backend = CpuBackend(2)
    with pytest.warns(UserWarning, match="top_k_search failed its check"):
        assert backend.logit_finder() is likeliest
    assert not kept and not next(check for check in checks(backend) if check.name == "TOP_K").run().passed


def test_a_dequantiser_that_gives_nan_stops_the_model(monkeypatch, kept, tmp_path):
    from minillm import load

    plant_nan_dequantiser(monkeypatch, "Q5_1")
    with pytest.warns(UserWarning), pytest.raises(BackendError, match="embed_Q5_1 computes wrongly"):
        load(tiny_model(tmp_path, type_name="Q5_1"), backend="cpu")
    assert "embed_embed_Q5_1" not in {kernel.name for kernel in kept}
