"""What a key stream costs its readers: snapshots, reconnects, old messages, alarms and periodic jobs."""

import asyncio
import time

import aio_pika
import pytest

from chaos.key_steps import make_snapshots_small
from harness import Proxy
from mqdelay import Client, Outgoing, Unavailable
from mqdelay._contract.ledger import Record
from mqdelay._model.envelope import Inbox
from mqdelay._model.limits import DAY_MS
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.keys import stream as stream_module
from mqdelay.backends.rabbitmq.keys.reader import KeyReader
from mqdelay.backends.rabbitmq.keys.snapshots import Snapshots
from tests.servers.operations.helpers import add_user
from tests.servers.rabbitmq.support import depth, outsider
from tests.support import Recorder, declare, eventually, insist
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.targets(*LADDERS)
on_one_broker = pytest.mark.targets("rabbitmq-4.3")


@pytest.fixture(autouse=True)
def small_snapshots(monkeypatch):
    make_snapshots_small(monkeypatch.setattr)


def stream_of(mq, topic="order", kind="keys"):
    return mq._session.backend.ledger._stream(topic, kind)


async def pay_orders(mq, count=30):
    await mq.publish_many(Outgoing("order", "paid", key=f"paid {n}") for n in range(count))
    await asyncio.gather(*(mq.cancel("order", key=f"paid {n}") for n in range(count)))


async def look_as_a_newcomer(url, **options):
    """The waiting keys, and how many records it took to find them."""
    async with Client(url, **options) as mq:
        read = []
        return [pending.key for pending in await Admin(mq).waiting("order", progress=read.append)], sum(read)


async def test_a_new_reader_starts_at_the_snapshot_and_misses_no_later_cancel(site, mq):
    await declare(mq)
    await mq.publish_many(Outgoing("order", key, key=key) for key in ("due", "due, then cancelled"))
    await mq.publish_many(Outgoing("order", key, key=key, delay="1h") for key in "abcdefg")
    await mq.publish_many(Outgoing("order", "recent", key=f"recent {n}") for n in range(3))
    await pay_orders(mq)
    assert await look_as_a_newcomer(site.url) == ([*"abcdefg"], 2 * 12 + 3 * 30)
    await asyncio.gather(*(mq.cancel("order", key=key) for key in ("a", "due, then cancelled")))
    assert await look_as_a_newcomer(site.url) == ([*"bcdefg"], 2)

    seen = await site.record()
    await seen.wait_for(4)
    assert sorted(await seen.up_to_now(mq)) == ["due", *["recent"] * 3]


@on_one_broker
async def test_snapshots_that_are_unfinished_or_corrupt_cost_only_time(site, mq):
    await mq.publish("order", 1, key="a", delay="1h")
    await pay_orders(mq)
    _, everything = await look_as_a_newcomer(site.url)
    for ids, read in [(["aa 0 3", "bb 0 2", "aa 1 3"], 0), (["cc 0 1"], everything)]:
        async with outsider(site) as channel:
            for id in ids:
                exchange = await channel.get_exchange("mqdelay.snapshots")
                await exchange.publish(aio_pika.Message(b"junk", message_id=id), "order")
        assert await look_as_a_newcomer(site.url) == (["a"], read)
    assert await look_as_a_newcomer(site.url) == (["a"], 0)


@on_one_broker
async def test_a_stream_of_snapshots_that_is_down_costs_only_time(site, mq, monkeypatch, caplog):
    async def refuse(_):
        raise Unavailable("it does not have a running replica on the local node")

    await mq.publish("order", 1, key="a", delay="1h")
    monkeypatch.setattr(Snapshots, "_last", refuse)
    assert await mq.get("order", key="a")
    assert "Cannot read mqdelay.snapshots.order" in caplog.text


@on_one_broker
@pytest.mark.parametrize("later_keys", [1, 12], ids=["shorter", "longer"])
async def test_nothing_is_believed_of_a_stream_that_was_deleted(site, mq, later_keys):
    await mq.publish("order", 1, key="old", delay="1h")
    await pay_orders(mq)
    await look_as_a_newcomer(site.url)
    assert await mq.get("order", key="old")
    async with outsider(site) as channel:
        await channel.queue_delete("mqdelay.keys.order")
    for n in range(later_keys):
        await mq.publish("order", 1, key=f"new {n:02}", delay="1h")
    assert (await look_as_a_newcomer(site.url))[0] == [f"new {n:02}" for n in range(later_keys)]
    assert await mq.get("order", key="old") is None


@on_one_broker
async def test_a_snapshot_from_a_clock_that_was_ahead_hides_nothing(site, mq):
    await mq.publish_many(Outgoing("order", key, key=key, delay="1h") for key in "abcdefg")
    assert (await look_as_a_newcomer(site.url, clock=lambda: time.time_ns() + DAY_MS * 10**6))[0] == []
    assert (await look_as_a_newcomer(site.url))[0] == [*"abcdefg"]


@on_one_broker
async def test_a_user_who_cannot_save_snapshots_is_told_and_still_answered(site, mq, server, caplog):
    await mq.publish("order", 1, key="a", delay="1h")
    await pay_orders(mq)
    assert (await look_as_a_newcomer(add_user(server, site, configure="^$")))[0] == ["a"]
    assert "Cannot save snapshots" in caplog.text and "mqdelay setup" in caplog.text


@on_one_broker
async def test_a_worker_saves_snapshots_while_nothing_is_due(site, mq, monkeypatch):
    monkeypatch.setattr(stream_module, "_FIRST_PAUSE_SECONDS", 0.01)
    await mq.publish_many(Outgoing("order", key, key=key, delay="1h") for key in "abcdefg")
    await site.record()

    async def has_snapshots():
        return await depth(site, "mqdelay.snapshots.order") is not None

    await eventually(has_snapshots)


async def test_a_reconnect_goes_on_from_where_it_was(site, mq):
    proxy = site.enter_context(Proxy(site.url))
    await mq.publish_many(Outgoing("order", key, key=key, delay="1h") for key in "ab")
    looker = await site.client(proxy.url)
    assert await looker.get("order", key="a")
    reader = stream_of(looker)._main
    index, read = reader._index, reader.records_read
    proxy.cut()
    await mq.cancel("order", key="a")
    assert await insist(lambda: looker.get("order", key="b"))
    assert await looker.get("order", key="a") is None
    assert (reader._index, reader.records_read) == (index, read + 1)


@on_one_broker
async def test_an_index_that_is_mostly_history_is_made_anew(site, mq, monkeypatch):
    monkeypatch.setattr("mqdelay.backends.rabbitmq.keys.reader._WORK_TO_START_AFRESH", 50)
    seen, looker = await site.record(), await site.client()
    await mq.publish("order", 1, key="waits", delay="1h")
    assert await looker.get("order", key="waits")
    first = stream_of(looker)._main._index
    for n in range(40):
        await mq.publish("order", n, key=n)
        assert await looker.get("order", key="waits")
    assert sorted(await seen.wait_for(40)) == list(range(40))
    assert stream_of(looker)._main._index is not first


async def test_looking_writes_nothing(site, mq):
    await mq.publish("order", 1, key="a", delay="1h")
    end = await stream_of(mq).writer.last_offset()
    for looker in (mq, await site.client()):
        for _ in range(5):
            assert await looker.get("order", key="a")
            assert len(await Admin(looker).waiting("order")) == 1
    assert await stream_of(mq).writer.last_offset() == end


@on_one_broker
async def test_a_long_read_for_an_old_message_holds_up_no_other(site, mq, monkeypatch, caplog):
    await declare(mq)
    long_ago = await site.client(clock=lambda: time.time_ns() - 30 * DAY_MS * 10**6)
    await long_ago.publish_many(Outgoing("order", f"old {n}", key=f"old {n}") for n in range(5))
    await mq.publish_many(Outgoing("order", "recent", key=f"recent {n}") for n in range(3))
    await look_as_a_newcomer(site.url)
    reach, is_long = KeyReader._reach, True

    async def read_on_and_on(reader, goal):
        await reach(reader, goal)
        await eventually(lambda: not (is_long and reader.since_ms))

    monkeypatch.setattr(KeyReader, "_reach", read_on_and_on)
    monkeypatch.setattr(KeyReader, "is_busy", property(lambda reader: reader.since_ms))
    seen = await site.record(concurrency=1)
    await mq.publish("order", "new", key="new")
    await eventually(lambda: "new" in seen.bodies)
    assert not [body for body in seen.bodies if body.startswith("old")]
    is_long = False
    await seen.wait_for(9)
    assert {message.attempt for message in seen.messages} == {1}
    assert "cannot reach the key records" not in caplog.text


async def test_workers_drain_during_a_disk_alarm_and_miss_no_cancel(site, mq, server):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n, key=n) for n in range(300))
    await mq.publish_many(Outgoing("order", n) for n in range(300, 400))
    await asyncio.gather(*(mq.cancel("order", key=n) for n in range(1, 300, 2)))
    await asyncio.to_thread(server.ctl, "set_disk_free_limit", "1000000GB")
    try:
        seen = Recorder()
        await site.run(seen.worker, timeout="3s")
        await seen.wait_for(250)
        assert "disk" in (await asyncio.to_thread(server.ctl, "eval", "rabbit_alarm:get_alarms()."))
    finally:
        await asyncio.to_thread(server.ctl, "set_disk_free_limit", "50MB")
    assert sorted(await seen.up_to_now(mq)) == [*range(0, 300, 2), *range(300, 400)]


@on_one_broker
@pytest.mark.parametrize("step", ["message", "commit"])
async def test_a_publish_whose_caller_is_cancelled_ends_as_one_message(site, mq, monkeypatch, step):
    await declare(mq)
    await mq.publish("order", "old", key="7")
    async with Client(site.url) as impatient:
        keys = impatient._session.backend.keys
        owner, name = (keys, "_publish") if step == "message" else (keys._ledger, "write")
        usual = getattr(owner, name)

        def cancel_the_caller_meanwhile(*arguments):
            if (step == "message" or arguments[1].kind == "commit") and not caller.cancelling():
                caller.cancel()
            return usual(*arguments)

        monkeypatch.setattr(owner, name, cancel_the_caller_meanwhile)
        caller = asyncio.create_task(impatient.publish("order", "new", key="7"))
        with pytest.raises(asyncio.CancelledError):
            await caller
    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["new"]


async def test_the_records_of_ticks_stay_bounded(site, mq):
    ledger, topic = mq._session.backend.ledger, "every.a.job"
    for _ in range(30):
        await asyncio.gather(
            *(ledger.write(topic, Record("begin", "2030-01-01T00:00:00Z")) for _ in range(500))
        )
    await eventually(stream_of(mq, topic, "ticks").log.first_offset)
    assert await depth(site, f"mqdelay.keys.{topic}") is None


@on_one_broker
async def test_of_the_timers_that_outlast_their_records_one_runs(site, mq):
    topic, tick = "every.a.job", "2026-01-01T00:00:00Z"
    await declare(mq, topic=topic)
    for _ in range(3):
        await mq.publish(topic, None, key=tick, id=f"{topic}@{tick}")
    async with outsider(site) as channel:
        await channel.queue_delete(f"mqdelay.ticks.{topic}")
    keys, deliveries = mq._session.backend.keys, []
    subscription = await mq._session.backend.subscribe(Inbox("a", topic), 3, deliveries.append)
    site.push_async_callback(subscription.close)
    await eventually(lambda: len(deliveries) == 3)
    verdicts = await asyncio.gather(*map(keys.is_current, deliveries))
    assert sorted(verdicts) == [False, False, True]
    assert [await keys.is_current(delivery) for delivery in deliveries] == verdicts
