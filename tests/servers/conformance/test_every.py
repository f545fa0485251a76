"""Periodic jobs on each kind of server. The workers' clock stands still, so a busy machine moves no tick."""

import asyncio
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from mqdelay import Worker
from mqdelay.hooks import Hook
from tests.support import eventually

TOPIC = "every.a.report"
NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
HOUR = 3600

pytestmark = pytest.mark.names(topics=[TOPIC], groups=["a"])


class StillClock:
    """Says `seconds` after noon. A server still waits for as long as it is told."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self):
        return round((NOON.timestamp() + self.seconds) * 1000) * 1_000_000


def worker_for(schedule, seen, fails=False):
    worker = Worker("a")

    @worker.every(schedule, retry=["0s"])
    async def report(message):
        seen.append(((message.first_due_at - NOON).total_seconds(), message.attempt))
        if fails and message.attempt == 1:
            raise OSError

    return worker


@pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3", "rocketmq")
async def test_several_workers_run_each_tick_once_with_its_retry(site):
    seen, clock = [], StillClock(-2.1)
    await asyncio.gather(*(site.run(worker_for("3s", seen, True), clock=clock) for _ in range(3)))
    clock.seconds = 0.9
    await eventually(lambda: (0, 2) in seen)
    await site.run(worker_for("3s", seen, True), clock=clock)
    clock.seconds = 3
    await eventually(lambda: (3, 2) in seen)
    await asyncio.sleep(0.3)
    assert seen == [(0, 1), (0, 2), (3, 1), (3, 2)]


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_restart_keeps_the_overdue_tick_and_runs_only_that(site):
    seen = []
    async with worker_for("1h", seen).running(await site.client(clock=StillClock(-2.1))):
        pass
    await asyncio.gather(*(site.run(worker_for("1h", seen), clock=StillClock(5.5 * HOUR)) for _ in range(2)))
    await eventually(lambda: seen)
    await asyncio.sleep(0.3)
    assert seen == [(0, 1)]


@pytest.mark.targets("sqlite")
async def test_a_worker_with_a_slow_clock_does_not_repeat_the_tick_that_just_ran(site):
    seen, clock = [], StillClock(-2.1)
    await site.run(worker_for("1h", seen), clock=clock)
    clock.seconds = 0
    await eventually(lambda: seen)
    async with worker_for("1h", seen).running(await site.client(clock=StillClock(-0.3))):
        pass
    await asyncio.sleep(1)
    assert seen == [(0, 1)]


@pytest.mark.targets("sqlite")
async def test_a_lost_timer_is_published_again_before_its_tick(site, mq, monkeypatch):
    published = []

    class Watch(Hook):
        @contextmanager
        def publishing(self, publication):
            yield
            published.append(publication.key)

    monkeypatch.setattr("mqdelay._worker.ticker._LONGEST_SLEEP_MS", 10)
    seen, clock = [], StillClock(-HOUR / 2)
    await site.run(worker_for("1h", seen), clock=clock, hooks=[Watch()])
    await mq.cancel(TOPIC, key=published.pop())
    clock.seconds = -2.1
    await eventually(lambda: published)
    clock.seconds = 0
    assert await eventually(lambda: seen) == [(0, 1)]
