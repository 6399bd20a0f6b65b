"""What the operating system says about this CPU."""

import ctypes
import sys

import llvmlite.binding as llvm

# Of the process, since an x86 Python can run on an Arm machine, which Windows then reports as the machine.
ARCHITECTURE = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Linux's word and bit, macOS's name, and Windows's number for IsProcessorFeaturePresent.
_ARM_FEATURES = {
    "dotprod": ((_AT_HWCAP, 20), "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ((_AT_HWCAP2, 13), "hw.optional.arm.FEAT_I8MM", 66),
}


def features() -> set[str]:
    """By LLVM's names. It finds Arm's only on some systems."""
    if ARCHITECTURE == "x86_64":
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    return {name for name, ways in _ARM_FEATURES.items() if ARCHITECTURE == "aarch64" and _has(*ways)}


def _has(capability: tuple[int, int], apple_name: str, windows_number: int) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(windows_number))
    if sys.platform == "darwin":
        return bool(_sysctl_number(apple_name))
    getauxval = getattr(ctypes.CDLL(None), "getauxval", None)
    return bool(getauxval and getauxval(ctypes.c_ulong(capability[0])) >> capability[1] & 1)


def _sysctl(name: str) -> bytes:
    """Padded with zeros, and all zeros where the name is unknown."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.raw


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def performance_cores() -> int | None:
    """Only macOS tells. Each stage would wait for the task that an efficiency core holds."""
    if sys.platform != "darwin":
        return None
    # The fastest level comes first. Where macOS gives levels no names, the second is the efficiency cores.
    names = [_sysctl(f"hw.perflevel{level}.name").rstrip(b"\0") for level in range(_sysctl_number("hw.nperflevels"))]
    fast = (level for level, name in enumerate(names) if level == 0 or name not in (b"Efficiency", b""))
    return sum(_sysctl_number(f"hw.perflevel{level}.physicalcpu") for level in fast) or None


def yield_address() -> int:
    """Of the function that a thread calls while it waits."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        # macOS lowers the priority of a thread that yields. There threads only spin within a step, as llama.cpp's do.
        function = ctypes.CDLL(None)["pthread_self" if sys.platform == "darwin" else "sched_yield"]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
