"""Cancelling and rescheduling."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from mqdelay import Client, Outgoing, Reject, Retry
from mqdelay._model.envelope import Inbox
from tests.support import declare, eventually, wait_for_dead
from tests.targets import on_each_kind, on_each_version


async def replay_all(mq):
    async with aclosing(mq._session.backend.admin.dead_letters(Inbox("a", "order"))) as pages:
        async for page in pages:
            for letter in page:
                await letter.replace(replace(letter.envelope, error=None))


async def test_a_cancel_holds_for_every_group_and_only_its_topic_and_key(site, mq):
    await declare(mq, "a")
    await declare(mq, "b")
    odd = "é'\"\n{x}:*" + "k" * 245
    for topic, key in [("order", "7"), ("order", odd), ("order", "8"), ("other", "7")]:
        await mq.publish(topic, f"{topic} {key}", delay="200ms", key=key)
    async with Client(site.url) as elsewhere:
        await elsewhere.cancel("order", key="7")
        await elsewhere.cancel("order", key=odd)

    a, b = await site.record("a", ["order", "other"]), await site.record("b")
    await asyncio.gather(a.wait_for(2), b.wait_for(1))
    assert sorted(await a.up_to_now(mq)) == ["order 8", "other 7"]
    assert await b.up_to_now(mq) == ["order 8"]
    assert b.messages[0].key == "8"


async def test_a_message_is_moved_later_or_sooner(site, mq):
    await mq.publish("order", "too soon", delay="100ms", key="later")
    later = await mq.publish("order", "moved later", delay="2s", key="later")
    await mq.publish("order", "too late", delay="60s", key="sooner")
    sooner = await mq.publish("order", "moved sooner", delay="100ms", key="sooner")

    seen = await site.record()
    await seen.wait_for(2)
    assert {(m.id, m.due_at) for m in seen.messages} == {(r.id, r.due_at) for r in (later, sooner)}
    assert sorted(await seen.up_to_now(mq)) == ["moved later", "moved sooner"]


@on_each_kind
async def test_cancelling_an_unknown_key_does_nothing_now_or_later(site, mq):
    seen = await site.record()
    await mq.cancel("order", key="7")
    await mq.publish("order", "first", key="7")
    await seen.wait_for(1)
    await mq.cancel("order", key="7")
    await mq.publish("order", "second", key="7")
    assert await seen.wait_for(2) == ["first", "second"]


@on_each_version
async def test_the_last_of_a_batch_wins(site, mq):
    await mq.publish_many(Outgoing("order", n, key=str(n % 3), delay="100ms") for n in range(900))
    seen = await site.record()
    await seen.wait_for(3)
    assert sorted(await seen.up_to_now(mq)) == [897, 898, 899]


@on_each_version
async def test_racing_publishes_leave_exactly_one(site, mq):
    rivals = [mq, await site.client(), await site.client()]
    for key in range(20):
        await asyncio.gather(*(rival.publish("order", key, key=str(key)) for rival in rivals))
    seen = await site.record()
    await seen.wait_for(20)
    assert sorted(await seen.up_to_now(mq)) == list(range(20))


@on_each_kind
async def test_publishing_again_under_the_same_id_replaces_too(site, mq):
    receipt = await mq.publish("order", "first", key="7")
    await mq.publish("order", "again", key="7", id=receipt.id)
    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["again"]


@pytest.mark.parametrize("change", ["cancel", "replace"])
@on_each_kind
async def test_a_retry_never_outlives_a_change_made_during_its_attempt(site, mq, change):
    async def act(message):
        if message.body == "old":
            if change == "cancel":
                await mq.cancel("order", key="7")
            else:
                await mq.publish("order", "new", key="7", delay="300ms")
            changed.set()
            raise Retry("20ms")

    changed = asyncio.Event()
    seen = await site.record(act=act)
    await mq.publish("order", "old", key="7")
    await eventually(changed.is_set)
    expected = ["old"] if change == "cancel" else ["old", "new"]
    await seen.wait_for(len(expected))
    assert await seen.up_to_now(mq, "500ms") == expected


@on_each_kind
async def test_a_keyed_message_is_retried_like_any_other(site, mq):
    def act(message):
        if message.attempt < 3:
            raise Retry("20ms")

    failing, other = await site.record("a", act=act), await site.record("b")
    await mq.publish("order", 1, key="7")
    await failing.wait_for(3)
    assert [(m.key, m.attempt) for m in failing.messages] == [("7", 1), ("7", 2), ("7", 3)]
    assert await other.wait_for(1) == [1]


@on_each_kind
async def test_a_cancel_reaches_a_message_that_a_worker_has_read_ahead(site, mq):
    go = asyncio.Event()
    seen = await site.record(
        act=lambda message: go.wait() if message.body == "blocker" else None, concurrency=1
    )
    await mq.publish_many(Outgoing("order", "quick") for _ in range(100))
    await seen.wait_for(100)
    await mq.publish("order", "blocker")
    await seen.wait_for(101)
    await mq.publish("order", "cancelled", key="7")
    await asyncio.sleep(0.2)
    await mq.cancel("order", key="7")
    go.set()
    assert "cancelled" not in await seen.up_to_now(mq)


@on_each_kind
async def test_a_replay_runs_only_if_nothing_has_superseded_it(site, mq):
    def act(message):
        if broken:
            raise Reject

    broken = True
    seen = await site.record(act=act)
    for key in ["kept", "cancelled", "replaced"]:
        await mq.publish("order", key, key=key)
    await wait_for_dead(mq, 3)

    broken = False
    await mq.cancel("order", key="cancelled")
    await mq.publish("order", "newer", key="replaced", delay="1s")
    assert len(await wait_for_dead(mq, 3)) == 3
    await replay_all(mq)
    await seen.wait_for(5)
    assert sorted((await seen.up_to_now(mq))[3:]) == ["kept", "newer"]


@pytest.mark.targets(where=lambda target: target.server_key and target.keeps_confirmed_through_a_kill)
@pytest.mark.timeout(400)
@on_each_version
async def test_a_cancel_from_another_process_survives_a_kill_of_the_server(site, mq, server):
    await declare(mq)
    await mq.publish_many(Outgoing("order", key, key=key, delay="1s") for key in ["paid", "unpaid"])
    assert await asyncio.to_thread(site.process("cancel", "order", "--key", "paid").wait, 60) == 0
    await asyncio.to_thread(server.kill)
    await asyncio.to_thread(server.start_again)

    seen = await site.record()
    await seen.wait_for(1, 240)
    assert set(await seen.up_to_now(mq)) == {"unpaid"}
