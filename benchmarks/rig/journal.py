"""What happened to each numbered message, in a file that every process of a run maps into memory.

Writing to it takes no system call, and survives a kill.
"""

import mmap
import time
from pathlib import Path

CAPACITY = 2_000_000
_COLUMNS = 3


class Journal:
    def __init__(self, path: str | Path) -> None:
        with open(path, "a+b") as file:
            file.truncate(CAPACITY * _COLUMNS * 8)
            cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.due_ms, self.started_ns, self.runs = (
            cells[column * CAPACITY : (column + 1) * CAPACITY] for column in range(_COLUMNS)
        )

    def record(self, n: int) -> None:
        if not self.started_ns[n]:
            self.started_ns[n] = time.time_ns()
        self.runs[n] += 1

    def lateness_ms(self, n: int) -> float:
        return (self.started_ns[n] - self.due_ms[n] * 1_000_000) / 1e6


def now_ms() -> int:
    return time.time_ns() // 1_000_000
