"""Cancelling every key that starts with some text."""

import asyncio

import pytest

from mqdelay import BlockingClient, InvalidArgument, Outgoing, Reject, Retry, Unsupported, Worker
from mqdelay.admin import Admin
from mqdelay.testing import VirtualClient
from tests.support import declare, eventually, wait_for_dead
from tests.targets import on_each_kind

STORES = ("memory", "sqlite", "redis", "postgres")


async def waiting_keys(mq, topic="order"):
    return sorted(pending.key for pending in await Admin(mq).waiting(topic, limit=None))


@on_each_kind
async def test_it_withdraws_earlier_messages_of_its_topic_from_every_group(site, mq):
    await declare(mq, "a")
    await declare(mq, "b")
    for key in ["c:7:", "c:7:a", "c:7:b", "c:7", "c:70:a", "xc:7:a", None]:
        await mq.publish("order", f"order {key}", key=key)
    await mq.publish("other", "other", key="c:7:a")
    await (await site.client()).cancel("order", prefix="c:7:")
    await mq.publish("order", "later", key="c:7:a")

    a, b = await site.record("a", ["order", "other"]), await site.record("b")
    await asyncio.gather(a.wait_for(6), b.wait_for(5))
    spared = ["later", "order None", "order c:7", "order c:70:a", "order xc:7:a"]
    assert sorted(await b.up_to_now(mq)) == spared
    assert sorted(await a.up_to_now(mq)) == [*spared, "other"]


@on_each_kind
async def test_it_withdraws_the_retry_of_a_message_that_is_running(site, mq):
    async def act(message):
        if message.key:
            await mq.cancel("order", prefix="c:")
            raise Retry("10ms")

    seen = await site.record(act=act)
    await mq.publish("order", "once", key="c:7")
    await seen.wait_for(1)
    assert await seen.up_to_now(mq, delay="1s") == ["once"]


@on_each_kind
async def test_a_prefix_is_plain_text(mq):
    prefixes = ["a%", "a_", "a*", "a?", "a[b]", "a\\", "A", "é", "e\u0301", "a ", "a-", "'\"", "\U0010ffff"]
    spared = ["a", "ab", "abc", "a]", "a.b", "b", "e", "É", "ê", "\U0010fffe"]
    doomed = [prefix + end for prefix in prefixes for end in ["", "b", "\U0010ffff"]]
    await mq.publish_many(Outgoing("order", 0, key=key, delay="1h") for key in spared + doomed)
    for prefix in prefixes:
        found = await mq._session.backend.keys.starting_with("order", prefix)
        assert found == {key for key in doomed if key.startswith(prefix)}
        await mq.cancel("order", prefix=prefix)
    assert await waiting_keys(mq) == sorted(spared)


@on_each_kind
async def test_it_keeps_its_place_among_calls_that_are_not_awaited_in_turn(mq):
    def publish(key, body, replace=True):
        return mq.publish("order", body, key=key, delay="1h", id=body, replace=replace)

    await mq.publish_many(Outgoing("order", 0, key=f"c:{n}", delay="1h") for n in range(6))
    *_, found, moved = await asyncio.gather(
        publish("c:new", "earlier"),
        publish("c:offered", "earlier", replace=False),
        publish("c:0", "earlier", replace=False),
        mq.cancel("order", prefix="c:"),
        publish("c:1", "later"),
        publish("c:2", "later", replace=False),
        publish("c:fresh", "later"),
        publish("c:30", "between"),
        mq.cancel("order", prefix="c:3"),
        publish("c:31", "later"),
        mq.get("order", key="c:4"),
        mq.reschedule("order", key="c:5", delay="2h"),
    )
    assert (found, moved) == (None, None)
    waiting = {pending.key: pending.id for pending in await Admin(mq).waiting("order")}
    assert waiting == dict.fromkeys(["c:1", "c:2", "c:31", "c:fresh"], "later")


@pytest.mark.targets(*STORES)
async def test_a_store_serves_other_calls_between_its_batches(mq):
    keys = [f"{customer}:{n:04}" for customer in "bcd" for n in range(1500)]
    await mq.publish_many(Outgoing("order", 0, key=key, delay="1h") for key in keys)
    cancel = asyncio.create_task(mq.cancel("order", prefix="c:"))
    later = []
    await asyncio.sleep(0)
    while not cancel.done():
        later.append(key := f"c:{len(later) * 997 % 1500:04}")
        await mq.publish("order", 1, key=key, delay="1h", replace=len(later) % 2 == 0)
        await asyncio.sleep(0)
    await cancel
    assert len(later) > 2
    assert await waiting_keys(mq) == sorted({*later, *(key for key in keys if key[0] != "c")})


@on_each_kind
async def test_dead_letters_are_dropped_by_the_same_prefix(site, mq):
    def reject(message):
        raise Reject("no")

    seen = await site.record(act=reject)
    await mq.publish_many(Outgoing("order", 0, key=key) for key in ["c_:1", "c_:2", "cc:1", None])
    await wait_for_dead(mq, 4)
    await mq.cancel("order", prefix="c_:")
    admin = Admin(mq)
    assert (await admin.drop(seen.worker, prefix="c_:")).done == 2

    async def only_the_others():
        return {letter.key for letter in await admin.dead_letters(seen.worker)} == {"cc:1", None}

    await eventually(only_the_others)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "key= or prefix="),
        ({"key": "a", "prefix": "a"}, "not both"),
        ({"key": "a", "prefix": ""}, "not both"),
        ({"prefix": ""}, "would match every key"),
        ({"prefix": 7}, "must be text"),
        ({"prefix": "a\0"}, "NUL"),
        ({"prefix": "é" * 128}, "1 to 255 bytes"),
    ],
)
def test_a_bad_prefix_is_refused(arguments, words):
    with BlockingClient("memory://") as mq, pytest.raises(InvalidArgument, match=words):
        mq.cancel("order", **arguments)


@pytest.mark.targets("memory")
async def test_an_empty_prefix_drops_no_dead_letter(mq):
    with pytest.raises(InvalidArgument, match="would match every key"):
        await Admin(mq).drop(prefix="")


def test_a_virtual_client_cancels_or_refuses_like_its_backend():
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    with VirtualClient(worker, like="amqp://") as mq:
        for key in ["c:1", "c:2", "d:1"]:
            mq.publish("order", key, key=key, delay="1h")
        mq.cancel("order", prefix="c:")
        assert [run.body for run in mq.advance("1h")] == ["d:1"]
    with VirtualClient(worker, like="rocketmq://") as mq, pytest.raises(Unsupported, match="keys="):
        mq.cancel("order", prefix="c:")
