"""Each workload takes a stage and returns its figures."""

import math
import threading
import time

from benchmarks.journal import now_ms
from benchmarks.processes import RunFailed
from benchmarks.roster import APP
from benchmarks.stage import Overran, Stage

HOUR_MS = 3_600_000
IDLE_SECONDS = 3


def percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1]


def burst(stage: Stage, count: int = 10_000, workers: int = 1, keyed: bool = False) -> dict:
    stage.start(workers)
    return timed_burst(stage, count, stage.warm_up(keyed), keyed)


def timed_burst(stage: Stage, count: int, seconds_each: float, keyed: bool = False) -> dict:
    """`seconds_each` is how long a publish is expected to take."""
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
    return figures | _cpu_figures(stage, before, cpu, count)


def round_delay(stage: Stage) -> dict:
    """Publishing alone, with a delay that takes one hop."""
    stage.start()
    stage.warm_up()
    stage.publish(stage.numbers(100), "after", delay_ms=HOUR_MS)
    numbers, before = stage.numbers(stage.scaled(10_000)), stage.cpu_seconds()
    _, seconds, cpu = stage.publish(numbers, "after", delay_ms=HOUR_MS)
    stage.expect_none_ran(numbers, "waiting")
    return {"publish_per_s": len(numbers) / seconds} | _cpu_figures(stage, before, cpu, len(numbers))


def steady(stage: Stage, count: int = 2000, rate: int = 200) -> dict:
    stage.start()
    stage.warm_up()
    numbers = stage.numbers(stage.scaled(count))
    before = stage.cpu_seconds()
    delays_ms = [1000, max(1500, round(10_000 * min(1, stage.scale)))]
    _, _, cpu = stage.publish(numbers, "paced", rate=rate, delays_ms=delays_ms)
    lateness = stage.wait_for(numbers)
    figures = {"p50_ms": percentile(lateness, 0.5), "p99_ms": percentile(lateness, 0.99)}
    return figures | {"max_ms": lateness[-1]} | _cpu_figures(stage, before, cpu, len(numbers))


def blocking(stage: Stage) -> dict:
    """Celery's delays start at 1 s."""
    stage.start()
    stage.publish_and_wait(stage.numbers(20), "after", delay_ms=1000, in_flight=1)
    numbers = stage.numbers(stage.scaled(1000))
    _, seconds, cpu = stage.publish(numbers, "after", delay_ms=1000, in_flight=1)
    stage.wait_for(numbers)
    return {"publish_per_s": len(numbers) / seconds, "publisher_us": cpu / len(numbers) * 1e6}


def backlog(stage: Stage, workers: int = 1) -> dict:
    """Lateness with a tenth of the messages waiting, and with all. Memory is the most that a worker grew."""
    stage.start(workers)
    _probe(stage)
    idle_mb = [worker.memory_mb() for worker in stage.workers]
    figures = {"idle_mb": max(idle_mb)}
    waiting = stage.numbers(stage.scaled(1_000_000))
    tenth = len(waiting) // 10
    for name, numbers in (("tenth", waiting[:tenth]), ("full", waiting[tenth:])):
        _, _, cpu = stage.publish(numbers, "after", delay_ms=HOUR_MS, in_flight=512)
        figures[f"{name}_settle_s"] = stage.let_server_settle()
        lateness = _probe(stage)
        figures[f"{name}_publisher_us"] = cpu / len(numbers) * 1e6
        figures[f"{name}_p50_ms"] = percentile(lateness, 0.5)
        figures[f"{name}_p99_ms"] = percentile(lateness, 0.99)
    before = stage.cpu_seconds()["worker"]
    time.sleep(IDLE_SECONDS)
    figures["idle_cpu_percent"] = (stage.cpu_seconds()["worker"] - before) / IDLE_SECONDS / workers * 100
    figures["grown_mb"] = max(w.memory_mb() - mb for w, mb in zip(stage.workers, idle_mb, strict=True))
    stage.expect_none_ran(waiting, "waiting")
    return figures


def killed_worker(stage: Stage) -> dict:
    """A short lease spares the wait for the dead worker's messages."""
    stage.add_option("lease=2s")
    stage.start(4, f"mqdelay run {APP}.mqdelay:slow_worker")
    numbers, rate = stage.numbers(stage.scaled(2000)), 500
    # At this rate three workers are not enough, so the fourth is sure to hold messages.
    victim = stage.workers.pop()
    killer = threading.Timer(0.1 + len(numbers) / rate / 2, victim.kill)
    killer.start()
    stage.publish(numbers, "paced", rate=rate, delays_ms=[100, 200])
    killer.join()
    lateness = stage.wait_for(numbers)
    reclaimed = sum(ms > 1000 for ms in lateness)
    if not reclaimed and stage.scale >= 1:
        raise RunFailed("the killed worker held no messages, so the run shows nothing")
    return {"handled": len(lateness), "reclaimed": reclaimed, "max_ms": lateness[-1]}


def _probe(stage: Stage) -> list[float]:
    return stage.publish_and_wait(stage.numbers(stage.scaled(1000)), "paced", rate=400, delays_ms=[100, 500])


def _cpu_figures(stage: Stage, before: dict[str, float], publisher_cpu: float, count: int) -> dict:
    spent = {"publisher": publisher_cpu} | {
        role: cpu - before[role] for role, cpu in stage.cpu_seconds().items()
    }
    if not stage.contender.worker:  # One process does both.
        spent["worker"] -= publisher_cpu
    return {f"{role}_us": seconds / count * 1e6 for role, seconds in spent.items()}
