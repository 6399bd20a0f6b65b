"""What is cached is keyed by all the code that made it."""

import shutil

import pytest

from minillm.backends import sources
from minillm.backends.cpu.codegen import library
from minillm.backends.cpu.codegen.isa import choose_isa
from tests.test_layers import EDGES, PACKAGE


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a file in a copy of the package, from which the keys are then made."""
    copy = shutil.copytree(PACKAGE, tmp_path / "minillm", ignore=shutil.ignore_patterns("__pycache__", "shaders"))
    monkeypatch.setattr(sources, "_PACKAGE", copy)
    return lambda name: (copy / name).write_bytes((copy / name).read_bytes() + b"CHANGED = 1\n")


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_a_key_covers_every_module_that_its_backend_can_reach(backend):
    reached, count = {source for source, _ in EDGES if source[:2] == ("backends", backend)}, 0
    while len(reached) > count:
        count = len(reached)
        reached |= {target for source, target in EDGES if source in reached}
    assert ("backends", "reference") in reached
    assert reached <= {path.relative_to(PACKAGE).with_suffix("").parts for path in sources.source_files(backend)}


@pytest.mark.parametrize(
    ("name", "matters"), [("backends/reference.py", True), ("program/operations.py", True), ("commands/run.py", False)]
)
def test_kernels_are_compiled_again_when_a_constant_may_have_changed(edit, tmp_path, name, matters):
    before = library.Library(choose_isa(), tmp_path).fingerprint
    edit(name)
    assert (library.Library(choose_isa(), tmp_path).fingerprint != before) == matters


def test_a_driver_is_checked_again_when_the_probes_change(vulkan, edit, tmp_path, monkeypatch):
    from minillm.backends.vulkan.trust import Verdicts

    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path / "cache"))

    def verdict(outcome):
        return Verdicts(vulkan.device).verdict("kernel", lambda: outcome)

    assert verdict(True) and verdict(False)
    edit("backends/vulkan/probes.py")
    assert not verdict(False)
