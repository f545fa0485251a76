"""What every process has: its orders, its clock, its journal and its way to stop."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from chaos import key_steps
from chaos.history import Journal, Ready, Sample

TOPIC, URGENT_TOPIC = "chaos", "urgent"
SAMPLE_SECONDS = 5


@dataclass(frozen=True)
class Orders:
    name: str
    folder: str
    url: str
    seed: str
    group: str = ""
    rate: float = 0
    timeout: str = "10s"
    skew: float = 0
    extra_delay: float = 0
    through: str = ""
    """How a publisher reaches a user's exchange."""
    long_seconds: float = 0
    """If set, a worker also has handlers that take this long, and a plain one for the urgent topic."""
    key_step: str = ""
    """If set, the process stops dead after this one of `key_steps.STEPS`."""


class Stage:
    def __init__(self, orders: Orders, journal: Journal) -> None:
        self.orders = orders
        self.record = journal.write
        self.stopping = asyncio.Event()

    def clock(self) -> int:
        return time.time_ns() + int(self.orders.skew * 1e9)

    def ready(self) -> None:
        self.record(Ready(os.getpid()))

    async def keep_sampling(self) -> None:
        while True:
            gauges = {
                "memory": resident_megabytes(),
                "tasks": len(asyncio.all_tasks()),
                "threads": threading.active_count(),
                "descriptors": len(os.listdir("/proc/self/fd")),
            }
            self.record(Sample(time.time(), self.orders.name, gauges))
            await asyncio.sleep(SAMPLE_SECONDS)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def perform(role: Callable[[Stage], Awaitable[None]]) -> None:
    async def main(stage: Stage) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stage.stopping.set)
        sampler = asyncio.create_task(stage.keep_sampling())
        await role(stage)
        sampler.cancel()

    logging.basicConfig(format="%(asctime)s %(name)s %(levelname)s %(message)s")
    orders = Orders(**json.loads(sys.argv[1]))
    if orders.key_step:
        key_steps.make_snapshots_small()
        key_steps.stop_after(orders.key_step, Path(orders.folder) / key_steps.REACHED)
    with Journal(Path(orders.folder), orders.name) as journal:
        asyncio.run(main(Stage(orders, journal)))
