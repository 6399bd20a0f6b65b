"""The CPU backend: Python plans a step once, and a team of native threads runs it."""

from minillm.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
