"""What an operator can do to the topology, and how it mends."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from harness import Proxy
from mqdelay import NotSent, OutcomeUnknown, Outgoing, Refused
from mqdelay.backends.rabbitmq.transport import subscription
from tests.servers.rabbitmq.support import depth, outsider, set_policy, wait_for_depth
from tests.support import Recorder, declare, eventually, insist
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.targets(*LADDERS)


async def test_a_deleted_rung_is_declared_again_and_its_messages_are_not_early(site, mq):
    await mq.publish("other", "declares the rung", delay="2s")
    await mq.publish("other", "in case the first went round it", delay="2s")
    async with outsider(site) as channel:
        await channel.queue_delete("mqdelay.wait.2s")
    await mq.publish("order", "parked", delay="2s")
    await eventually(lambda: depth(site, "mqdelay.parked"))

    seen = await site.record()
    assert await seen.wait_for(1) == ["parked"]
    assert await depth(site, "mqdelay.wait.2s") == 0


@pytest.mark.targets("rabbitmq-4.3")
@pytest.mark.parametrize(("deleted", "waits_in"), [([], "parked"), (["unreadable"], "wait.30d")])
async def test_a_reconnect_declares_rungs_again_only_if_other_queues_are_gone(site, deleted, waits_in):
    proxy = site.enter_context(Proxy(site.url))
    now_ns = time.time_ns()  # A clock that stands still keeps a held-up message on its one rung.
    mq = await site.client(proxy.url, timeout="1m", clock=lambda: now_ns)
    await mq.publish("order", "declares the rung", delay="30d")
    proxy.refuse()
    async with outsider(site) as channel:
        for queue in ["wait.30d", *deleted]:
            await channel.queue_delete(f"mqdelay.{queue}")
    proxy.heal()
    await mq.publish("order", "after", delay="30d")
    await wait_for_depth(site, f"mqdelay.{waits_in}", 1)


@pytest.mark.parametrize("exchange", ["level.100ms", "due", "topics"])
async def test_a_deleted_exchange_is_declared_again(site, mq, exchange):
    seen = await site.record()
    await mq.publish("order", "before", delay="100ms")
    await seen.wait_for(1)
    async with outsider(site) as channel:
        await channel.exchange_delete(f"mqdelay.{exchange}")
    await mq.publish("order", "after", delay="100ms")
    assert await seen.wait_for(2) == ["before", "after"]


async def test_a_deleted_queue_is_declared_again_by_its_worker(site, mq, caplog):
    seen = await site.record()
    async with outsider(site) as channel:
        await channel.queue_delete("mqdelay.ready.a:order")
    await mq.publish("order", "after", delay="50ms")
    assert await seen.wait_for(1) == ["after"]
    assert "Cannot read mqdelay.ready.a:order" in caplog.text


async def test_a_delivery_that_never_reached_its_worker_comes_again(site, mq, monkeypatch, caplog):
    monkeypatch.setattr(subscription, "_IDLE_SECONDS", 2)
    swallowed, on_message = [], subscription.Reader._on_message

    def swallow_one(reader, *delivery):
        if swallowed:
            on_message(reader, *delivery)
        swallowed.append(delivery)

    monkeypatch.setattr(subscription.Reader, "_on_message", swallow_one)
    # The handler outlasts two idle spells, and keeps its message through them.
    seen = Recorder(
        act=lambda message: asyncio.sleep(5) if message.body == "swallowed" else None, concurrency=1
    )
    await site.run(seen.worker)
    await mq.publish("order", "swallowed")
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["swallowed"]
    assert seen.worker.healthy and "Cannot read" not in caplog.text


async def test_one_topics_missing_queue_holds_up_no_other_and_loses_nothing(site, mq):
    await declare(mq, "a", "order")
    async with outsider(site) as channel:
        await channel.queue_delete("mqdelay.ready.a:order")
    await mq.publish_many(Outgoing("order", n, delay="1s") for n in range(2000))
    other = await site.record("b", ["other"])
    await mq.publish_many(Outgoing("other", n, delay="1s") for n in range(10))
    await other.wait_for(10)

    await wait_for_depth(site, "mqdelay.unclaimed.order", 2000)
    assert sorted(await (await site.record()).wait_for(2000)) == list(range(2000))


async def test_a_topic_with_no_group_is_moved_out_of_parked_once(site, mq):
    await mq.publish_many(Outgoing("other", n) for n in range(500))
    await site.record()

    async def moved():
        return (
            await depth(site, "mqdelay.parked") == 0 and await depth(site, "mqdelay.unclaimed.other") == 500
        )

    await eventually(moved)
    assert len(await (await site.record("b", ["other"])).wait_for(500)) == 500


async def test_a_policy_that_releases_early_makes_no_handler_early(site, server, mq):
    set_policy(server, site, r"\.wait\.", {"message-ttl": 1000})
    seen = await site.record(retry=[])
    await mq.publish("order", "patient", delay="4s")
    assert await seen.wait_for(1) == ["patient"]


async def test_a_full_rung_is_reported_as_a_refusal(site, server):
    set_policy(server, site, r"\.wait\.", {"max-length": 1})
    mq = await site.client(timeout="3s")
    await insist(lambda: mq.publish("order", 1, delay="1h"))
    with pytest.raises(Refused, match="policy"):
        for _ in range(20):
            with suppress(OutcomeUnknown):  # The deadline fell in the middle of a try.
                await mq.publish("order", 1, delay="1h")


async def test_workers_hold_nothing_that_is_waiting(site, mq):
    seen = await site.record()
    await mq.publish_many(Outgoing("order", n, delay="90d") for n in range(5000))
    assert await seen.up_to_now(mq, "1s") == []

    async def all_wait_in_the_broker():
        depths = [
            await depth(site, f"mqdelay.wait.{wait}")
            for wait in ("90d", "80d", "9d", "18h", "5h", "50m", "9m", "50s")
        ]
        return sum(filter(None, depths)) == 5000

    await eventually(all_wait_in_the_broker)


@pytest.mark.timeout(400)
async def test_a_kill_straight_after_a_rungs_first_use_loses_nothing(site, server, mq):
    await declare(mq)
    await mq.publish("order", "first of its rung", delay="7s")
    server.kill()
    await asyncio.to_thread(server.start_again)
    # A broker that starts again may repeat a hand-over between rungs, so it can come twice.
    assert set(await (await site.record()).wait_for(1, 240)) == {"first of its rung"}


async def test_one_groups_full_queue_does_not_flood_the_others(site, server, mq):
    set_policy(server, site, r"ready\.b", {"max-length": 1})
    await declare(mq, "b")
    seen = await site.record("a")
    with pytest.raises(OutcomeUnknown) as failure:
        for _ in range(100):
            await mq.publish("order", 1)
    await eventually(lambda: failure.value.id in [message.id for message in seen.messages])
    await asyncio.sleep(1)
    assert [message.id for message in seen.messages].count(failure.value.id) <= 3


@pytest.mark.targets("rabbitmq-4.3")
async def test_a_host_that_leaves_a_declaration_unanswered_is_left_for_the_next(site):
    proxy = site.enter_context(Proxy(site.url))
    second_host = urlsplit(site.url).netloc.rpartition("@")[2]
    url = urlsplit(proxy.url)
    both = url._replace(netloc=f"{url.netloc},{second_host}").geturl()
    mq = await site.client(with_options(both, heartbeat=600), timeout="5s")
    proxy.stall()

    async def published():
        with suppress(NotSent):
            return await mq.publish("order", 1, delay="30d")

    await eventually(published)
