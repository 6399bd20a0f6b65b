"""Checks each kernel against the reference before its first use on a driver, and remembers the verdict.

An engine records no kernel that `require` has not passed, and only a probe that ran that very kernel passes it.
"""

import json
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np

from minillm import storage
from minillm.backends.base import Engine
from minillm.backends.harness import beside_reference
from minillm.backends.sources import source_key
from minillm.backends.vulkan.device import CompileError, Device
from minillm.backends.vulkan.engine import VulkanTrial
from minillm.backends.vulkan.probes import Probe, has_probes, probes_of, product_probe, table_probe
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.variants import Variant
from minillm.errors import BackendError
from minillm.picker.cost import Candidate
from minillm.program import Program

# Of the results' root mean square. Rounding both operands to f16 stays under 0.003; a lost term of k costs 0.03.
_TOLERANCE = 0.01


class Verdicts:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._path = storage.cache_folder() / "vulkan" / f"{device.identity}-{source_key('vulkan')}.json"
        self._known = self._read()
        self._uncompiled: set[str] = set()  # not stored, since the driver may only have been short of memory

    def _read(self) -> dict[str, bool]:
        with suppress(OSError, ValueError, AttributeError):  # a damaged file costs only the checks
            return {key: value for key, value in json.loads(self._path.read_bytes()).items() if type(value) is bool}
        return {}

    def verdict(self, key: str, check: Callable[[], bool]) -> bool:
        if key not in self._known:
            outcome = check()
            self._known = self._read() | self._known | {key: outcome}
            with suppress(OSError), storage.atomic(self._path) as temporary:
                temporary.write_text(json.dumps(self._known, indent=0, sort_keys=True))
        return self._known[key]

    def wrong(self, what: str) -> BackendError:
        return BackendError(
            f"the driver of {self._device.info.name} {what}; update it, or use --backend cpu "
            "(`minillm selftest --backend vulkan` has the details)"
        )

    def require(self, kernels: list[Kernel]) -> None:
        self._device.compile(kernels)
        for kernel in filter(has_probes, kernels):
            if not self.verdict(str(kernel), partial(self._passes, probes_of(kernel), kernel)):
                raise self.wrong(f"computes the {kernel.shader} shader wrongly")
        for kernel in kernels:
            if not self._known.get(str(kernel)):
                raise BackendError(f"no check has run the kernel {kernel}; report this, and use --backend cpu")

    def require_table(self, type_name: str) -> None:
        if not self.verdict(f"{type_name}/embed", lambda: self._passes([table_probe(type_name)])):
            raise self.wrong(f"computes {type_name} dequantisation wrongly")

    def known(self, candidate: Candidate, variant: Variant, routed: bool = False) -> bool | None:
        """The verdict, if there is one yet."""
        key = _key(candidate, variant, routed)
        return key not in self._uncompiled and self._known.get(key)

    def product_is_right(self, candidate: Candidate, variant: Variant, routed: bool = False) -> bool:
        def check() -> bool:
            return self._passes([product_probe(candidate, variant, routed)], choice=(variant, candidate.split_k))

        if self.known(candidate, variant, routed) is False:
            return False
        key = _key(candidate, variant, routed)
        try:
            self._device.compile(variant.kernels(candidate.type, routed))
            return self.verdict(key, check)
        except CompileError as error:
            cause = str(error).partition(";")[0]
            warnings.warn(f"passing over a {candidate.type} kernel, because {cause}", stacklevel=1)
            self._uncompiled.add(key)
            return False

    def _passes(
        self, probes: Iterable[Probe], subject: Kernel | None = None, choice: tuple[Variant, int] | None = None
    ) -> bool:
        """If so, the kernels that ran and have no probes of their own are proved too."""

        def choose(*_: object) -> tuple[Variant, int]:
            assert choice
            return choice

        ran: list[list[Kernel]] = []
        for output, steps, attention in probes:
            engine = VulkanTrial(self._device, Program(output), sum(steps), choose, ran.append, attention)
            if not _agrees(engine, steps):
                return False
        assert subject is None or subject in chain(*ran)
        self._known |= {str(kernel): True for kernel in chain(*ran) if not has_probes(kernel)}
        return True


def _key(candidate: Candidate, variant: Variant, routed: bool) -> str:
    return f"{candidate.key} {variant.kernel(candidate.type, routed=routed)}"


def _agrees(engine: Engine, steps: tuple[int, ...]) -> bool:
    actual, expected = beside_reference(engine, steps)
    return bool(np.all(np.abs(actual - expected) <= _TOLERANCE * np.sqrt(np.mean(expected**2))))  # NaN fails
