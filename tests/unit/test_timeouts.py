"""Many timeouts on one timer behave as `asyncio.timeout` does."""

import asyncio

import pytest

from mqdelay._runtime.deadlines import Timeouts


async def wait(timeouts, seconds):
    with timeouts.start():
        await asyncio.sleep(seconds)
    return "in time"


async def test_each_call_gets_its_own_limit():
    timeouts, loop = Timeouts(0.05), asyncio.get_running_loop()
    assert await wait(timeouts, 0) == "in time"
    for _ in range(2):
        await asyncio.sleep(0.02)
        began = loop.time()
        with pytest.raises(TimeoutError):
            await wait(timeouts, 60)
        assert loop.time() - began >= 0.049
        assert not asyncio.current_task().cancelling()


@pytest.mark.parametrize("expired_too", [False, True])
async def test_a_callers_own_cancellation_stays_one(expired_too):
    timeouts = Timeouts(0 if expired_too else 60)
    task = asyncio.Task(wait(timeouts, 60))
    await asyncio.sleep(0)
    if expired_too:
        timeouts._expire()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
