"""Compiled code: loaded from the user's cache folder, or compiled and kept there once it has passed its check.

Loading object code takes only llvmlite, so a warm start never imports Numba.
"""

import hashlib
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from minillm.backends.cpu.codegen.compiler import Kernel, target_machine
from minillm.backends.cpu.codegen.isa.portable import Isa
from minillm.backends.sources import installed_file, source_key
from minillm.storage import cache_folder, load_code, save_code


class Library:
    def __init__(self, isa: Isa, folder: Path) -> None:
        self.isa, self.fingerprint = isa, _fingerprint(isa)
        self._folder = folder / self.fingerprint
        self._lock = threading.RLock()
        machine = target_machine.__wrapped__(isa)  # a new one, since the engine takes ownership of it
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._addresses: dict[Kernel, int] = {}
        self._unproven: dict[Kernel, bytes] = {}

    def address(self, kernel: Kernel) -> int:
        with self._lock:
            if not self._load_cached(kernel):
                self._unproven[kernel] = target_machine(self.isa).emit_object(kernel.module(self.isa))
                self._load(kernel, self._unproven[kernel])
            return self._addresses[kernel]

    def is_proven(self, kernel: Kernel) -> bool:
        with self._lock:
            return self._load_cached(kernel) and kernel not in self._unproven

    def keep(self, kernels: Iterable[Kernel]) -> None:
        """These kernels gave right answers."""
        with self._lock:
            for kernel in kernels:
                if code := self._unproven.pop(kernel, None):
                    save_code(self._folder / kernel.name, code)

    def _load_cached(self, kernel: Kernel) -> bool:
        if kernel not in self._addresses and (code := load_code(self._folder / kernel.name)):
            self._load(kernel, code)
        return kernel in self._addresses

    def _load(self, kernel: Kernel, code: bytes) -> None:
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses[kernel] = self._engine.get_function_address(kernel.name)


_library = cache(Library)  # kept for the life of the process, since threads may be running its code
_opening = threading.Lock()


def open_library(isa: Isa) -> Library:
    with _opening:
        return _library(isa, cache_folder() / "cpu")


def _fingerprint(isa: Isa) -> str:
    """Changes with anything that shapes the code: its sources, the compilers and the target."""
    sources = source_key("cpu", installed_file("numba", "_version.py"))
    digest = hashlib.sha256(f"{sources} {llvmlite.__version__} {target_machine(isa).triple} {isa.cpu}".encode())
    return f"{isa.name}-{digest.hexdigest()[:16]}"
