"""A periodic job goes on when the wall clock is set forwards or back."""

import asyncio
import time

import pytest

from mqdelay import Worker
from tests.support import eventually

pytestmark = pytest.mark.names(topics=["every.a.job"], groups=["a"])


class SetClock:
    ahead = 0
    stopped_at = None

    def __call__(self):
        return (self.stopped_at or time.time_ns()) + self.ahead * 10**9


async def run_job(site, clock):
    worker, ticks = Worker("a"), []
    worker.every("300ms", name="job")(lambda message: ticks.append(message.first_due_at.timestamp()))
    await site.run(worker, clock=clock)
    return ticks


@pytest.mark.targets("memory", "sqlite", "rabbitmq-4.3")
async def test_ticks_follow_the_clock_an_hour_ahead_and_back(site):
    clock = SetClock()
    ticks = await run_job(site, clock)
    for clock.ahead in (0, 3600, 0):
        since = clock() / 10**9
        await eventually(lambda: sum(0 < tick - since < 30 for tick in ticks) >= 2, 20)  # noqa: B023


@pytest.mark.targets("memory")
async def test_a_slight_step_back_does_not_run_a_tick_twice(site):
    worker, ticks, clock = Worker("a"), [], SetClock()
    just_before = int(time.time()) // 3600 * 3600 + 3599
    clock.stopped_at = just_before * 10**9  # Or a slow start would miss the tick.
    worker.every("1h", name="job")(ticks.append)
    await site.run(worker, clock=clock)
    clock.ahead, clock.stopped_at = just_before - int(time.time()), None
    await eventually(lambda: ticks)
    clock.ahead -= 2
    await asyncio.sleep(2.5)
    assert len(ticks) == 1
