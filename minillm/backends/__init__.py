"""Backends bind a program to buffers and kernels. Each is imported only when chosen."""

import sys
import warnings
from glob import glob
from typing import TYPE_CHECKING

from minillm.backends.base import Backend, Engine
from minillm.errors import BackendError, InputError
from minillm.program import Program

if TYPE_CHECKING:
    from minillm.backends.vulkan import DeviceInfo

# Linux reaches every GPU through one of these: DRM, NVIDIA's driver, WSL, Mali or Adreno.
_GPU_NODES = ("/dev/dri/renderD*", "/dev/nvidiactl", "/dev/dxg", "/dev/mali*", "/dev/kgsl*")


def real_gpus() -> "list[DeviceInfo]":
    """The usable GPUs, best first. Loading Vulkan's drivers is slow, so a machine that can have none is spared it."""
    if sys.platform == "linux" and not any(map(glob, _GPU_NODES)):
        return []
    try:
        from minillm.backends.vulkan import find_devices

        devices = find_devices()
    except BackendError:
        return []
    return sorted((info for info in devices if not info.software and not info.lacks), key=lambda info: info.rank)


def open_backend(name: str, *, threads: int | None = None, device: int | None = None) -> Backend:
    """`auto` is the device asked for, else the best GPU, else the CPU."""
    if name not in ("auto", "cpu", "vulkan", "reference"):
        raise InputError(f"there is no backend {name!r}; choose auto, cpu or vulkan")
    if name in ("cpu", "reference") and device is not None:
        raise InputError(f"--device chooses a Vulkan device, so it cannot go with the {name} backend")
    if name == "auto" and device is None:
        device = next((info.index for info in real_gpus()), None)
    if name == "reference":
        from minillm.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name == "vulkan" or device is not None:
        from minillm.backends.vulkan import VulkanBackend

        return VulkanBackend(device)
    from minillm.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)


def bind(
    program: Program, context: int, name: str, *, threads: int | None = None, device: int | None = None
) -> tuple[Backend, Engine]:
    """Choose a backend as `--backend` does, and bind the program to it. Only `auto`'s own choice falls back."""
    if name == "auto" and device is None:
        for info in real_gpus()[:1]:
            try:
                return bind(program, context, "vulkan", device=info.index)
            except BackendError as error:
                cause = str(error).partition(";")[0]  # the remedy that follows is the one being taken
                warnings.warn(f"using the CPU, because {cause}", stacklevel=2)
        name = "cpu"
    backend = open_backend(name, threads=threads, device=device)
    return backend, backend.bind(program, context)
