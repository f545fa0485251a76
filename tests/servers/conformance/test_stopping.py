"""A worker that cannot go on must neither look healthy nor keep others from going on."""

import asyncio
import threading

import anyio
import pytest

from harness import Proxy
from mqdelay import Limit, Outgoing, Worker
from mqdelay._worker import brakes
from mqdelay.admin import Admin
from tests.support import Recorder, eventually


@pytest.mark.targets("memory", "sqlite")
async def test_a_cancel_scope_stops_the_worker(site, mq):
    """anyio cancels a task again at each of its waits."""
    first = Recorder(act=lambda message: asyncio.Event().wait(), limit=Limit(at_once=1))
    async with anyio.create_task_group() as group:

        async def run(task_status):
            async with first.worker.running(mq, grace="1h"):
                task_status.started()
                await anyio.sleep_forever()

        await group.start(run)
        await mq.publish_many(Outgoing("order", n) for n in range(2))
        await first.wait_for(1)
        group.cancel_scope.cancel()

    second = await site.record(limit=Limit(at_once=1))
    assert sorted(await second.wait_for(2, 10)) == [0, 1]
    assert first.bodies == [0]


@pytest.mark.targets("memory")
async def test_a_cancel_in_mid_shutdown_does_not_keep_the_lead(site, mq):
    cleaning_up = asyncio.Event()

    async def hang(message):
        try:
            await asyncio.Event().wait()
        finally:
            cleaning_up.set()
            await asyncio.sleep(0.1)

    first = Recorder(act=hang, limit=Limit(at_once=1))

    async def run():
        async with first.worker.running(mq, grace="0s"):
            await mq.publish("order", 1)
            await first.wait_for(1)

    running = asyncio.create_task(run())
    await cleaning_up.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running

    second = await site.record(limit=Limit(at_once=1))
    assert await second.wait_for(1, 10) == [1]


@pytest.mark.targets("memory")
async def test_a_leader_that_is_out_of_threads_hands_over(site, mq, monkeypatch):
    monkeypatch.setattr(brakes, "_STAND_BY_SECONDS", 0.05)
    worker, release, started = Worker("a"), threading.Event(), []
    limit = Limit(at_once=1, per=lambda message: message.body)

    @worker.on("order", concurrency=4, timeout="100ms", retry=[], limit=limit)
    def hang(message):
        started.append(message.body)
        release.wait()

    await site.run(worker)
    site.callback(release.set)
    standby = await site.record(limit=limit)
    await mq.publish_many(Outgoing("order", n) for n in range(30))
    await eventually(lambda: sorted(started + standby.bodies) == list(range(30)), 10)
    assert worker.needs_restart


@pytest.mark.targets("redis")
async def test_a_paused_worker_is_unhealthy_while_it_could_not_hear_of_a_resume(site, mq):
    proxy = site.enter_context(Proxy(site.url))
    worker = Recorder().worker
    async with worker.running(await site.client(proxy.url, timeout="1s")):
        await Admin(mq).pause("a")
        await eventually(lambda: worker.paused)
        proxy.refuse()
        await eventually(lambda: not worker.healthy, 15)
        proxy.heal()
        await eventually(lambda: worker.healthy)
