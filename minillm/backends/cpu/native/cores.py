"""How many threads this process can really run at once."""

import os
from contextlib import suppress
from pathlib import Path


def default_threads() -> int:
    """The least of the physical cores, the cores this process may use, and its container's quota."""
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *cpu_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def cpu_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Whole cores allowed by each cgroup above this process, in version 2 or 1."""
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()]
    quotas = []
    for folder in {above for group in groups for above in (group, *group.parents)}:
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{x}_us" for x in ("quota", "period")]
        for files in ([root / folder / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # "max" means no quota
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(quota // period)
    return quotas
