"""Where, and on which code, figures were taken."""

import os
import platform
import subprocess
import time
from pathlib import Path

from benchmarks.processes import ROOT

_BUSY_CORES = 0.3


def describe() -> dict:
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "machine": f"{os.cpu_count()} {platform.machine()} cores and {memory_gb:.0f} GiB, "
        f"with {platform.system()} and Python {platform.python_version()}",
        "commit": git.stdout.strip(),
        "busy": _cores_in_use() > _BUSY_CORES,
    }


def _cores_in_use(seconds: float = 0.5) -> float:
    def idle_seconds() -> float:
        return float(Path("/proc/uptime").read_text().split()[1])

    before = idle_seconds()
    time.sleep(seconds)
    return os.cpu_count() - (idle_seconds() - before) / seconds
