"""Backends bind a program to buffers and kernels. Each is imported only when chosen."""

from minillm.backends.base import Backend, Engine
from minillm.errors import InputError
from minillm.program import Program


def open_backend(name: str, *, threads: int | None = None, device: int | None = None) -> Backend:
    if name == "reference":
        from minillm.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name in ("cpu", "auto"):
        from minillm.backends.cpu import CpuBackend

        return CpuBackend(threads)
    raise InputError(f"there is no backend {name!r}; choose auto, cpu or vulkan")


def bind(
    program: Program, context: int, name: str, *, threads: int | None = None, device: int | None = None
) -> tuple[Backend, Engine]:
    """Choose a backend as `--backend` does, and bind the program to it."""
    backend = open_backend(name, threads=threads, device=device)
    return backend, backend.bind(program, context)
