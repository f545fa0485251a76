"""One module for each contender, run in the benchmarks' own environment.

Each has a handler that calls `record`, and `sender()`: an async context manager that gives
`send(payload, due_ms)`, which returns once the server has confirmed the message.
"""

import os
import time
from datetime import UTC, datetime

from benchmarks.rig.journal import Journal

URL = os.environ["BENCH_URL"]
PREFETCH = 100

journal = Journal(os.environ["BENCH_JOURNAL"])
_lines = os.environ.get("BENCH_LINES") and os.open("lines", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(payload: dict) -> None:
    journal.record(payload["n"])
    if _lines:
        os.write(_lines, f"{payload['n']} {time.time()}\n".encode())


def as_datetime(due_ms: int) -> datetime:
    return datetime.fromtimestamp(due_ms / 1000, UTC)


def ms_until(due_ms: int) -> int:
    return max(0, due_ms - time.time_ns() // 1_000_000)
