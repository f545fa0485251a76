"""What a complete run measures, in order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.interface_workloads import INTERFACE_WORKLOADS, RELAY_BACKLOGS
from benchmarks.key_history import SIZES, key_history
from benchmarks.key_workloads import late_cancel, mass_cancel
from benchmarks.look_up_workloads import look_ups_at_scale, warm_get
from benchmarks.operation_workloads import OPERATION_WORKLOADS
from benchmarks.spread_workload import spread
from benchmarks.stage import Stage
from benchmarks.web_workloads import web_pages
from benchmarks.worker_workloads import CASES, WORKER_WORKLOADS
from benchmarks.workloads import backlog, blocking, burst, killed_worker, round_delay, steady


class Step(NamedTuple):
    workload: str
    contenders: list[str]
    runs: int = 1


WORKLOADS: dict[str, Callable[[Stage], dict]] = {
    "burst": burst,
    "burst-x10": partial(burst, count=100_000),
    "burst-two-workers": partial(burst, workers=2),
    "burst-keyed": partial(burst, keyed=True),
    "round-delay": round_delay,
    "steady": steady,
    "steady-x10": partial(steady, count=20_000, rate=2000),
    "spread": partial(spread, count=5000),
    "spread-x10": partial(spread, count=50_000),
    "blocking": blocking,
    "memory": partial(backlog, workers=3),
    "backlog": backlog,
    "killed-worker": killed_worker,
    "mass-cancel": mass_cancel,
    "late-cancel": late_cancel,
    **{name: partial(key_history, paid=paid, waiting=waiting) for name, (_, paid, waiting) in SIZES.items()},
    "warm-get": warm_get,
    "look-ups-at-scale": look_ups_at_scale,
    "web-pages": web_pages,
    **WORKER_WORKLOADS,
    **INTERFACE_WORKLOADS,
    **OPERATION_WORKLOADS,
}

_RABBITMQ = ["mqdelay-rabbitmq"]
_PLUGIN = ["mqdelay-rabbitmq-4.0", "plugin"]
_SLOW_PEERS = ["arq", "saq", "dramatiq", "procrastinate"]
_SERVERS = [*_RABBITMQ, "mqdelay-redis", "mqdelay-postgres"]
_STORES = ["mqdelay-redis", "mqdelay-postgres", "mqdelay-sqlite"]
_OUTBOXES = ["mqdelay-outbox-postgres", "mqdelay-outbox-mariadb", "mqdelay-outbox-sqlite"]
_MEMORY = ["mqdelay-heap", "mqdelay-wheel"]

PARTS = {
    "targets": [
        Step("burst", [*_RABBITMQ, "mqdelay-tuned", "pika", "aio-pika"], runs=7),
        Step("burst", ["celery"]),
        Step("round-delay", [*_RABBITMQ, "pika", "aio-pika"], runs=3),
        Step("blocking", ["mqdelay-blocking", "celery"], runs=7),
        Step("burst", _PLUGIN, runs=3),
        Step("round-delay", _PLUGIN, runs=3),
        Step("steady", [*_PLUGIN, "mqdelay-ahead-4.0"], runs=3),
        Step("burst", ["mqdelay-redis", "bullmq"], runs=7),
        Step("burst", ["mqdelay-postgres", "pgqueuer"], runs=3),
        Step("memory", _RABBITMQ),
    ],
    "keys": [
        Step("burst-keyed", _RABBITMQ),
        Step("mass-cancel", _RABBITMQ),
        Step("late-cancel", _RABBITMQ),
        *(Step(name, _RABBITMQ) for name in SIZES),
    ],
    "look-ups": [Step("warm-get", _RABBITMQ, runs=3), Step("look-ups-at-scale", _STORES)],
    "web": [Step("web-pages", ["mqdelay-postgres"])],
    "backends": [
        Step("steady", [*_RABBITMQ, *_STORES, "mqdelay-redis-expiry", *_MEMORY, "mqdelay-rocketmq"]),
        Step("steady", ["mqdelay-ahead", "pika", "celery", "bullmq", "pgqueuer", *_SLOW_PEERS]),
        Step("burst", _SLOW_PEERS),
        Step("burst", ["mqdelay-sqlite", *_MEMORY, "mqdelay-rocketmq"]),
        Step("killed-worker", [*_STORES, "mqdelay-redis-expiry"]),
    ],
    "workers": [Step(name, [f"mqdelay-{server}" for server in case.servers]) for name, case in CASES.items()],
    "interfaces": [
        Step("pipelined", ["mqdelay-aio-pika", "bare-aio-pika"], runs=3),
        Step("one-at-a-time", ["mqdelay-pika", "bare-pika"], runs=3),
        Step("clients", ["mqdelay-threads", "mqdelay-client", "mqdelay-keyed", "mqdelay-batch"], runs=7),
        Step("tasks", ["mqdelay-celery", "celery", "mqdelay-django", "mqdelay-blocking"]),
        Step("tasks", ["mqdelay-celery-unpooled", "celery-unpooled"]),
        Step("outbox-writes", _OUTBOXES),
        *(Step(f"relay-{kind}", _OUTBOXES) for kind in RELAY_BACKLOGS),
    ],
    "operations": [
        Step("replay", ["mqdelay-admin", "mqdelay-command", "mqdelay-client"], runs=3),
        Step("dead-letters", [f"mqdelay-admin{server}" for server in ("", "-redis", "-postgres", "-sqlite")]),
        Step("many-topics", ["mqdelay-topics", "mqdelay-topics-released"], runs=3),
        Step("bridge", ["mqdelay-bridge"]),
        Step("plugin-import", ["mqdelay-bridge"]),
        Step("bridge-keyed", ["mqdelay-bridge"]),
        Step("rocketmq-burst", ["mqdelay-rocketmq", "rocketmq-client"], runs=3),
        Step("rocketmq-burst-x10", ["mqdelay-rocketmq"]),
    ],
    "scaling": [
        Step("burst-two-workers", _SERVERS),
        Step("burst-x10", _SERVERS),
        Step("steady-x10", [*_SERVERS, "mqdelay-ahead"]),
        Step("spread", _RABBITMQ),
        Step("spread-x10", _RABBITMQ),
        Step("backlog", [*_STORES, *_MEMORY]),
    ],
}


def select(names: list[str], only: list[str] | None, runs: int | None) -> list[Step]:
    """`only` narrows a part, and chooses the contenders of a workload."""
    steps = []
    for name in names or PARTS:
        usual = PARTS.get(name) or [step for part in PARTS.values() for step in part if step.workload == name]
        if only and name in WORKLOADS:
            steps.append(usual[0]._replace(contenders=only))
        else:
            steps += [
                step._replace(contenders=[each for each in step.contenders if not only or each in only])
                for step in usual
            ]
    return [step._replace(runs=runs or step.runs) for step in steps if step.contenders]
