"""Checks that a backend's kernels compute correctly on this hardware. The command and the test suite share them."""

from collections.abc import Iterator

from minillm.backends.base import KernelBackend
from minillm.selftest import dequant, experts, matmul, model, operations, transfer
from minillm.selftest.check import Check


def checks(backend: KernelBackend, full: bool = False) -> Iterator[Check]:
    """Those that llama.cpp's Vulkan test log has, in its order, and then the rest. `full` adds the large shapes."""
    yield from transfer.checks(backend)
    yield from dequant.log_checks(backend)
    yield from matmul.log_checks(backend, full)
    yield from dequant.extreme_checks(backend)
    yield from matmul.variant_checks(backend, full)
    yield from operations.checks(backend)
    yield from experts.checks(backend)
    yield from model.checks(backend)


def skipped(backend: KernelBackend) -> list[str]:
    """The kinds of kernel that this hardware cannot run, and so has no checks for."""
    kinds = {size: f"{size} tile" for size in "SML"}
    if backend.name == "vulkan":
        kinds["coopmat"] = "cooperative matrices"
    offered = {trait for variant in backend.variants("F16") for trait in variant.traits}
    return [f"{backend.name}: the device offers no {what}" for trait, what in kinds.items() if trait not in offered]
