"""Publishing through the adapters, threads, the frameworks and the outbox."""

import time
import warnings
from functools import partial

import pika

from benchmarks.processes import RunFailed
from benchmarks.stage import Stage
from benchmarks.workloads import HOUR_MS

SIZES = {"small": 1, "large": 10}
RELAY_BACKLOGS = {"plain": 2000, "keyed": 2000, "one-key": 200}


def stored(stage: Stage, count: int, in_flight: int) -> dict:
    """Publishing alone. Each message must end up in the hour's rung, or for a bare library in its queue."""
    stage.start(workers=0)
    warm_up, numbers = stage.numbers(stage.scaled(count // 5)), stage.numbers(stage.scaled(count))
    stage.publish(warm_up, "after", delay_ms=HOUR_MS, in_flight=in_flight)
    _, seconds, cpu = stage.publish(numbers, "after", delay_ms=HOUR_MS, in_flight=in_flight)
    _expect_depth(stage.url, "mqdelay.wait.1h" if stage.contender.ours else "bench", numbers.stop)
    return {"publish_per_s": len(numbers) / seconds, "publisher_us": cpu / len(numbers) * 1e6}


def tasks(stage: Stage) -> dict:
    """One task at a time, with a delay of a second, which is Celery's shortest."""
    stage.start()
    stage.publish_and_wait(stage.numbers(50), "after", delay_ms=1000, in_flight=1)
    figures = {}
    for size, factor in SIZES.items():
        numbers, before = stage.numbers(stage.scaled(250 * factor)), stage.cpu_seconds()["worker"]
        _, seconds, cpu = stage.publish(numbers, "after", delay_ms=1000, in_flight=1)
        stage.wait_for(numbers)
        figures[f"{size}_per_s"] = len(numbers) / seconds
        figures[f"{size}_publisher_us"] = cpu / len(numbers) * 1e6
        figures[f"{size}_worker_us"] = (stage.cpu_seconds()["worker"] - before) / len(numbers) * 1e6
    return figures


def outbox_writes(stage: Stage) -> dict:
    """Transactions of one insert, without a publish and with one."""
    stage.producer, figures = stage.new_producer(), {}
    stage.publish(stage.numbers(50), "own", name="transactions", publishes=False)
    for size, factor in SIZES.items():
        for kind, publishes in (("bare", False), ("outbox", True)):
            numbers = stage.numbers(stage.scaled(250 * factor))
            _, seconds, _ = stage.publish(numbers, "own", name="transactions", publishes=publishes)
            figures[f"{size}_{kind}_us"] = seconds / len(numbers) * 1e6
        _relay(stage, numbers)
    return figures


def relay(stage: Stage, kind: str) -> dict:
    """A relay starts on a backlog, and runs until each message has been handled."""
    stage.producer, figures = stage.new_producer(), {}
    for size, factor in SIZES.items():
        numbers = stage.numbers(stage.scaled(RELAY_BACKLOGS[kind] * factor))
        stage.publish(numbers, "own", name="backlog", kind=kind)
        seconds, cpu = _relay(stage, numbers)
        figures[f"{size}_per_s"] = len(numbers) / seconds
        figures[f"{size}_relay_us"] = cpu / len(numbers) * 1e6
    return figures


def _relay(stage: Stage, numbers: range) -> tuple[float, float]:
    _, seconds, cpu = stage.publish(numbers, "own", name="relay")
    stage.wait_for(numbers)
    return seconds, cpu


def _expect_depth(url: str, queue: str, expected: int) -> None:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        connection = pika.BlockingConnection(pika.URLParameters(url))
    with connection:
        channel = connection.channel()
        for _ in range(50):  # A busy queue answers 0.
            if (depth := channel.queue_declare(queue, passive=True).method.message_count) == expected:
                return
            time.sleep(0.1)
    raise RunFailed(f"{queue} holds {depth} messages, not {expected}")


INTERFACE_WORKLOADS = {
    "pipelined": partial(stored, count=10_000, in_flight=64),
    "clients": partial(stored, count=10_000, in_flight=64),
    "one-at-a-time": partial(stored, count=1500, in_flight=1),
    "tasks": tasks,
    "outbox-writes": outbox_writes,
    **{f"relay-{kind}": partial(relay, kind=kind) for kind in RELAY_BACKLOGS},
}

_RATES = {"publish_per_s": "Publishes/s", "publisher_us": "Publisher, µs"}
INTERFACE_TABLES = {
    "adapters": ({"pipelined": "", "one-at-a-time": ""}, _RATES),
    "clients": ({"clients": ""}, _RATES),
    "tasks": (
        {"tasks": ""},
        {
            "small_per_s": "Tasks/s, of 250",
            "large_per_s": "Of 2,500",
            "small_publisher_us": "Publisher, µs, of 250",
            "large_publisher_us": "Of 2,500",
            "small_worker_us": "Worker, µs, of 250",
            "large_worker_us": "Of 2,500",
        },
    ),
    "outbox-writes": (
        {"outbox-writes": ""},
        {
            "small_bare_us": "No publish, µs, of 250",
            "large_bare_us": "Of 2,500",
            "small_outbox_us": "With one, µs, of 250",
            "large_outbox_us": "Of 2,500",
        },
    ),
    "relay": (
        {
            "relay-plain": "2,000 with no key",
            "relay-keyed": "2,000, each with a key",
            "relay-one-key": "200 under one key, with `replace=False`",
        },
        {
            "small_per_s": "Rows/s",
            "large_per_s": "With ten times as many",
            "small_relay_us": "CPU, µs",
            "large_relay_us": "With ten times as many",
        },
    ),
}
