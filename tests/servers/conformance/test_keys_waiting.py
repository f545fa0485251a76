"""Looking at what waits, moving it, and keeping the first message of a key."""

import asyncio
import time
from datetime import timedelta
from urllib.parse import quote

import pytest

from mqdelay import Outgoing, Receipt, Retry, Topic, Unsupported
from mqdelay.admin import Admin
from tests.support import declare, eventually
from tests.targets import with_options

ODD = "é'\"\n {x}:* @now :b ?%s"
STORES = ("memory", "sqlite", "postgres", "redis")
on_stores = pytest.mark.targets(*STORES)
# The logic is shared, so one server of each kind is enough. The state machine runs on all.
pytestmark = pytest.mark.targets(*STORES, "rabbitmq-4.3")


def receipt_of(pending):
    return Receipt(pending.id, pending.due_at)


def stopped_clock():
    """A broker's clients judge what is due by their own clock, so with this no step races the due time."""
    now = time.time_ns()
    return lambda: now


async def test_get_finds_what_waits_and_nothing_else(site, mq):
    other = await site.client()
    assert await other.get("order", key=ODD) is None
    await mq.publish("order", "old", key=ODD, delay="1h")
    receipt = await mq.publish("order", "new", key=ODD, delay="2h", id=ODD)
    await mq.publish("order", "due", key="due")

    pending = await other.get("order", key=ODD)
    assert (receipt_of(pending), pending.topic, pending.key) == (receipt, "order", ODD)
    assert await other.get("other", key=ODD) is None
    assert await other.get("order", key="due") is None
    await mq.cancel("order", key=ODD)
    assert await other.get("order", key=ODD) is None


async def test_a_postponed_message_runs_once_in_each_group_at_its_new_time(site, mq, target):
    await declare(mq, "a")
    await declare(mq, "b")
    clock = time.time_ns if target.name in STORES else stopped_clock()
    one, other = await site.client(clock=clock), await site.client(clock=clock)
    await other.get("order", key=7)
    first = await one.publish("order", "body", key=7, delay="2s", headers={"h": 1})
    moved = await other.reschedule("order", key=7, at=first.due_at + timedelta(seconds=1))
    assert moved == Receipt(first.id, first.due_at + timedelta(seconds=1))
    assert receipt_of(await one.get("order", key=7)) == moved
    assert await one.reschedule("order", key=7, at=moved.due_at) == moved

    a, b = await site.record("a"), await site.record("b")
    for seen in (a, b):
        await seen.wait_for(1)
        [message] = seen.messages
        assert (receipt_of(message), message.first_due_at) == (moved, moved.due_at)
        assert (message.headers, message.attempt) == ({"h": 1}, 1)
    assert await mq.reschedule("order", key=7, delay="1h") is None
    assert await a.up_to_now(mq) == ["body"]


async def test_a_retry_is_neither_found_nor_moved_nor_replaced_by_an_offer(site, mq):
    async def act(message):
        if (message.body, message.attempt) == ("first", 1):
            answers.append(await mq.get("order", key=7))
            raise Retry("700ms")

    answers = []
    seen = await site.record(act=act)
    await mq.publish("order", "first", key=7, replace=False)
    await eventually(lambda: answers)
    answers += [await mq.reschedule("order", key=7, delay="1h"), await mq.get("order", key=7)]
    await mq.publish("order", "second", key=7, replace=False)
    assert answers == [None] * 3
    assert sorted(await seen.wait_for(3)) == ["first", "first", "second"]


async def test_racing_offers_leave_exactly_one(site, mq, target):
    is_store, clock = target.name in STORES, stopped_clock()
    rivals = [await site.client(clock=clock) for _ in range(3)]
    await declare(mq)

    async def race(key):
        delay = "1h" if is_store else "1s"
        calls = (rival.publish("order", key, key=key, delay=delay, replace=False) for rival in rivals * 2)
        [receipt] = set(await asyncio.gather(*calls))
        return await mq.reschedule("order", key=key, delay="0s") if is_store else receipt

    receipts = await asyncio.gather(*map(race, range(10)))
    seen = await site.record()
    await seen.wait_for(10)
    assert sorted(await seen.up_to_now(mq, "1s")) == list(range(10))
    assert {receipt_of(message) for message in seen.messages[:10]} == set(receipts)
    assert not is_store or await Admin(mq).waiting() == []


async def test_a_batch_takes_effect_in_order(mq):
    steps = [False] * 300 + [True, False, False]
    receipts = await mq.publish_many(
        Outgoing("order", n, key=7, delay="1h", replace=replace) for n, replace in enumerate(steps)
    )
    assert receipts == [receipts[0]] * 300 + [receipts[300]] * 3
    assert receipts[0] != receipts[300] == receipt_of(await mq.get("order", key=7))

    offer = mq.publish("order", 1, key=8, delay="1h", replace=False)
    await asyncio.gather(offer, mq.cancel("order", key=8))
    assert await mq.get("order", key=8) is None


async def check_listing(mq):
    """More than a page is due at one time. Few delays are used, since RabbitMQ has to create their queues."""
    await mq.publish_many(Outgoing("order", n, key=n, delay="2d") for n in range(600))
    for key, delay in {"last": "1h", "second": "2h", "first": "1h", "cancelled": "1h", "due": "0s"}.items():
        await mq.publish("order", 0, key=key, delay=delay)
    await mq.publish("other", 0, key=ODD, delay="10m")
    await mq.cancel("order", key="cancelled")
    await mq.reschedule("order", key="last", delay="3d")
    admin = Admin(mq)

    async def keys(*topic, **options):
        return [pending.key for pending in await admin.waiting(*topic, **options)]

    first, second, *bulk, last = await keys("order", limit=None)
    assert (first, second, sorted(map(int, bulk)), last) == ("first", "second", list(range(600)), "last")
    assert await keys("order", limit=2) == await keys("order", within="1d") == ["first", "second"]
    assert await keys("order", within="30m") == await keys("absent") == []
    assert await keys("other") == [ODD]
    return keys


async def test_waiting_lists_the_soonest_first(site, target):
    mq = await site.client(clock=stopped_clock())
    keys = await check_listing(mq)
    if target.name in STORES:
        await mq.publish("order", "no key", delay="20m")
        assert await keys(limit=3) == [ODD, None, "first"]
    assert ((await Admin(mq).waiting("order")).note is None) == (target.name in STORES)


@pytest.mark.targets("rabbitmq-4.3")
async def test_a_broker_lists_from_a_key_store(site):
    url = with_options(site.url, keys=quote(f"sqlite:///{site.folder}/keys.db"))
    keys = await check_listing(await site.client(url, clock=stopped_clock()))
    assert await keys(limit=2) == [ODD, "first"]


@on_stores
async def test_a_store_shows_bodies_and_retries(site, mq):
    def fail(message):
        raise Retry("1h")

    await site.record(act=fail)
    await mq.publish("order", {"n": 1}, key=1)
    await mq.publish(Topic("order", bytes), b"\xff", delay="2h", headers={"h": 1})
    await mq.publish("other", [1, 2], key=2, delay="3h")

    async def listed():
        found = await Admin(mq).waiting("order")
        return len(found) == 2 and found

    assert [(p.body, p.group, p.attempt, p.headers) for p in await eventually(listed)] == [
        ({"n": 1}, "a", 2, {}),
        (b"\xff", None, 1, {"h": 1}),
    ]
    assert (await mq.get(Topic("other", tuple[int, int]), key=2)).body == (1, 2)


@pytest.mark.targets(*STORES, "redis-expiry", "wheel", "rabbitmq-4.3")
async def test_a_message_is_brought_forward_or_the_way_out_is_named(site, mq, target):
    seen = await site.record()
    first = await mq.publish("order", "body", key=7, delay="1h")
    if target.name.startswith("rabbitmq"):
        with pytest.raises(Unsupported, match="publish it again under the same key"):
            await mq.reschedule("order", key=7, delay="0s")
        with pytest.raises(Unsupported, match="366 days after its publish"):
            await mq.reschedule("order", key=7, delay="367d")
        assert receipt_of(await mq.get("order", key=7)) == first
    else:
        moved = await mq.reschedule("order", key=7, delay="0s")
        assert await seen.wait_for(1) == ["body"]
        assert receipt_of(seen.messages[0]) == moved == Receipt(first.id, moved.due_at)


@pytest.mark.targets("redis")
async def test_a_cancel_reaches_every_batch_of_due_messages_under_one_key(mq):
    await mq.publish_many(Outgoing("order", n, key=7, replace=False) for n in range(600))
    assert (await Admin(mq).stats()).parked == 600
    await mq.cancel("order", key=7)
    assert (await Admin(mq).stats()).parked == 0
