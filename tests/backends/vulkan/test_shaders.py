"""The committed SPIR-V is what the sources compile to. This needs neither a compiler nor a driver."""

import shutil

import pytest

from tools.compile_shaders import SHADERS, manifest, targets


def test_spirv_is_up_to_date():
    assert {path.name for path in SHADERS.glob("spirv/*.spv")} == targets(SHADERS).keys()
    assert (SHADERS / "spirv" / "manifest.txt").read_text() == manifest(SHADERS), "run tools/compile_shaders.py"


@pytest.mark.parametrize("name", ["matvec.comp", "weights.glsl", "spirv/embed.spv"])
def test_any_change_makes_it_stale(tmp_path, name):
    copy = shutil.copytree(SHADERS, tmp_path / "shaders")
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    assert manifest(copy) != manifest(SHADERS)
