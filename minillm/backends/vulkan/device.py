"""An open device: its queue, its memory and its compiled kernels."""

import atexit
import hashlib
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from minillm import storage
from minillm.backends.vulkan.hardware import COOPERATIVE_FEATURES, COOPERATIVE_MATRIX, DeviceInfo, translated_errors
from minillm.backends.vulkan.spirv import FOLDER, Kernel
from minillm.errors import BackendError
from minillm.rounding import round_up

PUSH_BYTES = 128  # the least that any device offers
_STAGING_BYTES = 32 << 20
_SPIN_SECONDS = 0.02  # sleeping on a fence wakes 0.2 ms late, which matters only to short steps
_ALIGNMENT = 256


class CompileError(BackendError):
    """The driver cannot compile a kernel."""


class Buffer:
    """Device memory, or host memory that the device can reach. It is freed when dropped."""

    def __init__(self, device: "Device", size: int, *, host: bool = False) -> None:
        if size > device.info.buffer_bytes:
            raise BackendError(
                f"{device.info.name} allows {device.info.buffer_bytes:,} bytes in one buffer, and {size:,} are needed; "
                "try a smaller context, or --backend cpu"
            )
        self.size = size
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        with translated_errors():
            self.handle = vk.vkCreateBuffer(device.handle, vk.VkBufferCreateInfo(size=size, usage=usage), None)
            release_with(self, vk.vkDestroyBuffer, device, self.handle)
            needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
            request = vk.VkMemoryAllocateInfo(
                pNext=vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
                allocationSize=needs.size,
                memoryTypeIndex=device.memory_type(needs.memoryTypeBits, host),
            )
            memory = vk.vkAllocateMemory(device.handle, request, None)
            release_with(self, vk.vkFreeMemory, device, memory)
            vk.vkBindBufferMemory(device.handle, self.handle, memory, 0)
            which = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
            self.address: int = vk.lib.vkGetBufferDeviceAddress(device.handle, vk.ffi.addressof(which))
            if host:
                self.mapped = np.frombuffer(vk.vkMapMemory(device.handle, memory, 0, size, 0), np.uint8)

    def whole(self) -> "Region":
        return Region(self, 0, self.size)


def release_with(owner: object, destroy: Any, device: "Device", handle: Any) -> None:
    weakref.finalize(owner, destroy, device.handle, handle, None).atexit = False  # type: ignore[misc]


class Region(NamedTuple):
    """Bytes of a buffer, which it keeps alive."""

    buffer: Buffer
    offset: int
    size: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def mapped(self) -> NDArray[np.uint8]:
        return self.buffer.mapped[self.offset : self.offset + self.size]

    def part(self, offset: int, size: int | None = None) -> "Region":
        size = self.size - offset if size is None else size
        assert offset >= 0 and 0 <= size <= self.size - offset
        return Region(self.buffer, self.offset + offset, size)


class Arena:
    """Hands out regions of a few large buffers, since drivers limit allocations and make small ones slowly."""

    def __init__(self, device: "Device", block_bytes: int) -> None:
        self._device = device
        self._block_bytes = min(block_bytes, device.info.buffer_bytes)
        self._rest: Region | None = None

    @classmethod
    def holding(cls, device: "Device", sizes: list[int]) -> list[Region]:
        arena, regions = cls(device, 0), []
        for index, size in enumerate(sizes):
            arena._block_bytes = min(sum(map(_aligned, sizes[index:])), device.info.buffer_bytes)
            regions.append(arena.take(size))
        return regions

    def take(self, size: int) -> Region:
        rest = self._rest
        if rest is None or rest.size < _aligned(size):
            rest = Buffer(self._device, max(_aligned(size), self._block_bytes)).whole()
        if self._rest is None or rest.buffer is self._rest.buffer or rest.size - size > self._rest.size:
            self._rest = rest.part(_aligned(size))
        return rest.part(0, size)


def _aligned(size: int) -> int:
    return round_up(size, _ALIGNMENT)


class Device:
    """Lives as long as the process, so that nothing made from it can outlive it."""

    @translated_errors()
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.failure: str | None = None
        self.lock = threading.RLock()  # guards the queue, the staging buffers and the pipelines
        basics = vk.vkGetPhysicalDeviceProperties(info.handle)
        self.tick_seconds = basics.limits.timestampPeriod * 1e-9
        self.handle = self._create()
        self._queue = vk.vkGetDeviceQueue(self.handle, info.queue_family, 0)
        self._fence = vk.ffi.new("VkFence[]", [vk.vkCreateFence(self.handle, vk.VkFenceCreateInfo(), None)])
        pushed = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_BYTES)
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[pushed])
        self.layout = vk.vkCreatePipelineLayout(self.handle, layout, None)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(info.handle)
        self._memory_flags = [memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)]
        self.pipelines: dict[Kernel, Any] = {}
        self.rates: dict[Kernel, float] = {}  # multiply-adds a second that each is known to reach

        # What was learnt about one driver and one set of shaders holds for no other.
        identity = f"{info.name} {info.driver} {basics.driverVersion} {info.subgroup_size} {info.matrix_shape}"
        self.identity = hashlib.sha256(identity.encode() + (FOLDER / "manifest.txt").read_bytes()).hexdigest()[:16]
        self._cache_file = storage.cache_folder() / "vulkan" / f"{self.identity}.pipelines"
        self._pipeline_cache = self._load_pipeline_cache()

    def _create(self) -> Any:
        info, cooperative = self.info, self.info.matrix_shape is not None
        extensions = list(info.extensions & {"VK_KHR_portability_subset"})
        needed = dict.fromkeys(COOPERATIVE_FEATURES, cooperative)
        features = vk.VkPhysicalDeviceVulkan12Features(bufferDeviceAddress=True, **needed)
        if cooperative:
            extensions.append(COOPERATIVE_MATRIX)
            features = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(pNext=features, cooperativeMatrix=True)
            features = vk.VkPhysicalDeviceVulkan13Features(
                pNext=features, subgroupSizeControl=info.pinned_subgroups > 0, computeFullSubgroups=True
            )
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=info.queue_family, pQueuePriorities=[1.0])
        request = vk.VkDeviceCreateInfo(pNext=features, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        return vk.vkCreateDevice(info.handle, request, None)

    def memory_type(self, allowed: int, host: bool) -> int:
        reachable = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        on_host = [reachable | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, reachable]
        preferences = on_host if host else [vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0]
        offers = [(index, flags) for index, flags in enumerate(self._memory_flags) if allowed >> index & 1]
        return next(index for wanted in preferences for index, flags in offers if flags & wanted == wanted)

    @cached_property
    def staging(self) -> tuple[Region, Region]:
        """A buffer on each side, for transfers. Hold the lock while using them."""
        size = min(_STAGING_BYTES, self.info.buffer_bytes)
        return Buffer(self, size, host=True).whole(), Buffer(self, size).whole()

    def submit(self, submission: Any) -> None:
        """Run commands and wait for them."""
        with self.lock, translated_errors():
            if self.failure:
                raise vk.VkErrorDeviceLost
            result = vk.lib.vkQueueSubmit(self._queue, 1, submission, self._fence[0])
            if result == vk.VK_SUCCESS:
                try:
                    deadline = time.perf_counter() + (0 if self.info.software else _SPIN_SECONDS)
                    while vk.lib.vkGetFenceStatus(self.handle, self._fence[0]) == vk.VK_NOT_READY:
                        if time.perf_counter() > deadline:
                            break
                finally:  # even after Ctrl-C, since buffers must not be freed under a running step
                    result = self._wait()
            if result == vk.VK_ERROR_DEVICE_LOST:
                self.failure = f"{self.info.name} was lost (its driver reset it, or it hung)"
                open_device.cache_clear()
            if result != vk.VK_SUCCESS:
                raise vk.exception_codes.get(result, vk.VkErrorUnknown)

    def _wait(self) -> int:
        try:
            return vk.lib.vkWaitForFences(self.handle, 1, self._fence, True, 2**64 - 1)
        finally:
            vk.lib.vkResetFences(self.handle, 1, self._fence)

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Make the pipelines that are missing, side by side."""
        with self.lock:
            if missing := set(kernels) - self.pipelines.keys():
                with ThreadPoolExecutor() as pool:
                    jobs = [pool.submit(self._compile, kernel) for kernel in missing]
                for job in jobs:
                    job.result()

    def _compile(self, kernel: Kernel) -> None:
        try:
            self.pipelines[kernel] = self.create_pipeline(kernel)
        except (vk.VkError, vk.VkException) as error:
            raise CompileError(
                f"the driver of {self.info.name} cannot compile the {kernel.shader} shader ({type(error).__name__}); "
                "update it, or use --backend cpu"
            ) from None

    def create_pipeline(self, kernel: Kernel) -> Any:
        code, cooperative = kernel.code(), kernel.shader.endswith("coopmat")
        module = vk.vkCreateShaderModule(self.handle, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None)
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=self.info.subgroup_size)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size if cooperative and self.info.pinned_subgroups else None,
            flags=vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if cooperative else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName="main",
        )
        request = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        try:
            return vk.vkCreateComputePipelines(self.handle, self._pipeline_cache, 1, [request], None)[0]
        finally:
            vk.vkDestroyShaderModule(self.handle, module, None)

    def _load_pipeline_cache(self) -> Any:
        data = storage.load_code(self._cache_file)
        self._saved_bytes = len(data)
        request = vk.VkPipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=vk.ffi.from_buffer(data))
        return vk.vkCreatePipelineCache(self.handle, request, None)

    def save_pipeline_cache(self) -> None:
        size = vk.ffi.new("size_t*")
        with self.lock:
            vk.lib.vkGetPipelineCacheData(self.handle, self._pipeline_cache, size, vk.ffi.NULL)
            if size[0] != self._saved_bytes:
                data = bytearray(size[0])
                vk.lib.vkGetPipelineCacheData(self.handle, self._pipeline_cache, size, vk.ffi.from_buffer(data))
                self._saved_bytes = size[0]
                storage.save_code(self._cache_file, bytes(data[: size[0]]))


@cache
def open_device(info: DeviceInfo) -> Device:
    device = Device(info)
    atexit.register(device.save_pipeline_cache)
    return device
