"""What real drivers do, planted in the software one."""

import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from minillm import backends
from minillm import program as ops
from minillm.backends import open_backend
from minillm.errors import BackendError
from minillm.picker.cost import CostModel, Shape
from tests.backends.vulkan.compare import error_against_reference, run, source
from tests.backends.vulkan.conftest import unavailable
from tests.backends.vulkan.faults import misdispatch, plant_wrong_number
from tests.backends.vulkan.test_backend import PROGRAM, pretend  # noqa: F401
from tests.backends.vulkan.test_models import tiny_program
from tests.backends.vulkan.test_trust import few_variants, product, tiles_look_cheapest  # noqa: F401
from tools.compile_shaders import SHADERS, targets


@pytest.fixture
def offering_matrices(package, vulkan, monkeypatch):
    """Describes the device as if it had all that cooperative matrices need, and then the answers given."""
    hardware, vk = package.hardware, package.hardware.vk
    listed = [SimpleNamespace(extensionName=name) for name in {*vulkan.info.extensions, hardware.COOPERATIVE_MATRIX}]
    monkeypatch.setattr(vk, "vkEnumerateDeviceExtensionProperties", lambda *_: listed)
    monkeypatch.setattr(hardware, "_matrix_shape", lambda _: (16, 16, 16))
    answers = dict.fromkeys((*hardware.COOPERATIVE_FEATURES, "computeFullSubgroups", "cooperativeMatrix"), True)
    answers["cooperativeMatrixSupportedStages"] = vk.VK_SHADER_STAGE_COMPUTE_BIT

    def answer(ask, handle, wanted):
        if "CooperativeMatrix" not in vk.ffi.typeof(wanted).cname:  # the real driver may not know these
            ask(handle, wanted)
        for name, value in answers.items():
            if hasattr(wanted, name):
                setattr(wanted, name, value)
        return wanted

    for name in ("_features", "_properties"):
        monkeypatch.setattr(hardware, name, partial(answer, vars(hardware)[name]))

    def describe(**changes):
        answers.update(changes)
        return vars(hardware)["_describe"](0, vulkan.info.handle)

    return describe


def test_an_extension_that_is_listed_with_its_feature_off_is_not_used(package, offering_matrices):
    assert offering_matrices(driverID=package.hardware.vk.VK_DRIVER_ID_MESA_RADV).matrix_shape
    info = offering_matrices(cooperativeMatrix=False)
    assert package.hardware.COOPERATIVE_MATRIX in info.extensions and info.matrix_shape is None
    package.device.Device(info)


@pytest.mark.parametrize("driver, lanes, used", [("LLVMPIPE", 8, True), ("LLVMPIPE", 16, False), ("RADV", 16, True)])
def test_lavapipes_matrices_are_left_out_where_its_compiler_crashes(package, offering_matrices, driver, lanes, used):
    info = offering_matrices(driverID=getattr(package.hardware.vk, f"VK_DRIVER_ID_MESA_{driver}"), subgroupSize=lanes)
    assert bool(info.matrix_shape) == used


def test_a_queue_that_only_computes_is_preferred(package):
    graphics, compute, transfer = 1, 2, 4
    assert package.hardware.compute_family([graphics | compute, transfer, compute | transfer]) == 2
    assert package.hardware.compute_family([transfer, graphics, graphics | compute]) == 2


@pytest.fixture
def refuse(package, monkeypatch, tmp_path):
    def plant(*shaders):
        create = package.device.Device.create_pipeline

        def failing(self, kernel):
            if kernel.shader.startswith(shaders):
                raise package.device.vk.VkErrorUnknown
            return create(self, kernel)

        monkeypatch.setattr(package.device.Device, "create_pipeline", failing)
        monkeypatch.setattr(package.backend, "open_device", package.device.Device)

    return plant


def test_a_pipeline_that_does_not_compile_gives_way_to_the_next(few_variants, tiles_look_cheapest, refuse):  # noqa: F811
    refuse("matmul")
    with pytest.warns(UserWarning, match="passing over a Q4_0 kernel, because .* cannot compile the matmul"):
        assert error_against_reference(open_backend("vulkan"), product("Q4_0"), [40], trial=False) < 1e-5


def test_and_then_to_the_cpu(pretend, refuse):  # noqa: F811
    pretend({"kind": "discrete GPU"})
    refuse("embed")
    with pytest.raises(BackendError, match="cannot compile the embed shader"):
        backends.bind(PROGRAM, 4, "vulkan")
    with pytest.warns(UserWarning, match="using the CPU, because .* cannot compile the embed shader"):
        assert backends.bind(PROGRAM, 4, "auto", threads=1)[0].name == "cpu"


@pytest.mark.parametrize("slower", [False, True])
def test_cooperative_matrices_are_chosen_by_measurement(package, vulkan, monkeypatch, tmp_path, slower):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    monkeypatch.setattr(package.backend, "open_device", lambda _: vulkan.device)
    monkeypatch.setattr(package.trust.Verdicts, "product_is_right", lambda *_: True)
    backend = package.VulkanBackend(matrix_shape=(16, 16, 16), subgroup_size=32, pinned_subgroups=0, most_threads=1024)
    backend.time_matmul = lambda _, candidates, rounds: [1 + (("coopmat" in c.traits) == slower) for c in candidates]
    picked = vars(type(backend))["_pick"](backend, CostModel({}), Shape("Q4_0", 4096, 512, 4096), False)
    assert ("coopmat" in picked.traits) != slower


@pytest.mark.parametrize(
    ("shader", "family", "index"),
    [
        ("delta_net", "qwen35", 2),
        ("state_space", "granitehybrid", 2),
        ("short_conv", "lfm2", 3),
        ("join_parts", "llama", 3),
    ],
)
def test_each_shader_is_checked_before_its_first_use(vulkan, monkeypatch, tmp_path, shader, family, index):
    plant_wrong_number(monkeypatch, tmp_path, shader, index, lambda count: count - 1)
    with pytest.raises(BackendError, match=f"the {shader.replace('join_parts', 'attention')} shader wrongly"):
        open_backend("vulkan").bind(tiny_program(tmp_path, family), 8)


def test_a_kernel_that_no_check_has_run_is_refused(package, vulkan, monkeypatch, tmp_path):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    monkeypatch.delitem(vars(package.probes)["_PROBES"], "short_conv")
    conv = ops.ShortConv(source(np.random.default_rng(0), 8), np.ones((2, 8), np.float32), "silu")
    with pytest.raises(BackendError, match="no check has run the kernel short_conv"):
        open_backend("vulkan").bind(ops.Program(conv), 4)


def test_attention_that_ignores_sinks_is_refused(vulkan, monkeypatch, tmp_path):
    def without_sinks(dispatch):
        queries, _, *others = dispatch.addresses
        return dispatch._replace(addresses=(queries, None, *others))

    misdispatch(monkeypatch, tmp_path, "attention", without_sinks)
    with pytest.raises(BackendError, match="computes the attention shader wrongly"):
        open_backend("vulkan").bind(tiny_program(tmp_path, "llama"), 4)


def test_no_submission_to_a_slow_gpu_outlasts_a_watchdog(package, vulkan, monkeypatch):
    """The program is all attention, and the clock is that of a GPU which would take 20 s over it."""
    x = source(np.random.default_rng(0), 64)
    program = ops.Program(ops.Attention(x, ops.KVCache(x, x, 16), 0.25))
    whole, clock, longest = run(vulkan.bind(program, 500), [500]), [0.0], []
    submit = package.dispatch.Recording.run

    def slowly(recording):
        submit(recording)
        commands = (each for stage in recording.stages for each in stage.commands if hasattr(each, "grid"))
        longest.append(sum(each.group_work * np.prod(each.grid) for each in commands) / (2 * 64 * 500 * 512) * 20)
        clock[0] += longest[-1] + 1e-6

    engine = vulkan.bind(program, 500)
    monkeypatch.setattr(package.dispatch.Recording, "run", slowly)
    monkeypatch.setattr(package.pacing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(package.pacing, "_UNMEASURED_RATE", 2 * 64 * 500 * 512 / 5)  # four times too hopeful
    monkeypatch.setattr(vulkan.device, "rates", {})
    np.testing.assert_array_equal(run(engine, [500]), whole)
    assert sum(longest) > 19 and max(longest) < 2


def test_every_shader_passes_through_spirv_cross_to_metal(package, vulkan, tmp_path):
    """Metal sizes an array only by a constant that is known when it compiles, so none may be left to specialise."""
    if not shutil.which("spirv-cross"):
        unavailable("spirv-cross is not installed")
    from minillm.backends.vulkan.spirv import Kernel

    variants = package.variants
    kernels = [
        each.kernel("Q4_K", routed=routed)
        for each in (variants.VECTORS[0], variants.SCALAR_TILES[1])
        for routed in (False, True)
    ]
    kernels += [Kernel("embed", (128, *package.layout.layout_of("Q4_K").constants))]
    # MoltenVK offers no cooperative matrices.
    shaders = {name.removesuffix(".spv") for name in targets(SHADERS) if "coopmat" not in name}
    kernels += [Kernel(name, (64, 32, 2, 1, 1, 0, 32, 1)) for name in shaders - {kernel.shader for kernel in kernels}]
    for kernel in kernels:
        (tmp_path / "kernel.spv").write_bytes(kernel.code())
        metal = subprocess.check_output(
            ["spirv-cross", "--msl", "--msl-version", "20300", tmp_path / "kernel.spv"], text=True
        )
        assert "kernel void main0" in metal and "function_constant" not in metal, kernel
        assert not [line for line in metal.splitlines() if "threadgroup " in line and "gl_WorkGroupSize" in line], (
            kernel
        )


def test_the_validation_layer_hears_a_missing_barrier(package, vulkan):
    """Otherwise its silence about synchronisation would mean nothing."""
    if not package.hardware.validating():
        unavailable("the validation layer is not installed")
    a, b, c = (package.device.Buffer(vulkan.device, 256).whole() for _ in range(3))
    package.dispatch.run_once(vulkan.device, [package.dispatch.Copy(a, b), package.dispatch.Copy(b, c)])
    assert "READ_AFTER_WRITE" in package.hardware.complaints.pop().replace("-", "_")
    package.hardware.complaints.clear()
