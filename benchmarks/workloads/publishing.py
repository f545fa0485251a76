"""Publishing alone, with no worker."""

import random

from benchmarks.rig.stage import Stage
from benchmarks.workloads.delivery import HOUR_MS


def round_delay(stage: Stage, count: int = 10_000, body_bytes: int = 200, **how) -> dict:
    """An hour, which on RabbitMQ is one rung. `how` may set `in_flight` and `keyed`."""
    stage.start(workers=0)
    stage.producer.ask("pad_to", size=body_bytes)
    stage.publish(stage.numbers(stage.scaled(count // 5)), "after", delay_ms=HOUR_MS, **how)
    return _timed(stage, stage.scaled(count), "after", delay_ms=HOUR_MS, **how)


def spread(stage: Stage, count: int = 10_000) -> dict:
    """Each message is due at a time of its own within 30 days, and so takes about eight rungs."""
    stage.start(workers=0)
    seeded = random.Random(0)
    delays_ms = [seeded.randrange(HOUR_MS, 720 * HOUR_MS, 10) for _ in range(stage.scaled(count))]
    warm_up = stage.numbers(stage.scaled(count // 5))
    stage.publish(warm_up, "each_after", delays_ms=delays_ms[-len(warm_up) :])
    return _timed(stage, len(delays_ms), "each_after", delays_ms=delays_ms)


def _timed(stage: Stage, count: int, command: str, **arguments) -> dict:
    before = stage.server_cpu()
    _, seconds, cpu = stage.publish(stage.numbers(count), command, **arguments)
    return {
        "publish_per_s": count / seconds,
        "publisher_us": cpu / count * 1e6,
        "server_us": (stage.server_cpu() - before) / count * 1e6,
    }
