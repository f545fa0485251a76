"""Workers that stop, and workers that die."""

import asyncio
import signal

import pytest

from mqdelay import Outgoing
from tests.support import Recorder, dead_letters, declare, eventually
from tests.targets import on_each_kind, on_each_version

in_processes = pytest.mark.targets(where=lambda target: target.crosses_processes)


@on_each_kind
async def test_a_handler_finishes_within_the_grace_period(site, mq):
    finished = []

    async def act(message):
        await asyncio.sleep(0.3)
        finished.append(message.body)

    first = Recorder(act=act)
    async with first.worker.running(mq, grace="1m"):
        await mq.publish("order", "once")
        await first.wait_for(1)
        assert first.worker.healthy
    assert finished == ["once"]
    assert not first.worker.healthy
    assert await (await site.record()).up_to_now(mq) == []


@on_each_version
async def test_any_number_of_shutdowns_costs_no_attempt(site, mq):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(3))
    for _ in range(7):
        stuck = Recorder(act=lambda message: asyncio.Event().wait(), concurrency=3, retry=[])
        async with stuck.worker.running(mq, grace="0s"):
            await stuck.wait_for(3)

    seen = await site.record(retry=[])
    assert sorted(await seen.wait_for(3)) == [0, 1, 2]
    assert {message.attempt for message in seen.messages} == {1}
    assert await dead_letters(mq) == []


@on_each_version
async def test_a_worker_that_turns_slow_gives_up_what_it_read_ahead(site, mq):
    def act(message):
        return asyncio.Event().wait() if message.body == "slow" else None

    busy = await site.record(act=act, concurrency=4)
    await mq.publish_many(Outgoing("order", "quick") for _ in range(200))
    await busy.wait_for(200)
    await mq.publish_many(Outgoing("order", "slow") for _ in range(100))
    await busy.wait_for(204)

    free = await site.record()
    await free.wait_for(100 - 2 * 4)


@in_processes
@on_each_kind
async def test_sigterm_finishes_what_it_can_and_gives_back_the_rest(site, mq):
    worker = site.process("run", "tests.apps.journal:worker", "--grace", "3s")
    await mq.publish("order", {"sleep": 600})
    await eventually(lambda: site.journal("start"))
    await mq.publish("order", {"sleep": 1})
    await eventually(lambda: len(site.journal("start")) == 2)

    worker.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(worker.wait, 60) == 0
    assert [entry["body"] for entry in site.journal("end")] == [{"sleep": 1}]
    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == [{"sleep": 600}]
    assert seen.messages[0].attempt == 1


@pytest.mark.targets("sqlite")
async def test_the_command_outlives_an_exit_in_a_task_and_not_a_stuck_thread(site, mq):
    worker = site.process("run", "tests.apps.journal:worker", "--grace", "0s")
    await mq.publish_many([Outgoing("order", {"thread": 600}), Outgoing("order", {"exit": True})])
    assert [entry["attempt"] for entry in await eventually(lambda: site.journal("end"))] == [2]
    worker.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(worker.wait, 60) == 0
