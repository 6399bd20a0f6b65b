"""Backends bind a program to buffers and kernels. Each is imported only when chosen."""

import sys
import warnings
from contextlib import closing
from glob import glob
from typing import TYPE_CHECKING

from minillm.backends.base import Backend, Engine
from minillm.backends.placement import Placement, warn_of_cpu
from minillm.backends.placement.race import Speed, speeds_of
from minillm.errors import BackendError, InputError
from minillm.program import Program

if TYPE_CHECKING:
    from minillm.backends.vulkan import DeviceInfo

Count = int | None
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
    program: Program, context: int, name: str, threads: Count = None, device: Count = None, gpu_layers: Count = None
) -> tuple[Backend, Engine]:
    """Choose a backend as `--backend` and `-ngl` do, and bind the program to it. Only `auto`'s choice falls back."""
    if name in ("cpu", "reference") and gpu_layers:
        raise InputError(f"-ngl puts layers on a GPU, so it cannot go with the {name} backend")
    if gpu_layers == 0 and name in ("auto", "vulkan"):
        name, device = "cpu", None
    if name == "vulkan" or (name == "auto" and device is not None):
        placement = _placement(device, threads, gpu_layers, falls_back=False)
        engine = placement.bind(program, context)
        return placement.only or placement, engine
    if name == "auto":
        gpus = real_gpus()
        if gpu_layers and not gpus:
            warnings.warn("using the CPU, because no GPU was found; --list-devices says why", stacklevel=2)
        for info in gpus[:1]:
            try:
                placement = _placement(info.index, threads, gpu_layers, falls_back=True)
                if gpu_layers or placement.is_faster(program):
                    return placement, placement.bind(program, context)
                return placement.cpu, placement.cpu.bind(program, context)
            except BackendError as error:
                warn_of_cpu(error)
        name = "cpu"
    backend = open_backend(name, threads=threads, device=device)
    return backend, backend.bind(program, context)


def speeds(program: Program) -> dict[str, Speed]:
    """What `auto` chooses by: the best GPU's, and then the CPU's. Nothing where there is no GPU."""
    for info in real_gpus()[:1]:
        with closing(_placement(info.index, None, None, falls_back=True)) as placement:
            return dict(zip((info.name, "CPU"), speeds_of(program, placement.gpu, placement.cpu), strict=True))
    return {}


def _placement(device: int | None, threads: int | None, layers: int | None, falls_back: bool) -> Placement:
    from minillm.backends.vulkan import VulkanBackend

    return Placement(VulkanBackend(device), threads, layers, falls_back)
