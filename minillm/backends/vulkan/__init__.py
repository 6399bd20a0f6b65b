"""Runs a whole program on a Vulkan device.

hardware -> device -> dispatch wrap the API; layout and variants describe weights and kernels; fusion and lowering turn
a program into dispatches; engine replays them; trust checks the driver.
"""

from minillm.errors import BackendError

try:
    import vulkan  # noqa: F401
except ImportError:
    raise BackendError("the Vulkan backend needs the vulkan package; run: pip install vulkan") from None
except OSError:
    raise BackendError(
        "the Vulkan loader was not found; install your GPU's driver (on Debian and Ubuntu also libvulkan1, "
        "and on macOS the Vulkan SDK)"
    ) from None

from minillm.backends.vulkan.backend import VulkanBackend
from minillm.backends.vulkan.hardware import DeviceInfo, find_devices

__all__ = ["DeviceInfo", "VulkanBackend", "find_devices"]
