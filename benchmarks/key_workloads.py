"""Cancelling by key."""

import time

from benchmarks.journal import now_ms
from benchmarks.processes import RunFailed
from benchmarks.stage import Overran, Stage

RESTART_SECONDS = 1.5


def mass_cancel(stage: Stage) -> dict:
    """Another process cancels nine in ten, and both workers are killed and replaced."""
    stage.start(workers=2)
    canceller = stage.new_producer()
    seconds_each = stage.warm_up(keyed=True)
    numbers = stage.numbers(stage.scaled(20_000))
    kept, cancelled = _one_in_ten(numbers)
    started, due_ms = time.monotonic(), stage.instant(seconds_each * len(numbers) * 1.3 + RESTART_SECONDS)
    stage.publish(numbers, "at", due_ms=due_ms, keyed=True)
    _, seconds, _ = canceller.ask("cancel", numbers=cancelled)
    for worker in stage.workers:
        worker.kill()
    if now_ms() >= due_ms:
        raise Overran(time.monotonic() - started)
    stage.start_workers(2)
    stage.wait_for(kept)
    _expect_dropped(stage, cancelled)
    return {"handled": len(kept), "dropped": len(cancelled), "cancel_per_s": len(cancelled) / seconds}


def late_cancel(stage: Stage) -> dict:
    """Each cancel starts 2 to 30 ms before its message is due. Those that return in time must all hold."""
    stage.start()
    canceller = stage.new_producer()
    seconds_each = stage.warm_up(keyed=True)
    canceller.ask("cancel", numbers=list(stage.numbers(1)))  # Connects it.
    numbers = stage.numbers(stage.scaled(2000))
    kept, cancelled = _one_in_ten(numbers)
    due_ms = stage.instant(seconds_each * len(numbers))
    _, seconds, _ = stage.publish(numbers, "at", due_ms=due_ms, step_ms=2, keyed=True)
    if now_ms() >= due_ms:
        raise Overran(seconds)
    canceller.ask("cancel_just_in_time", numbers=cancelled, ahead_ms=[2, 30])
    stage.wait_for(kept)
    margins_ms = {n: stage.journal.due_ms[n] - stage.journal.cancelled_ns[n] / 1e6 for n in cancelled}
    in_time = [n for n, margin in margins_ms.items() if margin > 0]
    _expect_dropped(stage, in_time)
    if len(in_time) < len(numbers) // 2:
        raise RunFailed(f"only {len(in_time)} cancels returned before the due time")
    margins = sorted(margins_ms[n] for n in in_time)
    return {"handled": len(kept), "dropped": len(in_time), "margin_ms": margins[len(margins) // 2]}


def _one_in_ten(numbers: range) -> tuple[list[int], list[int]]:
    return [n for n in numbers if n % 10 == 0], [n for n in numbers if n % 10]


def _expect_dropped(stage: Stage, cancelled: list[int]) -> None:
    # A dropped message leaves no trace, so wait for some that come after them all.
    stage.publish_and_wait(stage.numbers(10), "at", due_ms=now_ms() + 500, keyed=True)
    stage.expect_none_ran(cancelled, "cancelled")
