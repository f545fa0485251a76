"""Pauses, throttles and limits, as workers on separate clients meet them."""

import asyncio
import time

import pytest

from mqdelay import Limit, Outgoing, Throttled, Worker
from mqdelay._worker import brakes, ticker
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.controls import leads
from tests.support import Recorder, eventually

ONE_OF_EACH = pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3", "rocketmq")


async def test_a_pause_holds_for_running_workers_and_new_ones_until_it_is_resumed(site, mq):
    first = await site.record(topics=["order", "other"])
    await Admin(mq).pause("a", "order")
    await eventually(lambda: first.worker.paused == {"order"}, 5)
    await mq.publish("order", "held")
    second = await site.record()

    assert await first.up_to_now(mq, topic="other") == second.bodies == []
    assert first.worker.healthy and second.worker.healthy

    await Admin(mq).resume("a")
    [message] = await eventually(lambda: [m for m in first.messages + second.messages if m.body == "held"])
    assert message.attempt == 1


@ONE_OF_EACH
async def test_a_throttle_holds_back_the_other_workers(site, mq):
    def slow_down(message):
        raise Throttled("1h")

    workers = [(await site.record(act=slow_down)).worker for _ in range(2)]
    await mq.publish("order", 1)
    await eventually(lambda: all(worker.paused for worker in workers), 20)

    [ended] = await Admin(mq).resume("a", "order")
    assert ended.throttled
    await eventually(lambda: not any(worker.paused for worker in workers), 20)


@ONE_OF_EACH
async def test_a_standby_takes_over_a_limited_topic(site, mq, monkeypatch):
    monkeypatch.setattr(brakes, "_STAND_BY_SECONDS", 0.05)
    monkeypatch.setattr(leads, "LEAD_SECONDS", 10.0)
    leader = Recorder(limit=Limit(rate="50/s"))
    async with leader.worker.running(await site.client()):
        standby = await site.record(limit=Limit(rate="50/s"))
        await mq.publish_many(Outgoing("order", n) for n in range(10))
        await leader.wait_for(10)
        assert standby.worker.healthy and not standby.bodies
        monkeypatch.setattr(leads, "LEAD_SECONDS", 1.0)  # The standby waits this out.
    await mq.publish("order", "next")
    await eventually(lambda: "next" in standby.bodies)


@pytest.mark.names(topics=["every.a.sweep"], groups=["a"])
@pytest.mark.targets("sqlite")
async def test_ticks_missed_during_a_pause_collapse_into_one(site, mq, monkeypatch):
    monkeypatch.setattr(ticker, "_MARGIN_MS", 100)
    monkeypatch.setattr(ticker, "_SHORTEST_REPAIR_GAP_MS", 100)
    ticks, workers = [], [Worker("a") for _ in range(3)]
    for worker in workers:
        worker.every("1s", name="sweep")(lambda message: ticks.append(message.first_due_at.timestamp()))
        await site.run(worker)
    await asyncio.sleep(1.2 - time.time() % 1)
    await Admin(mq).pause("a")
    await eventually(lambda: all(worker.paused for worker in workers))
    paused_at = time.time()
    await asyncio.sleep(3)

    [group] = (await Admin(mq).stats("a")).groups
    assert group.ready == 1
    assert not [tick for tick in ticks if tick > paused_at]
    ticks.clear()
    resumed_at = time.time()
    await Admin(mq).resume("a")
    await eventually(lambda: ticks and ticks[-1] > resumed_at)
    assert len([tick for tick in ticks if tick < resumed_at]) == 1
