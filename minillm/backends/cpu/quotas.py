"""How many threads this process can really run at once, and how much more memory it can really have."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from minillm.backends.cpu.host import performance_cores
from minillm.errors import BackendError

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_WINDOWS_GROUP = 64


def default_threads() -> int:
    """The least of the physical cores, the cores this process may use, and its container's quota."""
    limits = [performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1, *cpu_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    # Windows' mask covers one group of processors. It is empty or full where a process may use several groups.
    elif sys.platform == "win32" and 0 < (allowed := len(psutil.Process().cpu_affinity())) < _WINDOWS_GROUP:
        limits.append(allowed)
    return max(1, min(limits))


def memory_room() -> int:
    memory = psutil.virtual_memory()
    # Only Linux kills. Other systems compress memory and grow their swap, so they free more than they report.
    return min([memory.available if sys.platform == "linux" else memory.total, *memory_quotas()])


def require_memory(size: int) -> None:
    """An allocation that is too large succeeds, and the system then kills the process without a word."""
    room = memory_room()
    if size > room:
        with suppress(RuntimeError):  # on Windows with its performance counters off
            room += psutil.swap_memory().free
    if size > room:
        raise BackendError(
            f"the model's weights need {size / 2**30:.2f} GiB of memory, and {room / 2**30:.2f} GiB are available; "
            "close other programs, or use a smaller model or quant"
        )


def cpu_quotas(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> list[int]:
    """Whole cores allowed by each cgroup above this process, in version 2 or 1."""
    quotas = []
    for folder in _cgroups(membership):
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{x}_us" for x in ("quota", "period")]
        for files in ([root / folder / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # "max" means no quota
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(quota // period)
    return quotas


def memory_quotas(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> list[int]:
    """Bytes left under each cgroup's limit. Cached files do not count as used, since they give way."""
    quotas = []
    for folder in _cgroups(membership):
        for controller, limit, used in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                most = int((root / controller / folder / limit).read_text())
                counts = dict(map(str.split, (root / controller / folder / "memory.stat").read_text().splitlines()))
                quotas.append(max(0, most - int(counts[used])))
    return quotas


def _cgroups(membership: Path) -> set[Path]:
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()]
    return {above for group in groups for above in (group, *group.parents)}
