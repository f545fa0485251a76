"""Where figures were taken."""

import os
import platform
import time
from pathlib import Path

_BUSY_CORES = 0.3


def describe() -> str:
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    busy = ", busy with other work" if _cores_in_use() > _BUSY_CORES else ""
    return (
        f"{os.cpu_count()} {platform.machine()} cores and {memory_gb:.0f} GiB{busy}, "
        f"with {platform.system()} and Python {platform.python_version()}"
    )


def _cores_in_use(seconds: float = 0.5) -> float:
    def idle_seconds() -> float:
        return float(Path("/proc/uptime").read_text().split()[1])

    before = idle_seconds()
    time.sleep(seconds)
    return os.cpu_count() - (idle_seconds() - before) / seconds
