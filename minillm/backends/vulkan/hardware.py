"""Finds the Vulkan devices, and what each can do."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import vulkan as vk

from minillm.errors import BackendError

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
# Once the memory model is on, the other shaders' atomics need its device scope.
COOPERATIVE_FEATURES = ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_KINDS = {  # best first
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_NO_DEVICE = "no Vulkan device was found; install your GPU's Vulkan driver, or use --backend cpu"

complaints: list[str] = []  # from the validation layer, which MINILLM_VULKAN_VALIDATE=1 turns on


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    kind: str
    driver: str
    lacks: str  # what stops minillm from using it, if anything
    fp16: bool
    subgroup_size: int
    pinned_subgroups: int  # the most in a workgroup whose pipeline insists on that size; 0 if none can
    matrix_shape: tuple[int, int, int] | None  # of f16 cooperative matrices with f32 sums: tokens, rows, depth
    cores: int
    memory_bytes: int
    buffer_bytes: int
    shared_bytes: int
    most_threads: int  # in a workgroup
    most_groups: int  # along one side of a grid
    queue_family: int
    timestamp_bits: int  # of that family's clock; 0 if it has none
    extensions: frozenset[str] = field(repr=False)
    handle: Any = field(repr=False, compare=False)

    @property
    def software(self) -> bool:
        return self.kind == "software"

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The best device sorts first."""
        return bool(self.lacks), list(_KINDS.values()).index(self.kind), -self.memory_bytes

    def __str__(self) -> str:
        line = f"{self.index}: {self.name} ({self.kind}, {self.memory_bytes / 2**30:.1f} GiB, {self.driver})"
        return f"{line}, unusable: it lacks {self.lacks}" if self.lacks else line


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects):
        raise BackendError("the GPU is out of memory; try a smaller model or context, or --backend cpu") from None
    except vk.VkErrorDeviceLost:
        raise BackendError("the GPU was lost (its driver reset it, or it hung); try again, or --backend cpu") from None
    except vk.VkErrorIncompatibleDriver:
        raise BackendError(_NO_DEVICE) from None
    except (vk.VkError, vk.VkException) as error:
        raise BackendError(f"the Vulkan driver failed with {type(error).__name__}; try --backend cpu") from None


def validating() -> bool:
    asked = os.environ.get("MINILLM_VULKAN_VALIDATE") == "1"
    return asked and any(layer.layerName == VALIDATION_LAYER for layer in vk.vkEnumerateInstanceLayerProperties())


def _complain(severity: int, kind: int, report: Any, user_data: Any) -> int:
    complaints.append(vk.ffi.string(report.pMessage).decode())
    print(complaints[-1], file=sys.stderr)
    return 0


@cache
def _instance() -> Any:
    offered = {entry.extensionName for entry in vk.vkEnumerateInstanceExtensionProperties(None)}
    portable = list(offered & {"VK_KHR_portability_enumeration"})  # without it, the loader hides MoltenVK
    layers = [VALIDATION_LAYER] if validating() else []
    hazards = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    request = vk.VkInstanceCreateInfo(
        pNext=vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=hazards) if layers else None,
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
        pApplicationInfo=vk.VkApplicationInfo(pApplicationName="minillm", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0)),
        ppEnabledLayerNames=layers,
        ppEnabledExtensionNames=portable + (["VK_EXT_debug_utils", "VK_EXT_validation_features"] if layers else []),
    )
    instance = vk.vkCreateInstance(request, None)
    if layers:
        messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=_complain,
        )
        vk.vkGetInstanceProcAddr(instance, "vkCreateDebugUtilsMessengerEXT")(instance, messenger, None)
    return instance


@cache
@translated_errors()
def find_devices() -> tuple[DeviceInfo, ...]:
    try:
        handles = vk.vkEnumeratePhysicalDevices(_instance())
    except vk.VkErrorInitializationFailed:  # drivers are installed, and none has hardware
        handles = []
    if not handles:
        raise BackendError(_NO_DEVICE)
    return tuple(_describe(index, handle) for index, handle in enumerate(handles))


def _properties(handle: Any, wanted: Any) -> Any:
    vk.vkGetPhysicalDeviceProperties2(handle, vk.ffi.addressof(_root := vk.VkPhysicalDeviceProperties2(pNext=wanted)))
    return wanted


def _features(handle: Any, wanted: Any) -> Any:
    vk.vkGetPhysicalDeviceFeatures2(handle, vk.ffi.addressof(_root := vk.VkPhysicalDeviceFeatures2(pNext=wanted)))
    return wanted


def _describe(index: int, handle: Any) -> DeviceInfo:
    basics = vk.vkGetPhysicalDeviceProperties(handle)
    limits = basics.limits
    extensions = frozenset(entry.extensionName for entry in vk.vkEnumerateDeviceExtensionProperties(handle, None))
    # A device may be asked only about its own version and extensions. What is not asked stays zero.
    properties, driver = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
    features, sizes = vk.VkPhysicalDeviceVulkan12Features(), vk.VkPhysicalDeviceVulkan13Properties()
    size_features = vk.VkPhysicalDeviceVulkan13Features()
    version = min(basics.apiVersion, vk.vkEnumerateInstanceVersion())
    if recent := version >= vk.VK_MAKE_VERSION(1, 2, 0):
        properties, driver = _properties(handle, properties), _properties(handle, driver)
        features = _features(handle, features)
    if version >= vk.VK_MAKE_VERSION(1, 3, 0):
        sizes, size_features = _properties(handle, sizes), _features(handle, size_features)
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    family = compute_family([each.queueFlags for each in families])
    needs = {
        "Vulkan 1.2": recent,
        "a compute queue": families[family].queueFlags & vk.VK_QUEUE_COMPUTE_BIT,
        "buffer device addresses": features.bufferDeviceAddress,
        "subgroup arithmetic": properties.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
        and properties.subgroupSupportedStages & _COMPUTE
        and properties.subgroupSize >= 4,
    }
    pins = (
        size_features.subgroupSizeControl
        and sizes.requiredSubgroupSizeStages & _COMPUTE
        and sizes.minSubgroupSize <= properties.subgroupSize <= sizes.maxSubgroupSize
    )
    cooperative = (
        COOPERATIVE_MATRIX in extensions
        # lavapipe offers them with 16 lanes too, but its compiler is written for 8 and crashes the process.
        and (driver.driverID != vk.VK_DRIVER_ID_MESA_LLVMPIPE or properties.subgroupSize == 8)
        and all(getattr(features, name) for name in COOPERATIVE_FEATURES)
        and size_features.computeFullSubgroups
        and _features(handle, vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()).cooperativeMatrix
        and _properties(handle, vk.VkPhysicalDeviceCooperativeMatrixPropertiesKHR()).cooperativeMatrixSupportedStages
        & _COMPUTE
    )
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    heaps = list(memory.memoryHeaps)[: memory.memoryHeapCount]
    return DeviceInfo(
        index=index,
        name=basics.deviceName,
        kind=_KINDS[basics.deviceType],
        driver=" ".join(vk.ffi.string(text).decode() for text in (driver.driverName, driver.driverInfo)),
        lacks=next((need for need, met in needs.items() if not met), ""),
        fp16=bool(features.shaderFloat16),
        subgroup_size=properties.subgroupSize,
        pinned_subgroups=sizes.maxComputeWorkgroupSubgroups if pins else 0,
        matrix_shape=_matrix_shape(handle) if cooperative else None,
        cores=_cores(handle, extensions if recent else frozenset(), _KINDS[basics.deviceType]),
        memory_bytes=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
        # maxStorageBufferRange binds descriptors only. Shaders compute offsets in 32 bits.
        buffer_bytes=min(properties.maxMemoryAllocationSize, 1 << 30),
        shared_bytes=limits.maxComputeSharedMemorySize,
        most_threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        most_groups=min(limits.maxComputeWorkGroupCount),
        queue_family=family,
        timestamp_bits=families[family].timestampValidBits,
        extensions=extensions,
        handle=handle,
    )


def compute_family(flags: list[int]) -> int:
    """Best is one that computes and cannot draw: long work there does not hold up the desktop."""
    both = vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_GRAPHICS_BIT
    order = [vk.VK_QUEUE_COMPUTE_BIT, both, vk.VK_QUEUE_GRAPHICS_BIT, 0]
    return min(range(len(flags)), key=lambda index: order.index(flags[index] & both))


def _matrix_shape(handle: Any) -> tuple[int, int, int] | None:
    # The package's wrapper for this call leaves sType unset, which drivers may reject.
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(_instance(), name.encode()))
    count = vk.ffi.new("uint32_t*")
    query(handle, count, vk.ffi.NULL)
    offers = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [vk.VkCooperativeMatrixPropertiesKHR()] * count[0])
    query(handle, count, offers)
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    wanted = (half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
    shapes = [
        (o.MSize, o.NSize, o.KSize) for o in offers if (o.AType, o.BType, o.CType, o.ResultType, o.scope) == wanted
    ]
    return max((shape for shape in shapes if set(shape) <= {8, 16}), default=None)


def _cores(handle: Any, extensions: frozenset[str], kind: str) -> int:
    """Only vendors' extensions tell. Elsewhere a typical figure serves, since `tune` fits the costs around it."""
    if "VK_NV_shader_sm_builtins" in extensions:
        return _properties(handle, vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount
    if "VK_AMD_shader_core_properties2" in extensions:
        return _properties(handle, vk.VkPhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount
    return {"software": os.cpu_count() or 1, "discrete GPU": 32}.get(kind, 8)


def free_memory(info: DeviceInfo) -> int:
    """What other programs have left, where the driver tells."""
    if "VK_EXT_memory_budget" not in info.extensions:
        return info.memory_bytes
    budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    root = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget)
    vk.vkGetPhysicalDeviceMemoryProperties2(info.handle, vk.ffi.addressof(root))
    heaps = zip(root.memoryProperties.memoryHeaps, budget.heapBudget, budget.heapUsage, strict=True)
    free = max(limit - used for heap, limit, used in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
    return min(free, info.memory_bytes)
