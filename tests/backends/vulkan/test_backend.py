"""Choosing a device, what goes wrong with one, and measuring it."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from minillm import backends
from minillm import program as ops
from minillm.errors import BackendError, InputError
from minillm.picker.cost import Shape
from minillm.quant.random import random_weights
from tests.backends.vulkan.compare import named, run
from tests.backends.vulkan.conftest import unavailable
from tests.conftest import ROOT

PROGRAM = ops.Program(ops.Embed(random_weights("F32", 4, 8, np.random.default_rng(0))))


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture
def pretend(package, vulkan, monkeypatch):
    """Makes the real device appear several times, changed."""

    def set_devices(*changes):
        devices = [replace(vulkan.info, index=index, **change) for index, change in enumerate(changes)]
        for module in (package, package.backend):
            monkeypatch.setattr(module, "find_devices", lambda: devices)

    monkeypatch.setattr(backends, "_GPU_NODES", [str(ROOT)])
    return set_devices


def test_auto_takes_the_best_real_gpu(pretend):
    kinds = ["software", "integrated GPU", "discrete GPU"]
    pretend({"kind": "discrete GPU", "lacks": "Vulkan 1.2"}, *({"kind": kind} for kind in kinds))
    assert backends.bind(PROGRAM, 4, "auto", gpu_layers=1)[0].gpu.info.index == 3
    assert backends.open_backend("auto").info.index == 3
    assert backends.bind(PROGRAM, 4, "auto", device=1)[0].info.software
    with pytest.raises(BackendError, match=r"lacks Vulkan 1\.2"):
        backends.open_backend("vulkan", device=0)
    with pytest.raises(InputError, match="no Vulkan device 4"):
        backends.open_backend("vulkan", device=4)
    with pytest.raises(InputError, match="--device"):
        backends.open_backend("cpu", device=0)


@pytest.mark.filterwarnings("error")
def test_auto_never_takes_a_software_driver(pretend):
    pretend({"kind": "software"})
    assert backends.bind(PROGRAM, 4, "auto", threads=1)[0].name == "cpu"
    assert backends.bind(PROGRAM, 4, "vulkan")[0].name == "vulkan"


def test_auto_falls_back_when_the_model_does_not_fit(pretend):
    pretend({"kind": "discrete GPU", "memory_bytes": 100})
    with pytest.raises(BackendError, match="MiB of GPU memory"):
        backends.bind(PROGRAM, 4, "vulkan")
    with pytest.warns(UserWarning, match="using the CPU, because the model needs .* MiB free$"):
        assert backends.bind(PROGRAM, 4, "auto", threads=1)[0].name == "cpu"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows its GPUs as files")
def test_a_machine_without_a_gpu_does_not_load_vulkan():
    code = "import sys, minillm.backends as b; b._GPU_NODES = (); print(b.real_gpus(), 'vulkan' in sys.modules)"
    assert python(code).stdout == "[] False\n"


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("import sys; sys.modules['vulkan'] = None", "pip install vulkan"),
        (
            "import sys, types; sys.modules['vulkan._vulkancache'] = "
            "types.SimpleNamespace(ffi=types.SimpleNamespace(dlopen=lambda name: open('')))",
            "the Vulkan loader was not found",
        ),
        ("pass", "no Vulkan device was found"),
    ],
)
def test_missing_parts_are_named(vulkan, tmp_path, sabotage, message):
    code = (
        f"{sabotage}\nfrom minillm import backends as b\nb._GPU_NODES = ['.']\n"
        "print(b.real_gpus())\nb.open_backend('vulkan')"
    )
    nothing = str(tmp_path / "no_driver.json")
    result = python(code, VK_DRIVER_FILES=nothing, VK_ICD_FILENAMES=nothing)
    assert result.stdout == "[]\n"
    assert result.stderr.splitlines()[-1].startswith("minillm.errors.BackendError") and message in result.stderr


NO_SEARCH = """
import importlib.util, os, sys, types
folder = importlib.util.find_spec("vulkan").submodule_search_locations[0]
declarations = {}
exec(open(os.path.join(folder, "_vulkancache.py")).read(), declarations)
ffi = declarations["ffi"]

class OnlyByPath:
    def __getattr__(self, name):
        return getattr(ffi, name)

    def dlopen(self, name):
        return ffi.dlopen(name if os.path.isabs(name) else "/absent")

sys.modules["vulkan._vulkancache"] = types.SimpleNamespace(ffi=OnlyByPath())
from minillm.backends import open_backend
print(open_backend("vulkan").identity)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the real loader in /proc")
def test_a_loader_that_the_system_does_not_search_for_is_found(vulkan, tmp_path):
    real = next(word for word in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in word)
    for prefix in ("sdk", "brew"):
        (tmp_path / prefix / "lib").mkdir(parents=True)
    (tmp_path / "sdk" / "lib" / "libvulkan.so.1").write_text("for another processor")
    (tmp_path / "brew" / "lib" / "libvulkan.so.1").symlink_to(real)
    result = python(NO_SEARCH, VULKAN_SDK=str(tmp_path / "sdk"), HOMEBREW_PREFIX=str(tmp_path / "brew"))
    assert result.stdout == f"{vulkan.identity}\n", result.stderr


@pytest.mark.parametrize(
    ("call", "result", "message"),
    [
        ("vkQueueSubmit", -4, "the GPU was lost"),
        ("vkQueueSubmit", -2, "out of memory"),
        ("vkQueueSubmit", -13, "failed"),
    ],
)
def test_driver_errors_are_explained(package, vulkan, monkeypatch, call, result, message):
    engine = vulkan.bind(PROGRAM, 4)
    real = package.device.vk.lib

    class Failing:
        def __getattr__(self, name):
            return (lambda *_: result) if name == call else getattr(real, name)

    monkeypatch.setattr(package.device.vk, "lib", Failing())
    monkeypatch.setattr(package.device.open_device, "cache_clear", lambda: None)  # the real device is not lost
    monkeypatch.setattr(vulkan.device, "failure", None)
    with pytest.raises(BackendError, match=message):
        run(engine, [1])


def test_a_cache_beyond_the_buffer_limit_is_explained(package):
    x = PROGRAM.ops[0]
    program = ops.Program(ops.Attention(x, ops.KVCache(x, x, 8), 1.0))
    state = package.VulkanBackend(buffer_bytes=48 << 10).bind_trial(program, 10_000).new_state()
    with pytest.raises(BackendError, match="try a smaller context"):
        state.reserve(10_000)


def test_closing_frees_the_devices_memory(package, vulkan):
    import gc

    def buffers():
        return sum(type(thing) is package.device.Buffer for thing in gc.get_objects())

    run(vulkan.bind(PROGRAM, 4), [1])
    gc.collect()
    before, engine = buffers(), vulkan.bind(PROGRAM, 4)
    run(engine, [2, 1])
    assert buffers() > before
    engine.close()
    assert buffers() == before


def test_the_validation_layer_is_listening(package, vulkan):
    """Otherwise its silence in the other tests would mean nothing."""
    if not package.hardware.validating():
        unavailable("the validation layer is not installed")
    vk, device = package.device.vk, vulkan.device.handle
    vk.vkDestroyFence(device, vk.vkCreateFence(device, vk.VkFenceCreateInfo(flags=2), None), None)  # no such flag
    assert "VkFenceCreateInfo-flags" in package.hardware.complaints.pop()


@pytest.mark.parametrize("pinned", [False, True])
def test_transfers_longer_than_the_staging_buffer(package, pinned):
    data = np.random.default_rng(0).random(12_000, np.float32)
    backend = package.VulkanBackend(buffer_bytes=48 << 10)
    backend.device.staging = tuple(region.part(0, 10_000) for region in backend.device.staging)
    try:
        np.testing.assert_array_equal(backend.round_trip(data, pinned)[0], data)
    finally:
        del backend.device.staging


def test_timings_come_from_the_device(vulkan):
    candidates = [named(vulkan, "Q4_0", name) for name in ("vector", "S_split4")]
    seconds = vulkan.time_matmul(Shape("Q4_0", 64, 3, 128), candidates, rounds=2)
    assert len(seconds) == 2 and min(seconds) > 0
