"""Compiled code: loaded from the user's cache folder, or compiled and kept there once it has passed its check.

Loading object code takes only llvmlite, so a warm start never imports Numba.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from minillm.backends.cpu import compiler
from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import Kernel
from minillm.progress import waiting
from minillm.storage import cache_folder, load_code, save_code

_KERNEL_SOURCES = ("kernels/*.py", "isa/*.py", "vector.py", "../../quant/formats.py", "../../quant/types.py")
_LOOPS_SOURCES = ("loops.py", "jobs.py", "intrinsics.py")


class Library:
    def __init__(self, isa: Isa, folder: Path) -> None:
        self.isa = isa
        self._kernel_folder = folder / _fingerprint(isa, _KERNEL_SOURCES)
        self._loops_folder = folder / _fingerprint(isa, _LOOPS_SOURCES)
        self._lock = threading.RLock()
        machine = compiler.target_machine.__wrapped__(isa)  # a new one, since the engine takes ownership of it
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._addresses: dict[str, int] = {}
        self._unproven: dict[str, bytes] = {}

    def address(self, kernel: Kernel) -> int:
        return self._address(kernel.name, lambda: compiler.kernel_module(self.isa, kernel))

    def loops_address(self) -> int:
        """The entry point of the team's threads."""

        def build() -> Any:
            with waiting("Compiling the thread team (first run only)"):
                return compiler.loops_module(self.isa)

        return self._address(compiler.LOOPS, build)

    def is_proven(self, kernel: Kernel) -> bool:
        with self._lock:
            return self._load_cached(kernel.name) and kernel.name not in self._unproven

    def keep(self, kernels: Iterable[Kernel]) -> None:
        """These kernels, and the loops that ran them, gave right answers."""
        with self._lock:
            for name in (compiler.LOOPS, *(kernel.name for kernel in kernels)):
                if code := self._unproven.pop(name, None):
                    save_code(self._path(name), code)

    def _address(self, name: str, build_module: Callable[[], Any]) -> int:
        with self._lock:
            if not self._load_cached(name):
                self._unproven[name] = compiler.target_machine(self.isa).emit_object(build_module())
                self._load(name, self._unproven[name])
            return self._addresses[name]

    def _path(self, name: str) -> Path:
        return (self._loops_folder if name == compiler.LOOPS else self._kernel_folder) / name

    def _load_cached(self, name: str) -> bool:
        if name not in self._addresses and (code := load_code(self._path(name))):
            self._load(name, code)
        return name in self._addresses

    def _load(self, name: str, code: bytes) -> None:
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses[name] = self._engine.get_function_address(name)


_library = cache(Library)  # kept for the life of the process, since threads may be running its code
_opening = threading.Lock()


def open_library(isa: Isa) -> Library:
    with _opening:
        return _library(isa, cache_folder() / "cpu")


def _fingerprint(isa: Isa, patterns: tuple[str, ...]) -> str:
    """Changes with anything that shapes the code: its sources, the compilers and the target."""
    numba = find_spec("numba")
    assert numba and numba.origin
    digest = hashlib.sha256(f"{llvmlite.__version__} {compiler.target_machine(isa).triple} {isa.cpu}".encode())
    digest.update(Path(numba.origin).with_name("_version.py").read_bytes())
    for pattern in (*patterns, "records.py", "compiler.py", "../../rounding.py"):
        for source in sorted(Path(__file__).parent.glob(pattern)):
            digest.update(source.read_bytes())
    return f"{isa.name}-{digest.hexdigest()[:16]}"
