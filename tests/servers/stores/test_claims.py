"""What a worker claims, in which order, and what becomes of those that it has not started."""

import asyncio
import time

import pytest

from mqdelay import Outgoing
from mqdelay._model.envelope import Inbox
from mqdelay._runtime import read_ahead
from mqdelay.backends.leases.store import BATCH_BYTES, NewMessage, Request, Successor
from tests.support import declare, eventually

pytestmark = pytest.mark.targets("sqlite", "postgres", "redis")
INBOX = Inbox("a", "order")
QUICK = 1200
"""Enough runs for a worker to read as far ahead as it ever does."""


@pytest.fixture
async def store(mq):
    await declare(mq)
    return mq._session.backend._store


@pytest.fixture
def brief_handlers(monkeypatch):
    """Even on a busy machine."""
    monkeypatch.setattr(read_ahead, "_BRIEF_SECONDS", 1)


async def claim(store, limit, inbox=INBOX):
    return (await store.exchange(Request(inbox, claims=limit, lease_ms=60_000))).claimed


async def add(store, *records):
    await asyncio.sleep(0.005)
    await store.write([], [NewMessage("order", None, 0, record) for record in records])
    await asyncio.sleep(0.005)


@pytest.mark.parametrize("groups", ["a", "ab"])
async def test_retries_and_new_messages_are_claimed_earliest_first(mq, store, groups):
    for group in groups:
        await declare(mq, group)
    await add(store, b"first try")
    [tried] = await claim(store, 5)
    await add(store, b"before")
    await store.exchange(Request(INBOX, successors=[Successor(tried.lease, 0, False, b"retry")]))
    await add(store, b"after")
    claims = [[copy.record for copy in await claim(store, 1)] for _ in range(4)]
    assert claims == [[b"before"], [b"retry"], [b"after"], []]


async def test_a_group_that_is_not_declared_takes_nothing(mq):
    store = mq._session.backend._store
    await add(store, b"parked")
    assert await claim(store, 5) == []
    await declare(mq, "b")
    assert await claim(store, 5) == []
    assert [copy.record for copy in await claim(store, 5, Inbox("b", "order"))] == [b"parked"]


async def test_a_claim_of_mixed_sizes_ends_with_the_record_that_fills_it(store):
    large = b"x" * (BATCH_BYTES // 4)
    records = [b"%d" % n for n in range(20)] + [large] * 5 + [b"last"]
    await add(store, *records)
    assert [copy.record for copy in await claim(store, 100)] == records[:24]
    assert [copy.record for copy in await claim(store, 100)] == records[24:]


async def test_a_backlog_starts_in_the_order_that_it_fell_due(site, mq, store):
    await mq.publish_many(Outgoing("order", n, delay=f"{300 + n * 20}ms") for n in reversed(range(10)))
    await asyncio.sleep(0.5)
    seen = await site.record()
    await seen.wait_for(10)
    assert [message.due_at for message in seen.messages] == sorted(each.due_at for each in seen.messages)


async def test_a_worker_whose_handler_turns_slow_gives_back_what_it_read_ahead(site, mq, brief_handlers):
    finish = asyncio.Event()
    stuck = await site.record(act=lambda message: message.body == "quick" or finish.wait())
    await mq.publish_many(Outgoing("order", "quick") for _ in range(QUICK))
    await stuck.wait_for(QUICK)
    await mq.publish_many(Outgoing("order", n) for n in range(800))
    await stuck.wait_for(QUICK + 64)

    other = await site.record()
    await other.wait_for(800 - 64)
    finish.set()
    assert sorted(stuck.bodies[QUICK:] + other.bodies) == list(range(800))


async def test_a_message_that_is_cancelled_after_it_was_read_ahead_does_not_run(site, mq, brief_handlers):
    finish = asyncio.Event()
    seen = await site.record(act=lambda message: message.body != "slow" or finish.wait())
    await mq.publish_many(Outgoing("order", "quick") for _ in range(QUICK))
    await seen.wait_for(QUICK)
    await mq.publish_many(Outgoing("order", "slow") for _ in range(64))
    await seen.wait_for(QUICK + 64)
    await mq.publish_many(Outgoing("order", n, key=n) for n in range(400))
    await asyncio.sleep(0.2)
    await asyncio.gather(*(mq.cancel("order", key=n) for n in range(400)))
    finish.set()
    assert (await seen.up_to_now(mq))[QUICK + 64 :] == []


@pytest.mark.targets("redis")
async def test_a_claim_that_waited_behind_a_blocked_loop_is_not_run_twice(site, mq, brief_handlers):
    url = site.url.replace("lease=3s", "lease=1s")
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(3000))
    seen = await site.record(url=url, act=lambda message: message.body == 1500 and time.sleep(1.3))
    await seen.wait_for(3000)
    assert sorted(await seen.up_to_now(mq)) == list(range(3000))


@pytest.mark.targets("sqlite")
async def test_a_worker_is_unhealthy_while_its_standby_renewals_crash(site, mq, store, monkeypatch, caplog):
    url = site.url.replace("lease=3s", "lease=1s")
    seen = await site.record(url=url, act=lambda message: time.sleep(0.8))
    with monkeypatch.context() as broken:
        broken.setattr(type(store), "clone", lambda *_: 1 / 0)
        await mq.publish("order", "blocks")
        await eventually(lambda: not seen.worker.healthy)
        await asyncio.sleep(0.3)
        assert not seen.worker.healthy
    await eventually(lambda: seen.worker.healthy)
    assert caplog.text.count("ZeroDivisionError") == 1
