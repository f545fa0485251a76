"""Reminders: each message is due at a time of its own within 30 days, and so takes many rungs."""

import random
import time

from benchmarks.stage import Stage

_WITHIN_MS = 30 * 86_400_000
_SHORT_RUNGS_SECONDS = 10
# For each level of the ladder, its unit in ms and how many digits it has.
_LEVELS = [(10, 10), (100, 10), (1000, 10), (10_000, 6), (60_000, 10), (600_000, 6), (3_600_000, 6)]
_LEVELS += [(21_600_000, 4), (86_400_000, 10), (864_000_000, 10)]

SPREAD_COLUMNS = {
    "publish_per_s": "Publishes/s",
    "publisher_us": "Publisher, µs",
    "rungs": "Rungs",
    "rung_us": "Server, µs a rung",
    "server_us": "Server, µs a message",
}


def spread(stage: Stage, count: int) -> dict:
    """The server's CPU is timed over the first rungs, and scaled to all of a message's."""
    stage.start()
    stage.warm_up()
    numbers, seeded = stage.numbers(stage.scaled(count)), random.Random(0)
    delays_ms = [seeded.randrange(3_600_000, _WITHIN_MS, 10) for _ in numbers]
    before = stage.cpu_seconds()["server"]
    _, seconds, cpu = stage.publish(numbers, "each_after", delays_ms=delays_ms)
    time.sleep(_SHORT_RUNGS_SECONDS)
    server_us = (stage.cpu_seconds()["server"] - before) * 1e6
    stage.expect_none_ran(numbers, "waiting")
    entered = sum(
        _rungs_entered(delay_ms, 1000 * (_SHORT_RUNGS_SECONDS + seconds * (1 - index / len(numbers))))
        for index, delay_ms in enumerate(delays_ms)
    )
    rungs = sum(_rungs_entered(delay_ms, delay_ms) for delay_ms in delays_ms) / len(numbers)
    return {
        "publish_per_s": len(numbers) / seconds,
        "publisher_us": cpu / len(numbers) * 1e6,
        "rungs": rungs,
        "rung_us": server_us / entered,
        "server_us": server_us / entered * rungs,
    }


def _rungs_entered(delay_ms: int, elapsed_ms: float) -> int:
    """A message takes its shortest rung first."""
    return sum(1 for unit, base in _LEVELS if delay_ms // unit % base and delay_ms % unit <= elapsed_ms)
