"""Never early, and no message waits behind another's delay."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta

from mqdelay import Outgoing, Worker
from tests.targets import on_each_kind, on_each_timer


def clock_off_by(seconds):
    return lambda: time.time_ns() + int(seconds * 1e9)


async def test_each_delay_runs_once_and_none_early(site, mq):
    seen = await site.record()
    before = datetime.now(UTC)
    delays = {"zero": 0, "1ms": 1, "half": 500, "odd": 1234}
    for name, ms in delays.items():
        await mq.publish("order", name, delay=timedelta(milliseconds=ms))
    await mq.publish("order", "none")
    await mq.publish("order", "past", at=before - timedelta(days=3))

    await seen.wait_for(len(delays) + 2)
    assert sorted(await seen.up_to_now(mq, "1500ms")) == sorted([*delays, "none", "past"])
    for message in seen.messages:
        if ms := delays.get(message.body):
            assert message.due_at >= before + timedelta(milliseconds=ms)


async def test_random_delays_are_never_early(site, mq):
    seen, chance = await site.record(), random.Random(1)
    await mq.publish_many(Outgoing("order", n, delay=f"{chance.randrange(1500)}ms") for n in range(300))
    assert sorted(await seen.wait_for(300)) == list(range(300))


async def test_a_short_delay_does_not_wait_behind_long_ones(site, mq):
    seen = await site.record(concurrency=1)
    await mq.publish_many(Outgoing("order", "long", delay=delay) for delay in ["10m", "90d", "999d"] * 100)
    await mq.publish("order", "short", delay="1s")
    assert await seen.wait_for(1) == ["short"]


@on_each_timer
async def test_a_message_that_arrives_early_is_delayed_again_at_no_cost(site):
    seen = await site.record(retry=[])
    ahead = await site.client(clock=clock_off_by(2.5))
    receipt = await ahead.publish("order", "skewed", delay="100ms")

    await seen.wait_for(1)
    assert [(m.id, m.attempt, m.due_at) for m in seen.messages] == [(receipt.id, 1, receipt.due_at)]


@on_each_kind
async def test_a_worker_with_a_slow_clock_is_late_by_it(site, mq):
    started, worker = [], Worker("a")

    @worker.on("order")
    async def note(message):
        started.append(datetime.now(UTC))

    await site.run(worker, clock=clock_off_by(-2))
    receipt = await mq.publish("order", 1, delay="100ms")
    async with asyncio.timeout(60):
        while not started:
            await asyncio.sleep(0.02)
    assert started[0] >= receipt.due_at + timedelta(seconds=2)


async def test_a_delay_is_relative_when_every_clock_but_the_servers_is_wrong(site):
    started, worker = asyncio.Event(), Worker("a")

    @worker.on("order")
    async def note(message):
        started.set()

    await site.run(worker, clock=clock_off_by(3600))
    mq = await site.client(clock=clock_off_by(3600))
    await mq.publish("order", 1, delay="300ms")
    await asyncio.wait_for(started.wait(), 60)


@on_each_kind
async def test_a_stuck_topic_does_not_hold_up_another(site, mq):
    def stick(message):
        return asyncio.Event().wait() if message.topic == "order" else None

    seen = await site.record("a", ["order", "other"], act=stick, concurrency=2)
    await mq.publish_many(Outgoing("order", "stuck") for _ in range(50))
    await seen.wait_for(2)
    assert await seen.up_to_now(mq, topic="other") == ["stuck", "stuck"]
