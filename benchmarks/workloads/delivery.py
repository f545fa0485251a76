"""From the publish to the handler: a burst, a steady flow, and a flow beside a backlog."""

import math

from benchmarks.rig.journal import now_ms
from benchmarks.rig.stage import Overran, Stage

HOUR_MS = 3_600_000


def percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1]


def burst(stage: Stage, count: int = 10_000, keyed: bool = False, writes_lines: bool = False) -> dict:
    stage.writes_lines = writes_lines
    stage.start()
    seconds_each = stage.warm_up(keyed)
    numbers = stage.numbers(stage.scaled(count))
    count, before = len(numbers), stage.cpu_seconds()
    due_ms = stage.instant(seconds_each * count)
    lead = (due_ms - now_ms()) / 1000
    sent, seconds, cpu = stage.publish(numbers, "at", due_ms=due_ms, stop_ms=due_ms, keyed=keyed)
    stage.needed_seconds = seconds * count / max(1, sent)
    if now_ms() >= due_ms:
        raise Overran(stage.needed_seconds)
    lateness = stage.wait_for(numbers)
    figures = {"publish_per_s": count / seconds, "drain_s": lateness[-1] / 1000, "lead_s": lead}
    return figures | {"per_s": count / figures["drain_s"]} | _cpu_figures(stage, before, cpu, count)


def steady(stage: Stage, count: int = 1000, rate: int = 200) -> dict:
    stage.start()
    stage.warm_up()
    numbers = stage.numbers(stage.scaled(count))
    before = stage.cpu_seconds()
    delays_ms = [1000, 4000]
    _, _, cpu = stage.publish(numbers, "paced", rate=rate, delays_ms=delays_ms)
    lateness = stage.wait_for(numbers)
    figures = {"p50_ms": percentile(lateness, 0.5), "p99_ms": percentile(lateness, 0.99)}
    return figures | {"max_ms": lateness[-1]} | _cpu_figures(stage, before, cpu, len(numbers))


def backlog(stage: Stage) -> dict:
    """Lateness, and how much the worker has grown, with a million other messages waiting."""
    stage.start()
    _probe(stage)
    [worker], waiting = stage.workers, stage.numbers(stage.scaled(1_000_000))
    idle_mb = worker.memory_mb()
    stage.publish(waiting, "after", delay_ms=HOUR_MS, in_flight=512)
    stage.let_server_settle()
    lateness = _probe(stage)
    stage.expect_none_ran(waiting, "waiting")
    return {
        "p99_ms": percentile(lateness, 0.99),
        "idle_mb": idle_mb,
        "grown_mb": worker.memory_mb() - idle_mb,
    }


def _probe(stage: Stage) -> list[float]:
    return stage.publish_and_wait(stage.numbers(stage.scaled(1000)), "paced", rate=400, delays_ms=[100, 500])


def _cpu_figures(stage: Stage, before: dict[str, float], publisher_cpu: float, count: int) -> dict:
    spent = {"publisher": publisher_cpu} | {
        role: cpu - before[role] for role, cpu in stage.cpu_seconds().items()
    }
    if not stage.contender.worker:  # One process does both.
        spent["worker"] -= publisher_cpu
    return {f"{role}_us": seconds / count * 1e6 for role, seconds in spent.items()}
