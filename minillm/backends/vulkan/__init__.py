"""Runs a whole program on a Vulkan device.

hardware -> device -> dispatch wrap the API; layout and variants describe weights and kernels; fusion and lowering turn
a program into dispatches; engine replays them; trust checks the driver.
"""

from minillm.backends.vulkan.loader import import_vulkan

import_vulkan()

from minillm.backends.vulkan.backend import VulkanBackend  # noqa: E402
from minillm.backends.vulkan.hardware import DeviceInfo, find_devices  # noqa: E402

__all__ = ["DeviceInfo", "VulkanBackend", "find_devices"]
