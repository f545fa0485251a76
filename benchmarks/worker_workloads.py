"""The burst, with one thing changed in the worker or its messages: a small one, then one ten times larger."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.roster import APP
from benchmarks.stage import Stage
from benchmarks.workloads import timed_burst

_STORES = ("redis", "postgres", "sqlite")


class Case(NamedTuple):
    title: str
    module: str
    servers: tuple[str, ...] = ("redis",)
    """One is enough for a change that only the worker sees."""
    count: int = 2000
    options: str = ""
    """For `mqdelay run`."""


CASES = {
    "worker-async": Case("Async handler", "mqdelay"),
    "worker-plain": Case("Plain handler", "mqdelay_cases.plain"),
    "worker-slow": Case("Handler of 5 ms", "mqdelay_cases.slow"),
    "worker-hooks": Case("Prometheus and OpenTelemetry", "mqdelay_cases.hooks", count=1000),
    "worker-topics": Case("20 topics", "mqdelay_cases.topics", ("redis", "postgres")),
    "worker-processes": Case("Two processes", "mqdelay", options="--processes 2"),
    "worker-retries": Case("One retry each", "mqdelay_cases.retries", ("rabbitmq", "redis", "postgres"), 500),
    "worker-large": Case("100 KB bodies", "mqdelay_cases.large", ("rabbitmq", *_STORES, "heap"), 100),
}


def changed_burst(stage: Stage, case: Case) -> dict:
    worker = stage.contender.worker and f"mqdelay run {APP}.{case.module}:worker {case.options}"
    setup = stage.contender.setup and f"mqdelay setup {APP}.{case.module}:worker"
    stage.contender = replace(stage.contender, module=case.module, worker=worker, setup=setup)
    stage.shortest_lead_seconds = 1
    stage.start()
    stage.publish_and_wait(stage.numbers(100), "after", delay_ms=10)
    figures, seconds_each = {}, 0.0
    needed_seconds = stage.needed_seconds  # From an attempt that overran.
    for size, count in (("small", case.count), ("large", case.count * 10)):
        stage.needed_seconds = needed_seconds
        burst = timed_burst(stage, count, seconds_each)
        burst["drain_per_s"] = stage.scaled(count) / burst["drain_s"]
        seconds_each = 1 / burst["publish_per_s"]
        figures |= {f"{size}_{name}": value for name, value in burst.items()}
    return figures


WORKER_WORKLOADS = {name: partial(changed_burst, case=case) for name, case in CASES.items()}
WORKER_COLUMNS = {
    "small_drain_per_s": "Handled/s",
    "large_drain_per_s": "Handled/s, 10x",
    "small_publish_per_s": "Publishes/s",
    "large_publish_per_s": "Publishes/s, 10x",
    "large_publisher_us": "Publisher, µs",
    "large_worker_us": "Worker, µs",
    "large_server_us": "Server, µs",
}
