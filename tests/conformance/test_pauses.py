"""Pauses, throttles and limits, as workers on separate clients meet them."""

import pytest

from mqdelay import Limit, Outgoing, Throttled
from mqdelay._worker import brakes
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
    monkeypatch.setattr(leads, "LEAD_SECONDS", 1.0)
    leader = Recorder(limit=Limit(rate="50/s"))
    async with leader.worker.running(await site.client()):
        standby = await site.record(limit=Limit(rate="50/s"))
        await mq.publish_many(Outgoing("order", n) for n in range(10))
        await leader.wait_for(10)
        assert standby.worker.healthy and not standby.bodies
    await mq.publish("order", "next")
    await eventually(lambda: "next" in standby.bodies)
